"""Searches that use no gradient of the model, to check those that do."""

import torch
from torch import Tensor

from tropbench.attacks.verify import verify
from tropbench.attacks.victim import Victim
from tropbench.threat import L2, Goal

_LENGTHS = 1e-3 * 1.5 ** torch.arange(24)
"""In units of the diagonal of the pixel box. At the last ones nearly every pixel is clipped."""
_BISECTIONS = 8


def along_rays(victim: Victim, images: Tensor, goal: Goal, directions: Tensor) -> tuple[Tensor, Tensor]:
    """The first misclassified point in each image's direction, and its distance, which is infinite if there is none."""
    rays = (L2.unit(directions.flatten(1)) * images[0].numel() ** 0.5).view_as(images)

    def point(rows: Tensor, lengths: Tensor) -> Tensor:
        return (images[rows] + lengths.view(-1, *[1] * (images.ndim - 1)) * rays[rows]).clamp(0, 1)

    short, long = torch.zeros_like(goal.lead), torch.full_like(goal.lead, torch.inf)

    def narrow(rows: Tensor, lengths: Tensor) -> None:
        if len(rows):
            fooled = goal[rows].is_met(victim.logits(point(rows, lengths)))
            long[rows[fooled]], short[rows[~fooled]] = lengths[fooled], lengths[~fooled]

    for length in _LENGTHS:
        rows = long.isinf().nonzero()[:, 0]
        narrow(rows, length.to(short).expand(len(rows)))
    rows = long.isfinite().nonzero()[:, 0]
    for _ in range(_BISECTIONS):
        narrow(rows, (short[rows] + long[rows]) / 2)
    found = point(torch.arange(len(images), device=images.device), long.nan_to_num(posinf=0))
    return verify(victim, images, found, torch.ones_like(images, dtype=torch.bool), goal)


def random_noise(victim: Victim, images: Tensor, goal: Goal, seed: int, rays: int = 10) -> tuple[Tensor, Tensor]:
    """The best of several random directions, the same for every image."""
    directions = torch.randn(rays, *images.shape[1:], generator=torch.Generator().manual_seed(seed))
    best = images, torch.full_like(goal.lead, torch.inf)
    for direction in directions:
        best = _nearer(best, along_rays(victim, images, goal, direction.to(images).expand_as(images)))
    return best


def _nearer(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Of two sets of images and their distances, each image's nearer one."""
    images, better = first[0].clone(), second[1] < first[1]
    images[better] = second[0][better]
    return images, first[1].minimum(second[1])
