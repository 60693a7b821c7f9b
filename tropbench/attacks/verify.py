"""The one place where a search's points become results: on the real model, whatever the search believed."""

import torch
from torch import Tensor, nn

from tropbench.attacks.goal import Goal
from tropbench.models import logits_of

_STRETCHES = (1.0, 1.0001, 1.001, 1.01)
"""A point that misses by a rounding error would make the model look robust, so it is tried a little farther out."""


def verify(model: nn.Module, originals: Tensor, found: Tensor, free: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
    """The adversarial images and their distances. A failure is the original, at an infinite distance."""
    images = originals.clone()
    l2 = originals.new_full((len(originals),), torch.inf)
    found = found.where(free, originals)
    for stretch in _STRETCHES:
        rows = l2.isinf().nonzero()[:, 0]
        if not len(rows):
            break
        tried = originals[rows].lerp(found[rows], stretch).clamp(0, 1)
        fooled = fools(model, tried, goal[rows])
        images[rows[fooled]] = tried[fooled]
        l2[rows[fooled]] = (tried - originals[rows])[fooled].flatten(1).norm(dim=1)
    return images, l2


def fools(model: nn.Module, images: Tensor, goal: Goal) -> Tensor:
    return goal.margin(logits_of(model, images)) < 0


def rounded(images: Tensor) -> Tensor:
    """As an 8-bit file would store them."""
    return (255 * images).round() / 255
