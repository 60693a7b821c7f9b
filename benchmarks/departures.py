"""What each of the recipe homology_paper's four departures from the paper's protocol is worth to the paper's rules."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from common import arguments, show
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tropbench.attacks import Plain, Victim, attack
from tropbench.attacks.selection import Selection
from tropbench.detectors import AverageNode, Clean, Denoising, EdgeCount, EdgeWeight, MaxNode, fit, score_all
from tropbench.runner.plan import plan
from tropbench.topology import RHO, Network
from tropbench.training import Standard, trained

RULES = [MaxNode(), AverageNode(), EdgeCount(), EdgeWeight()]


class SparseBackward(torch.autograd.Function):
    """A dense layer. ReLU and dropout zero 95% of its gradient, so the way back sums only the rest."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, gradient):
        def product(sparse, dense):
            rows = sparse.to_sparse_csr()
            sums = {"mode": "sum", "per_sample_weights": rows.values(), "include_last_offset": True}
            return F.embedding_bag(rows.col_indices(), dense.detach(), rows.crow_indices(), **sums)

        x, weight = ctx.saved_tensors
        return product(gradient, weight), product(gradient.T, x), gradient.sum(0)


class Rerouted(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return SparseBackward.apply(*args) if func is F.linear and args[0].is_cpu else func(*args, **kwargs or {})


@dataclass(frozen=True)
class Quickly(Standard):
    """The same training in half the time, since fifty epochs of this network take hours."""

    name = "quickly"

    def loss(self, network, images, labels, done):
        with Rerouted():
            return super().loss(network, images, labels, done)


class Trial:
    def __init__(self, blueprint, detectors):
        model, test = trained(blueprint, data, options.store).model, data.test
        self.victim = Victim(model, test.images(slice(8)))
        self.chosen = Selection.first_correct(self.victim, test, recipe.n)
        fitting, held_out, tested = recipe.clean.draw(len(test), 0, self.chosen.indices)
        clean = Clean(Network(model, data.shape), test.images(fitting), test.labels[fitting].numpy(), RHO)
        self.fitted = fit(detectors, clean, test.images(held_out), recipe.false_positive_rate)
        self.own, self.further, self.tested = (
            score_all(self.fitted, test.images(each)) for each in (fitting, held_out, tested)
        )

    def attacked(self, gd, n):
        """By κ: the scores and the distances of the successes."""
        aimed, targets = self.chosen[:n].towards_every_other(data.classes)
        for kappa in recipe.kappa:
            found = attack(
                self.victim,
                aimed.images,
                aimed.labels,
                gd=gd,
                targets=targets,
                kappa=kappa,
                store=options.store / "attacks",
            )
            yield kappa, score_all(self.fitted, found.images[found.success]), found.l2[found.success]

    def rows(self, name, attacked, own_thresholds=False, percentile=90):
        """Accuracy on equal numbers of attacked and clean images, as in the paper."""
        for kappa, scores, l2 in attacked:
            detectors = [each.detector for each in self.fitted]
            detectors[2] = EdgeCount(percentile=percentile if kappa else 90)
            usual = zip(detectors, self.own if own_thresholds else self.further, strict=True)
            thresholds = np.array([[each.threshold(own, recipe.false_positive_rate)] for each, own in usual])
            accuracy = 50 * ((scores > thresholds).mean(1) + (self.tested <= thresholds).mean(1))
            yield [name, kappa, len(l2), float(l2.mean()), *accuracy]


if __name__ == "__main__":
    options = arguments(__doc__, epochs=50, few=4, parts="recipe,training")
    recipe = plan("detect", {"experiment": "homology_paper"}, multirun=False).settings
    data, header = (
        recipe.data.load(),
        ["Protocol", "κ", "Attacks", "Mean L2", *(each.name for each in RULES), "denoising"],
    )
    if "recipe" in options.parts:
        trial = Trial(recipe.blueprint, [*RULES, Denoising()])
        found = list(trial.attacked(recipe.gd, recipe.n))
        rows = [*trial.rows("The recipe", found), *trial.rows("Thresholds from the 550", found, own_thresholds=True)]
        show(header, [*rows, *trial.rows("The 95th percentile", found, percentile=95)], ".2f")
        searches = {"The recipe's search": recipe.gd, "The full search": Plain()}
        show(
            header,
            [row for name, gd in searches.items() for row in trial.rows(name, trial.attacked(gd, options.few))],
            ".2f",
        )
    if "training" in options.parts:
        long = replace(recipe.train, epochs=options.epochs, patience=options.epochs, keep_best=False)
        trial = Trial(replace(recipe.blueprint, train=long, objective=Quickly()), [*RULES, Denoising()])
        found = list(trial.attacked(recipe.gd, recipe.n))
        rows = [
            *trial.rows(f"{options.epochs} epochs", found),
            *trial.rows("And the paper's thresholds", found, True, 95),
        ]
        show(header, rows, ".2f")
