"""Projected gradient descent (Madry et al., 2018), the familiar baseline. With one step it is FGSM."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.attacks.problem import Method, Problem, Walk
from tropbench.errors import require, require_positive, require_range
from tropbench.execution.devices import Number
from tropbench.threat.norms import Box, Norm

_TRAVEL = 2.5
"""All steps together cover this many radii, so that they can cross the ball."""


@dataclass(frozen=True)
class Pgd(Method):
    name = "pgd"
    norms = ("l2", "linf", "l1")
    needs_eps = True
    steps: int = 100
    rate: float | None = None
    """A step's size as a share of `eps`. By default 2.5 / steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("steps", self.steps, 1, 10**6)
        if self.rate is not None:
            require_positive("rate", self.rate)

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        walk = _PgdWalk(problem, starts - problem.originals)
        for step in range(self.steps):
            walk.advance(self.rate or min(1, _TRAVEL / self.steps))
            if not (walk := walk.unfooled(step)):
                return
            yield (step + 1) / self.steps
        walk.problem.forward(walk.problem.originals + walk.change)


@dataclass(eq=False)
class _PgdWalk(Walk):
    change: Tensor

    def step(self, rate: Number) -> None:
        problem = self.problem
        gradient = problem.evaluate(problem.originals + self.change, problem.log_odds).gradient
        self.change.copy_(_ascend(self.change, -gradient, problem.goal.norm, rate, problem.radius, problem.box))


@torch.enable_grad()
def worst_case(
    loss: Callable[[Tensor], Tensor], images: Tensor, norm: Norm, eps: Number, steps: int, from_noise: bool = True
) -> Tensor:
    """The images within `eps` at which PGD ends when it raises `loss`, whether or not they fool the model."""
    originals = images.flatten(1)
    box, radius = Box.around(originals), eps * originals.new_ones(len(images))
    change = box.clip(from_noise * eps * norm.random(torch.randn_like(originals)))
    for _ in range(steps):
        value = loss((originals + change.requires_grad_()).view_as(images))
        require(value.requires_grad, "the model has no gradient: its output is detached from its input")
        (gradient,) = torch.autograd.grad(value, change, materialize_grads=True)
        change = _ascend(change.detach(), gradient, norm, min(1.25, _TRAVEL / steps), radius, box)
    return (originals + change).view_as(images)


def _ascend(change: Tensor, gradient: Tensor, norm: Norm, rate: Number, radius: Tensor, box: Box) -> Tensor:
    return norm.project(change + rate * radius[:, None] * norm.steepest(gradient, change, box), radius, box)
