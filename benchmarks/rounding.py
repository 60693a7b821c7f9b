"""The audit of models that round their input, against a search that is made for each model."""

import torch
from common import arguments, first_right, show
from networks import FASHION
from torch import nn

from tropbench.attacks import audit
from tropbench.data import Mnist


class Rounding(nn.Module):
    """A perceptron behind rounding to `steps` + 1 levels, with a true, a false or no gradient."""

    def __init__(self, steps, gradient):
        super().__init__()
        self.steps, self.gradient = steps, gradient
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))

    def seen(self, x):
        rounded = (self.steps * x.detach()).round() / self.steps
        return {"true": 0.9 * rounded + 0.1 * x, "false": rounded + (x - x.detach()), "none": rounded}[self.gradient]

    def forward(self, x):
        return self.layers(self.seen(x))


def fitted(model, split):
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for rows in torch.randperm(len(split)).split(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(split.images(rows)), split.labels[rows]).backward()
        optimiser.step()
    return model.eval().requires_grad_(False)


def greedy(model, image, label):
    """Knows the thresholds and the gradient behind them. Towards each class, it moves the best pixel by one level."""
    image, best = image.flatten(), torch.inf
    first = (model.steps * image).round()

    def just_reaching(levels):
        return image.where(levels == first, (levels - 0.49999 * (levels - first).sign()) / model.steps)

    for rival in set(range(10)) - {label}:
        levels = first.clone()
        while (distance := float((just_reaching(levels) - image).norm())) < best:
            seen = model.seen(just_reaching(levels)).requires_grad_()
            logits = model.layers(seen[None])[0]
            if logits.argmax() != label:
                best = distance
                break
            (slopes,) = torch.autograd.grad(logits[label] - logits[rival], seen)
            moved = (levels - slopes.sign()).clamp(0, model.steps)
            costs = (just_reaching(moved) - image) ** 2 - (just_reaching(levels) - image) ** 2
            worth = slopes.abs() / costs.clamp(min=1e-12) * (costs > 0)
            if not worth.any():
                break
            levels[worth.argmax()] = moved[worth.argmax()]
    return best


options, rows = arguments(__doc__, n=21), []
for name, data in {"MNIST": Mnist().load(), "Fashion-MNIST": FASHION.load()}.items():
    for steps, gradient in [(steps, gradient) for steps in (1, 15) for gradient in ("true", "false", "none")]:
        torch.manual_seed(0)
        model = fitted(Rounding(steps, gradient), data.train)
        images, labels = first_right(model, data.test, options.n)
        result = audit(model, images, labels)
        own = torch.tensor([greedy(model, image, int(label)) for image, label in zip(images, labels, strict=True)])
        facet = result.attacks.get("facet", torch.full_like(own, torch.inf))
        medians = [float(each.median()) for each in (facet, result.distance, own)]
        rows.append([name, steps + 1, gradient, *medians, medians[1] / medians[2], "There are signs" in result.verdict])
show(["data", "levels", "gradient", "facet's median L2", "the audit's", "greedy", "ratio", "a sign"], rows)
