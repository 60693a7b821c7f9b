"""The images that detectors are tried on: clean ones, attacks, and their controls."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tropbench.attacks import AttackResult, Method, Victim
from tropbench.attacks.selection import Selection
from tropbench.attacks.verify import rounded
from tropbench.data import Split
from tropbench.data.dataset import digest_of
from tropbench.detectors.noise import with_noise
from tropbench.errors import require, require_range
from tropbench.threat import Goal


@dataclass(frozen=True)
class CleanCounts:
    """How many clean images fit the detectors, set their thresholds, and measure their false positives."""

    fit: int = 550
    threshold: int = 2000
    test: int = 450

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            require_range(name, count, 1)

    def draw(self, images: int, seed: int, taken: Tensor, avoided: Sequence[int] = ()) -> list[Tensor]:
        """Disjoint random indices into a test set of so many images, in the order of the fields.

        None is among `taken`, and none among `avoided` while others are left.
        """
        counts = [self.fit, self.threshold, self.test]
        order = torch.randperm(images, generator=torch.Generator().manual_seed(seed))
        free = order[~torch.isin(order, taken)]
        require(
            sum(counts) <= len(free),
            f"too few clean images: clean.fit, clean.threshold and clean.test ask for {sum(counts):,}, "
            f"but the test set has {len(free):,} beside the attacked ones",
        )
        free = free[np.argsort(np.isin(free.numpy(), avoided), kind="stable")]
        return list(free[: sum(counts)].split(counts))


@dataclass(frozen=True)
class ImageSet:
    """`sources` are the test images that these came from. Those of the `tried` that did not qualify are left out."""

    kind: str
    kappa: float | None
    sources: Tensor
    images: Tensor
    l2: Tensor
    tried: int
    name: str = ""

    @classmethod
    def of(
        cls,
        kind: str,
        kappa: float | None,
        sources: Tensor,
        originals: Tensor,
        images: Tensor,
        qualifies: Tensor,
        name: str = "",
    ) -> ImageSet:
        l2 = (images - originals).flatten(1).norm(dim=1)
        return cls(kind, kappa, sources[qualifies], images[qualifies], l2[qualifies], len(images), name)


def attacked_sets(
    victim: Victim,
    attack: Callable[..., AttackResult],
    chosen: Selection,
    gd: Method,
    kappa: float,
    clean: ImageSet,
    seed: int,
) -> list[ImageSet]:
    """Attacks on each chosen image towards every other class, and their three controls."""
    aimed, targets = chosen.towards_every_other(victim.logits(chosen.images[:1]).shape[1])
    whole, inked = (
        attack(aimed.images, aimed.labels, gd=gd, targets=targets, kappa=kappa, mask=mask)
        for mask in (None, aimed.images > 0)
    )
    # A rounded image that lost some of its lead still fools the model.
    eight_bit = rounded(whole.images)
    survives = whole.success & Goal(targets, True, torch.zeros(len(targets))).is_met(victim.logits(eight_bit))
    return [
        ImageSet.of("attack", kappa, aimed.indices, aimed.images, whole.images, whole.success),
        ImageSet.of("rounded", kappa, aimed.indices, aimed.images, eight_bit, survives),
        ImageSet.of("ink", kappa, aimed.indices, aimed.images, inked.images, inked.success),
        _noisy(victim, clean, kappa, whole.l2[whole.success], seed),
    ]


def _noisy(victim: Victim, clean: ImageSet, kappa: float, sizes: Tensor, seed: int) -> ImageSet:
    """Noise as large as the attacks, on the clean test images. It is harmless where the prediction stays."""
    if not len(sizes):
        return ImageSet("noise", kappa, clean.sources[:0], clean.images[:0], sizes, 0)
    evenly = torch.linspace(0, len(sizes) - 1, len(clean.images)).round().long()
    noisy = with_noise(clean.images, sizes[evenly], torch.Generator().manual_seed(seed))
    before, after = (victim.logits(images).argmax(1) for images in (clean.images, noisy))
    return ImageSet.of("noise", kappa, clean.sources, clean.images, noisy, before == after)


def places_in(split: Split, images: Iterable[Tensor]) -> list[int]:
    """The indices of the split's images that equal one of these."""
    wanted = {digest_of(image) for image in images}
    return [index for index in range(len(split)) if digest_of(split.images(index)) in wanted] if wanted else []
