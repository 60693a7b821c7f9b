"""The facet attack's step along the decision boundary, and its schedule in each norm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tropbench.attacks.moves import MOVES, Aim
from tropbench.attacks.problem import Problem
from tropbench.attacks.routes import Routes, shortfall
from tropbench.models.classifier import Outputs

Stages = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class _Schedule:
    """What suits one norm."""

    stages: Stages
    """Routes per image, and steps, in each stage at effort 1."""
    last_shrink: float
    """The share of the perturbation that the last step takes back."""
    linger: float
    """The higher, the longer that share stays near its first value."""
    dither: float
    """The first step reads the gradient where each pixel's change is off by about this share. It falls to 0."""
    soft_until: float
    """The share of the steps after which ReLUs are hard again."""
    momentum: float
    """Of the normal. A step in L∞ sees only its signs, which flicker without it."""
    doubt: float
    """The share by which a longer race may well end nearer."""


SCHEDULES = {
    "l2": _Schedule(((10, 7), (5, 7), (3, 12), (1, 85)), 0.02, 2.5, 0.5, 0.7, 0.3, 0.07),
    "linf": _Schedule(((10, 9), (5, 12), (3, 22), (1, 85)), 0.008, 2.0, 0.25, 0.6, 0.7, 0.025),
    "l1": _Schedule(((10, 9), (5, 12), (3, 22), (1, 110)), 0.008, 1.5, 0.15, 0.75, 0.3, 0.12),
}

_FIRST_SHRINK = 0.7
"""The share of the perturbation that the first step takes back."""
_TEMPERATURE = (0.12, 0.003)
"""Of the smoothed max and min, at the first and the last step, in units of the image's margin."""
RELU_SOFTNESS = 1.2
"""At the first step. The ReLUs of a robust network lie far from their kinks."""
_PINNED_UNTIL = 0.9
"""The share of the steps after which pinned coordinates are free."""
_GROWTH, _LEAST_REACH = 0.25, 0.5
"""A step may lengthen the perturbation by this share, and always by this many of the norm's strides."""
_LANDINGS = 8


@dataclass(frozen=True)
class Slide:
    """Points on their way along the boundary. A step keeps every shape, and never waits for the device."""

    problem: Problem
    routes: Routes
    change: Tensor
    overshoot: Tensor
    estimate: Tensor
    """Of the distance at which each route meets the boundary."""
    memory: Tensor
    """The normals so far, summed with momentum."""

    @classmethod
    def starting(cls, problem: Problem, routes: Routes, change: Tensor) -> "Slide":
        zeros = torch.zeros_like(problem.goal.lead)
        return cls(problem, routes, problem.box.clip(change), zeros, zeros + torch.inf, torch.zeros_like(change))

    def __getitem__(self, rows: Any) -> "Slide":
        return Slide(*(part[rows] for part in vars(self).values()))

    def step(self, time: float, damping: float, noise: Tensor) -> "Slide":
        """`time` runs from 0 to 1 over the whole race."""
        norm, schedule = self.problem.goal.norm, SCHEDULES[self.problem.goal.norm.name]
        # Long steps pass over the small dents of a ReLU network's boundary, so they last well into the search.
        # A target must beat several classes at once, which takes more short steps to settle.
        linger = 1.5 if self.problem.goal.targeted else schedule.linger
        shrink = damping * between(_FIRST_SHRINK, schedule.last_shrink, time**linger)
        softness = damping * RELU_SOFTNESS * max(0, 1 - time / schedule.soft_until) ** 2
        # Gradients read beside the point average over the dents of a rough boundary, in which a search would stick.
        normal, outside = self._linearise(time, softness, 1 + damping * schedule.dither * (1 - time) * noise)
        memory = self.memory
        if schedule.momentum:
            memory = schedule.momentum * memory + normal
            normal = memory / memory.norm(dim=1, keepdim=True).clamp(min=1e-20)
        # At an edge between facets every step lands just outside the other one, so a miss widens the aim.
        overshoot = (self.overshoot + torch.where(outside > 0, 0.02, -0.02)).clamp(min=0.001)
        size = norm.size(self.change)
        reach = ((shrink + _GROWTH) * size).clamp(min=_LEAST_REACH * norm.stride(len(noise)))
        aim = Aim(self.change, size, normal, outside, shrink * overshoot, shrink, reach, self.problem.box)
        change, estimate = MOVES[norm.name](aim)
        estimate = estimate.where(self.estimate.isinf(), (self.estimate + estimate) / 2)
        return replace(self, change=change, overshoot=overshoot, estimate=estimate, memory=memory)

    def aim_inside(self, depth: float) -> tuple["Slide", Tensor]:
        """Aim this share of the change inside the boundary. Also returns which points were outside it."""
        norm, (normal, outside) = self.problem.goal.norm, self._linearise(1.0)
        size = norm.size(self.change)
        aim = Aim(self.change, size, normal, outside, torch.full_like(size, depth), 0, _GROWTH * size, self.problem.box)
        return replace(self, change=MOVES[norm.name](aim)[0]), outside > 0

    def _linearise(self, time: float, softness: float = 0.0, dither: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """The boundary's unit normal, and how far outside it each point lies."""
        temperature = between(*_TEMPERATURE, time)

        def objective(outputs: Outputs, rows: slice) -> Tensor:
            return shortfall(self.problem[rows], self.routes[rows], outputs, temperature, time < _PINNED_UNTIL)

        beside = (self.change * dither).clamp_(*self.problem.box)
        found = self.problem.evaluate(self.problem.originals + beside, objective, softness)
        steepness = found.gradient.norm(dim=1).clamp(min=1e-30)
        normal = found.gradient.div_(steepness[:, None])
        return normal, found.value / steepness - torch.linalg.vecdot(normal, beside.sub_(self.change))


def between(first: float, last: float, share: float) -> float:
    return first * (last / first) ** share


def land(slide: Slide) -> None:
    """The last point may still lie just outside. Aim ever farther in, until it is a success."""
    for attempt in range(_LANDINGS):
        if len(slide.problem):
            slide, missed = slide.aim_inside(1e-4 * 2.5**attempt)
            slide = slide[missed]
