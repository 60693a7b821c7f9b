"""The range of attacks that `detect` tries by default, and harmless noise. All are rounded to 8 bits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tropbench.attacks import AttackResult, Method, Victim
from tropbench.attacks.pgd import worst_case
from tropbench.attacks.selection import Selection
from tropbench.attacks.verify import rounded
from tropbench.detectors.sets import ImageSet
from tropbench.errors import require_positive, require_range
from tropbench.models import tropical_distance
from tropbench.models.inference import seeded
from tropbench.settings import Radius
from tropbench.threat import L2, LINF, Goal, Norm

_MARGIN_QUANTILES = (0.1, 0.5)
"""Of the attacked images' own margins: attacks that look as sure as a doubtful and as a usual clean image."""


@dataclass(frozen=True)
class Everyday:
    small: Radius = 8 / 255
    large: Radius = 0.1
    """With `small`, the L∞ radii of FGSM and PGD."""
    l2: Radius | None = None
    """The radius of PGD in L2. By default 1 for 784 pixels, and the same for each pixel of a larger image."""
    steps: int = 20
    noise: Radius = 0.05
    """The standard deviation of harmless noise. Noise as loud as `large` is tried too."""

    def __post_init__(self) -> None:
        for name in ("small", "large", "noise", *["l2"] * (self.l2 is not None)):
            require_positive(name, getattr(self, name))
        require_range("steps", self.steps, 1, 10_000)

    def sets(
        self,
        victim: Victim,
        attack: Callable[..., AttackResult],
        chosen: Selection,
        gd: Method,
        clean: ImageSet,
        seed: int,
    ) -> Iterator[ImageSet]:
        def fooling(name: str, images: Tensor, kappa: float | None = None) -> ImageSet:
            wrong = victim.logits(images := rounded(images)).argmax(1) != chosen.labels
            return ImageSet.of("attack", kappa, chosen.indices, chosen.images, images, wrong, name)

        for name, steps in {"FGSM": 0, "PGD": self.steps}.items():
            for radius in dict.fromkeys((self.small, self.large)):
                yield fooling(f"{name} {radius:.3g}", _ascended(victim, chosen, LINF, radius, steps, seed))
        radius = self.l2 or chosen.images[0].numel() ** 0.5 / 28
        yield fooling(f"L2 PGD {radius:.3g}", _ascended(victim, chosen, L2, radius, self.steps, seed))
        for kappa in dict.fromkeys([0.0, *_clean_margins(victim, chosen)]):
            found = attack(chosen.images, chosen.labels, gd=gd, kappa=kappa, bits=8)
            yield fooling(f"{gd.name} κ={kappa:g}", found.images, kappa)
        noise = torch.randn(clean.images.shape, generator=torch.Generator().manual_seed(seed))
        for deviation in dict.fromkeys((self.noise, self.large)):
            noisy = rounded((clean.images + deviation * noise).clamp(0, 1))
            before, after = (victim.logits(images).argmax(1) for images in (clean.images, noisy))
            yield ImageSet.of(
                "noise", None, clean.sources, clean.images, noisy, before == after, f"noise {deviation:.3g}"
            )


def _ascended(victim: Victim, chosen: Selection, norm: Norm, radius: float, steps: int, seed: int) -> Tensor:
    """PGD as it is commonly run: to its last step, however early it succeeds. Without steps, FGSM."""

    def loss(labels: Tensor, points: Tensor) -> Tensor:
        own, others = Goal(labels, False, labels).own_and_others(victim.network(points).logits)
        return (others.logsumexp(1) - own).sum()

    parts = (each.to(victim.device).split(victim.network.rows) for each in (chosen.images, chosen.labels))
    with seeded(seed, victim.device):
        found = [
            worst_case(partial(loss, labels), images, norm, radius, steps or 1, bool(steps))
            for images, labels in zip(*parts, strict=True)
        ]
    return torch.cat(found).cpu()


def _clean_margins(victim: Victim, chosen: Selection) -> list[float]:
    margins = Goal(chosen.labels, False, torch.zeros(len(chosen))).margin(victim.logits(chosen.images))
    if (centres := victim.network.centres) is not None:  # A tropical layer caps every margin.
        cap = min(float(tropical_distance(centres[label], centres).max()) for label in chosen.labels.unique())
        margins = margins.clamp(max=0.9 * victim.network.scale * cap)
    return [float(f"{margins.quantile(share):.2g}") for share in _MARGIN_QUANTILES]
