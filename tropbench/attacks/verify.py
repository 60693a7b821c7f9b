"""The one place where a search's points become results: on the user's own model, whatever the search believed."""

from dataclasses import replace

import torch
from torch import Tensor

from tropbench.attacks.victim import Victim
from tropbench.errors import require
from tropbench.threat import Goal

_STRETCHES = (1.0, 1.0001, 1.001, 1.01)
"""A point that misses by a rounding error would make the model look robust, so it is tried a little farther out."""


def verify(
    victim: Victim, originals: Tensor, found: Tensor, free: Tensor, goal: Goal, bits: int | None = None
) -> tuple[Tensor, Tensor]:
    """The adversarial images and their distances. A failure is the original, at an infinite distance."""
    images = originals.clone()
    distance = originals.new_full((len(originals),), torch.inf)
    found = found.where(free, originals)
    for stretch in _STRETCHES:
        rows = distance.isinf().nonzero()[:, 0]
        if not len(rows):
            break
        tried = originals[rows].lerp(found[rows], stretch).clamp(0, 1)
        tried = tried if bits is None else rounded(tried, bits)
        distance[rows] = (
            goal[rows].distance(originals[rows], tried).where(goal[rows].is_met(victim.logits(tried)), torch.inf)
        )
        images[rows] = tried
    images[distance.isinf()] = originals[distance.isinf()]
    return images, distance


def require_holding(victim: Victim, images: Tensor, goal: Goal, kappa: float) -> None:
    """Successes must hold once more, in batches of another size. This catches what the entry checks did not provoke."""
    if len(images):
        holds = replace(goal, lead=torch.full_like(goal.lead, kappa)).is_met(victim.logits(images, batch=13))
        require(
            holds.all(),
            f"{int((~holds).sum())} of {len(images)} successes did not hold on a second pass: "
            "the model is random, or an image's logits depend on the rest of its batch",
        )


def rounded(images: Tensor, bits: int = 8) -> Tensor:
    """As a file with so many bits for each value would store them."""
    return ((2**bits - 1) * images).round() / (2**bits - 1)
