"""A random search over square windows, after Andriushchenko et al. (2020). It uses no gradient."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.attacks import chance
from tropbench.attacks.problem import Method, Problem, Walk
from tropbench.errors import require_range
from tropbench.execution.devices import Number

_FIRST_AREA, _LAST_AREA = 0.8, 0.0016
"""The share of the image that a window covers. It shrinks mostly in the early steps."""
_MOST_SIGNS = 4


@dataclass(frozen=True)
class Square(Method):
    name = "square"
    norms = ("l2", "linf", "l1")
    needs_eps = True
    needs_gradients = False
    steps: int = 5000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("steps", self.steps, 1, 50_000)

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        channels, height, width = problem.network.planes
        signs = chance.normal(problem.seeds, channels * width).sign().to(starts)
        stripes = signs.view(-1, channels, 1, width).expand(-1, -1, height, -1).flatten(1)
        change = problem.box.clip(problem.radius[:, None] * problem.goal.norm.unit(stripes))
        yield from repaint(problem, change, self.steps, 1, _FIRST_AREA)


def repaint(problem: Problem, change: Tensor, steps: int, trials: int, first_area: float) -> Iterator[float]:
    """Each step tries `trials` windows for each image, and keeps the best unless it raises the margin."""
    seeds = problem.seeds[:, None] * trials + torch.arange(trials, device=change.device)
    walk = _Painting(problem, change, _margin(problem, change), seeds)
    for step in range(steps):
        area = first_area * (_LAST_AREA / first_area) ** ((step / steps) ** 0.3)
        walk.advance(*(max(1, round(length * area**0.5)) for length in problem.network.planes[1:]))
        if not (walk := walk.unfooled(step)):
            return
        yield (step + 1) / steps


@dataclass(eq=False)
class _Painting(Walk):
    change: Tensor
    margin: Tensor
    seeds: Tensor
    """(rows, trials)."""

    def step(self, *sides: Number) -> None:
        rows, trials = torch.arange(len(self), device=self.change.device), self.seeds.shape[1]
        repeated = self.problem if trials == 1 else self.problem[rows.repeat_interleave(trials)]
        draws = chance.uniform(self.seeds.copy_(chance.next_seeds(self.seeds)).flatten(), 4 + _MOST_SIGNS)
        proposals = _proposal(repeated, self.change.repeat_interleave(trials, 0), sides, draws.to(self.change))
        found, best = _margin(repeated, proposals).view(-1, trials).min(1)
        # A tie moves on too, which crosses flat ground.
        self.change.copy_(proposals[rows * trials + best].where((found <= self.margin)[:, None], self.change))
        self.margin.clamp_(max=found)


def _margin(problem: Problem, change: Tensor) -> Tensor:
    return problem.goal.margin(problem.forward(problem.originals + change).logits)


def _proposal(problem: Problem, change: Tensor, sides: Sequence[Number], draws: Tensor) -> Tensor:
    """Paint one window up or down in each channel, as strongly as the radius allows."""
    norm, radius, channels = problem.goal.norm, problem.radius[:, None], problem.network.planes[0]
    signs = (draws[:, 4:] - 0.5).sign().repeat(1, -(-channels // _MOST_SIGNS))[:, :channels, None]
    paint = (signs * _window(problem, sides, draws[:, :2])).flatten(1)
    if norm.order == math.inf:
        return problem.box.clip(change.where(paint == 0, radius * paint))
    # In the other norms the paint must come from somewhere, so a second window is wiped.
    kept = change * (paint == 0) * ~_window(problem, sides, draws[:, 2:4]).expand(-1, channels, -1).flatten(1)
    spare = (radius**norm.order - norm.size(kept)[:, None] ** norm.order).relu() ** (1 / norm.order)
    return problem.box.clip(kept + spare * norm.unit(paint * (problem.box.room(0 * paint, paint) > 0)))


def _window(problem: Problem, sides: Sequence[Number], corners: Tensor) -> Tensor:
    """(rows, 1, pixels of a channel), from two numbers in [0, 1) for each row."""
    inside = []
    for length, side, corner in zip(problem.network.planes[1:], sides, corners.T, strict=True):
        places = torch.arange(length, device=corners.device) - (corner[:, None] * (length - side + 1)).floor()
        inside.append((places >= 0) & (places < side))
    return (inside[0][:, :, None] & inside[1][:, None]).flatten(1)[:, None]
