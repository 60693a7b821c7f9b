"""Decoupled direction and norm (Rony et al., 2019), the generic baseline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.attacks.problem import Method, Problem, Walk
from tropbench.errors import require, require_positive, require_range
from tropbench.execution.devices import Number
from tropbench.settings import Radius
from tropbench.threat import L2

_FIRST_RATE, _LAST_RATE = 1.0, 0.01
_RANDOM_DIRECTIONS = 16


@dataclass(frozen=True)
class Ddn(Method):
    name = "ddn"
    steps: int = 1000
    length: Radius = 1.0
    """The perturbation's first length."""
    gamma: float = 0.05
    """The length shrinks by this share after a success, and grows by it after a failure."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("steps", self.steps, 1, 10**6)
        require_positive("length", self.length)
        require(0 < self.gamma < 1, f"gamma must be between 0 and 1, got {self.gamma}")

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        length = torch.full_like(problem.goal.lead, self.length)
        farthest = torch.maximum(problem.high - problem.originals, problem.originals - problem.low).norm(dim=1)
        random = problem.directions(_RANDOM_DIRECTIONS)
        walk = _DdnWalk(problem, starts.clone(), length, torch.zeros_like(length), farthest, random)
        for step in range(self.steps):
            rate = _LAST_RATE + (_FIRST_RATE - _LAST_RATE) * (1 + math.cos(math.pi * step / self.steps)) / 2
            walk.advance(rate, self.gamma, walk.random[:, step % _RANDOM_DIRECTIONS])
            if not (walk := walk.unfooled(step)):
                return
            yield (step + 1) / self.steps


@dataclass(eq=False)
class _DdnWalk(Walk):
    points: Tensor
    length: Tensor
    steepest: Tensor
    farthest: Tensor
    random: Tensor

    def step(self, rate: Number, gamma: Number, random: Tensor) -> None:
        problem = self.problem
        found = problem.evaluate(self.points, problem.log_odds)
        self.length.mul_(1 + gamma * torch.where(found.margin < 0, -1, 1)).clamp_(max=self.farthest)
        # On a flat spot, as tropical layers have, the gradient is rounding noise, and a random direction stands in.
        gradient = found.gradient * (problem.high > problem.low)
        self.steepest.clamp_(min=(slope := gradient.norm(dim=1)))
        is_flat = slope <= 100 * torch.finfo(slope.dtype).eps * self.steepest.maximum(found.value.abs())
        downhill = torch.where(is_flat[:, None], random, L2.unit(gradient))
        direction = L2.unit(self.points - problem.originals - rate * downhill)
        self.points.copy_(problem.clip(problem.originals + self.length[:, None] * direction))
