"""`bits=`: from a search's nearest points to the nearest successes on the grid."""

import torch
from torch import Tensor

from tropbench.attacks.problem import Problem
from tropbench.attacks.verify import rounded

_STRETCHES = [1 + 0.002 * (1.6**rung - 1) for rung in range(20)]
_BISECTIONS = 6
_REPAIRS = 60


def onto_grid(problem: Problem, bits: int, has_gradients: bool) -> None:
    """Replace the ledger's points by points of the grid."""
    problem = problem[problem.nearest.isfinite()]
    change = problem.ledger.points[problem.images] - problem.originals
    problem.ledger.points[problem.images], problem.ledger.distance[problem.images] = problem.originals, torch.inf
    _stretch(problem, change, bits)
    if has_gradients:
        _repair(problem, change, bits)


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
