"""Decoupled direction and norm (Rony et al., 2019), the generic baseline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.attacks.problem import Method, Problem, unit
from tropbench.errors import require, require_positive, require_range
from tropbench.models.classifier import Outputs

_FIRST_RATE, _LAST_RATE = 1.0, 0.01
_RANDOM_DIRECTIONS = 16


@dataclass(frozen=True)
class Ddn(Method):
    name = "ddn"
    steps: int = 1000
    norm: float = 1.0
    """The perturbation's first length."""
    gamma: float = 0.05
    """The length shrinks by this share after a success, and grows by it after a failure."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("steps", self.steps, 1, 10**6)
        require_positive("norm", self.norm)
        require(0 < self.gamma < 1, f"gamma must be between 0 and 1, got {self.gamma}")

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        def log_odds(outputs: Outputs, rows: slice) -> Tensor:
            # The gradient has the cross-entropy's direction, and does not vanish where the model is sure.
            own, others = problem.goal[rows].own_and_others(outputs.logits)
            return others.logsumexp(1) - own if problem.goal.targeted else own - others.logsumexp(1)

        points, originals = starts, problem.originals
        norm = torch.full_like(problem.goal.lead, self.norm)
        steepest = torch.zeros_like(norm)
        farthest = torch.maximum(problem.high - originals, originals - problem.low).norm(dim=1)
        free, random = problem.high > problem.low, problem.directions(_RANDOM_DIRECTIONS)
        for step in range(self.steps):
            found = problem.evaluate(points, log_odds)
            rate = _LAST_RATE + (_FIRST_RATE - _LAST_RATE) * (1 + math.cos(math.pi * step / self.steps)) / 2
            norm = torch.where(found.margin < 0, norm * (1 - self.gamma), norm * (1 + self.gamma)).minimum(farthest)
            # On a flat spot, as tropical layers have, the gradient is rounding noise, and a random direction stands in.
            gradient = found.gradient * free
            steepest = steepest.maximum(slope := gradient.norm(dim=1))
            is_flat = slope <= 100 * torch.finfo(slope.dtype).eps * steepest.maximum(found.value.abs())
            downhill = torch.where(is_flat[:, None], random[:, step % _RANDOM_DIRECTIONS], unit(gradient))
            direction = unit(points - originals - rate * downhill)
            points = problem.clip(originals + norm[:, None] * direction)
            yield (step + 1) / self.steps
