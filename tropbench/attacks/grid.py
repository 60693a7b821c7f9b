"""`bits=`: from a search's nearest points to the nearest successes on the grid."""

import torch
from torch import Tensor

from tropbench.attacks.problem import Problem
from tropbench.attacks.verify import rounded
from tropbench.threat.norms import L2, bisect

_STRETCHES = [1 + 0.002 * (1.6**rung - 1) for rung in range(20)]
_BISECTIONS = 6
_REPAIRS = 60
_COARSE, _RECHOICES = 1.1, 40
"""Where the grid lengthens a change by this factor, its pixels are chosen again so many times."""


def onto_grid(problem: Problem, bits: int, has_gradients: bool) -> None:
    """Replace the ledger's points by points of the grid."""
    problem = problem[problem.nearest.isfinite()]
    change = problem.ledger.points[problem.images] - problem.originals
    problem.ledger.points[problem.images], problem.ledger.distance[problem.images] = problem.originals, torch.inf
    _stretch(problem, change, bits)
    if has_gradients:
        _repair(problem, change, bits)
        if problem.goal.norm is L2 and problem.goal.eps is None:
            _rechoose(problem, change, bits)


def _snapped(problem: Problem, change: Tensor, bits: int) -> Tensor:
    return rounded(problem.clip(problem.originals + change), bits)


def _stretch(problem: Problem, change: Tensor, bits: int) -> None:
    """A nearest change is largest where a pixel gains most for its cost, and stretching it rounds those up first."""
    # A change far finer than the grid first shows when its largest pixel reaches half a level.
    change = change * (0.5 / (2**bits - 1) / change.abs().amax(1, keepdim=True).clamp(min=1e-12)).clamp(min=1)
    short, long = torch.zeros_like(problem.goal.lead), torch.full_like(problem.goal.lead, torch.inf)

    def narrow(rows: Tensor, stretch: Tensor) -> None:
        if rows.any():
            part, stretch = problem[rows], stretch[rows]
            fooled = part.goal.is_met(part.forward(_snapped(part, stretch[:, None] * change[rows], bits)).logits)
            short[rows], long[rows] = short[rows].where(fooled, stretch), stretch.where(fooled, long[rows])

    for stretch in _STRETCHES:
        narrow(long.isinf(), torch.full_like(long, stretch))
    for _ in range(_BISECTIONS):
        narrow(long.isfinite() & ~problem.is_fooled, (short.maximum(0.98 * long.clamp(max=1)) + long) / 2)


def _repair(problem: Problem, change: Tensor, bits: int) -> None:
    """Where the ray found no success, or only a far one, follow the gradient from grid point to grid point."""
    norm, level = problem.goal.norm, 1 / (2**bits - 1)
    good = 1.02 * norm.size(change) + level if problem.goal.eps is None else problem.goal.eps + 1e-7
    for step in range(_REPAIRS):
        rows = problem.nearest > good
        problem, change, good = problem[rows], change[rows], good[rows]
        if not len(problem):
            return
        found = problem.evaluate(_snapped(problem, change, bits))
        direction = norm.steepest(-found.gradient, change, problem.box)
        needed = found.value / -torch.linalg.vecdot(found.gradient, direction).clamp(max=-1e-30)
        least = 0.1 * 1.05**step * level / direction.abs().amax(1).clamp(min=1e-12)
        stride = needed.minimum(0.05 * good).maximum(least)
        change = problem.box.clip(change + stride[:, None] * direction)
        if problem.goal.eps is not None:
            change = norm.project(change, problem.radius, problem.box)
        good = good.where(found.margin >= 0, torch.inf) if problem.goal.eps is None else good


def _rechoose(problem: Problem, change: Tensor, bits: int) -> None:
    """On a coarse grid a few pixels move far, which meets another part of the boundary than the fine change did.

    So the pixels' merits follow the gradients at the grid points, while the length follows success.
    """
    rows = problem.nearest.isfinite() & (problem.nearest > _COARSE * L2.size(change)) & change.any(1)
    problem, merits = problem[rows], L2.unit(change[rows])
    length = problem.nearest
    for step in range(_RECHOICES if len(problem) else 0):
        found, left = problem.evaluate(_at_length(problem, merits, length, bits)), 1 - step / _RECHOICES
        merits = L2.unit(merits - 0.4 * left**1.5 * L2.unit(found.gradient))
        length = (length * (1 + left * torch.where(found.margin < 0, -0.05, 0.02))).minimum(0.999 * problem.nearest)


def _at_length(problem: Problem, merits: Tensor, length: Tensor, bits: int) -> Tensor:
    """The grid point along the merits that is just no farther than `length`."""
    first = 0.5 / (2**bits - 1) / merits.abs().amax(1, keepdim=True)

    def point(share: Tensor) -> Tensor:
        return _snapped(problem, first * 1000**share * merits, bits)

    return point(bisect(lambda share: L2.size(point(share) - problem.originals) > length, merits, 13)[0])
