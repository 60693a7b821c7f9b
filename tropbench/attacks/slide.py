"""The facet attack's step along the decision boundary, and its schedule in each norm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tropbench.attacks.moves import MOVES, Aim
from tropbench.attacks.problem import Problem, Walk
from tropbench.attacks.routes import Routes, shortfall
from tropbench.execution.devices import Number
from tropbench.models.classifier import Outputs
from tropbench.threat import Goal

Stages = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class _Schedule:
    """What suits one norm."""

    stages: Stages
    """Routes per image, and steps, in each stage at effort 1."""
    heats: float
    """The stages before the last take this share of the race's time, which runs from 0 to 1."""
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
    "l2": _Schedule(((10, 7), (5, 7), (3, 12), (1, 45)), 0.235, 0.02, 2.5, 0.5, 0.7, 0.3, 0.07),
    "linf": _Schedule(((10, 9), (5, 12), (3, 22), (1, 60)), 0.335, 0.008, 2.0, 0.25, 0.6, 0.7, 0.025),
    "l1": _Schedule(((10, 9), (5, 12), (3, 22), (1, 75)), 0.28, 0.008, 1.5, 0.15, 0.75, 0.3, 0.12),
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
_DAMPING = 0.1
"""The factor on the shrink, the dither and the softness at the end of each stage but the last."""
_LANDINGS = 8


class Pace(NamedTuple):
    """All that changes from step to step. The defaults are those of an exact reading."""

    shrink: Number = 0.0
    dither: Number = 0.0
    softness: Number | None = None
    temperature: Number = _TEMPERATURE[1]
    pinned: Number = 0.0
    """1 while a route keeps to its coordinates."""

    @classmethod
    def at(cls, time: float, damping: float, goal: Goal) -> Pace:
        schedule = SCHEDULES[goal.norm.name]
        # Long steps pass over the small dents of a ReLU network's boundary, so they last well into the search.
        # A target must beat several classes at once, which takes more short steps to settle.
        linger = 1.5 if goal.targeted else schedule.linger
        return cls(
            damping * _between(_FIRST_SHRINK, schedule.last_shrink, time**linger),
            damping * schedule.dither * (1 - time),
            damping * RELU_SOFTNESS * max(0, 1 - time / schedule.soft_until) ** 2 or None,
            _between(*_TEMPERATURE, time),
            float(time < _PINNED_UNTIL),
        )


def paces_of(stages: Stages, goal: Goal) -> list[list[Pace]]:
    """For each step of each stage."""
    *heats, final = (steps for _, steps in stages)
    middle = SCHEDULES[goal.norm.name].heats if heats else 0
    times = (middle * step / sum(heats) for step in range(sum(heats)))
    # Long steps make some routes look nearer than they are, so a stage settles before it is judged.
    dampings = [[_between(1, _DAMPING, (done / (steps - 1)) ** 2) for done in range(steps)] for steps in heats]
    paces = [[Pace.at(next(times), damping, goal) for damping in stage] for stage in dampings]
    return [*paces, [Pace.at(middle + (1 - middle) * done / (final - 1), 1, goal) for done in range(final)]]


@dataclass(eq=False)
class Slide(Walk):
    """Points on their way along the boundary."""

    routes: Routes
    places: Tensor
    """The caller's numbers for the rows."""
    change: Tensor
    overshoot: Tensor
    estimate: Tensor
    """Of the distance at which each route meets the boundary."""
    memory: Tensor
    """The normals so far, summed with momentum."""

    @classmethod
    def starting(cls, problem: Problem, routes: Routes, places: Tensor, change: Tensor) -> Slide:
        zeros = torch.zeros_like(problem.goal.lead)
        return cls(
            problem, routes, places, problem.box.clip(change), zeros, zeros + torch.inf, torch.zeros_like(change)
        )

    def step(self, noise: Tensor, *numbers: Number | None) -> None:
        norm, pace = self.problem.goal.norm, Pace._make(numbers)
        # Gradients read beside the point average over the dents of a rough boundary, in which a search would stick.
        normal, outside = self._linearise(pace, (self.change * (1 + pace.dither * noise)).clamp_(*self.problem.box))
        memory = torch.add(normal, self.memory, alpha=SCHEDULES[norm.name].momentum, out=self.memory)
        normal = memory / memory.norm(dim=1, keepdim=True).clamp(min=1e-20)
        # At an edge between facets every step lands just outside the other one, so a miss widens the aim.
        self.overshoot.add_(torch.where(outside > 0, 0.02, -0.02)).clamp_(min=0.001)
        size = norm.size(self.change)
        reach = ((pace.shrink + _GROWTH) * size).clamp(min=_LEAST_REACH * norm.stride(len(noise)))
        depth = pace.shrink * self.overshoot
        aim = Aim(self.change, size, normal, outside, depth, pace.shrink, reach, self.problem.box)
        change, estimate = MOVES[norm.name](aim)
        self.change.copy_(change)
        self.estimate.copy_(estimate.where(self.estimate.isinf(), (self.estimate + estimate) / 2))

    def land(self) -> None:
        """The last point may still lie just outside. Aim ever farther in, until it is a success."""
        slide, norm = self, self.problem.goal.norm
        for attempt in range(_LANDINGS):
            if not slide:
                return
            normal, outside = slide._linearise(Pace(), slide.change.clone())
            size, depth = norm.size(slide.change), torch.full_like(outside, 1e-4 * 2.5**attempt)
            aim = Aim(slide.change, size, normal, outside, depth, 0, _GROWTH * size, slide.problem.box)
            slide = replace(slide, change=MOVES[norm.name](aim)[0])[(outside > 0).nonzero()[:, 0]]

    def _linearise(self, pace: Pace, beside: Tensor) -> tuple[Tensor, Tensor]:
        """The boundary's unit normal as read at the changes `beside`, and how far outside it each point lies."""

        def objective(outputs: Outputs, rows: slice) -> Tensor:
            return shortfall(self.problem[rows], self.routes[rows], outputs, pace.temperature, pace.pinned)

        found = self.problem.evaluate(self.problem.originals + beside, objective, pace.softness)
        steepness = found.gradient.norm(dim=1).clamp(min=1e-30)
        normal = found.gradient.div_(steepness[:, None])
        return normal, found.value / steepness - torch.linalg.vecdot(normal, beside.sub_(self.change))


def _between(first: float, last: float, share: float) -> float:
    return first * (last / first) ** share
