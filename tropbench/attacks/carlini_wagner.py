"""Carlini and Wagner's L2 attack, with the tropical paper's plain and altered descent."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from tropbench.attacks.problem import Evaluation, Method, Problem, Walk
from tropbench.attacks.thresholds import PaperTau, Tau
from tropbench.errors import require_positive, require_range
from tropbench.models.classifier import Outputs

LARGEST_C = 1e10
_INSIDE_TANH = 1 - 1e-6
"""Keeps the variables of black and white pixels finite."""
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


class _Descent(Walk):
    """Adam on the tanh variables and the search on c. Each image is in a round and at a step of its own."""

    def __init__(self, method: Plain, problem: Problem, starts: Tensor) -> None:
        self.method, self.problem = method, problem
        self.start = torch.atanh(_INSIDE_TANH * (2 * starts - 1))
        self.least_fall = method.creep * (starts - problem.originals).square().sum(1)
        self.range = problem.high - problem.low
        self.variables = self.start.clone()
        self.mean, self.square = torch.zeros_like(starts), torch.zeros_like(starts)
        self.first_tau = method.first_tau(problem)
        self.tau = self.first_tau.clone()
        self.c, self.failing_c, self.working_c, self.objective, self.checked = (
            torch.full_like(self.tau, value) for value in (method.c, 0, torch.inf, torch.inf, torch.inf)
        )
        self.round, self.steps = torch.zeros_like(problem.images), torch.zeros_like(problem.images)
        self.succeeded = torch.zeros_like(self.tau, dtype=torch.bool)

    def __getitem__(self, rows: Any) -> Self:
        kept = copy.copy(self)
        vars(kept).update({name: part[rows] for name, part in vars(self).items() if name != "method"})
        return kept

    def step(self) -> None:
        self.steps += 1
        # (tanh(z) + 1) / 2, by the faster kernel.
        squashed = (2 * self.variables).sigmoid_()
        points = torch.addcmul(self.problem.low, self.range, squashed)
        found, pushing = self.method.loss(self, points)
        self.succeeded |= found.margin < 0
        weight, change = self.c * pushing, points - self.problem.originals
        by_pixel = found.gradient.mul_(2 * weight[:, None]).add_(change, alpha=4).mul_(self.range).mul_(squashed)
        self._adam(by_pixel.addcmul_(by_pixel, squashed, value=-1))
        self.objective.copy_(torch.linalg.vecdot(change, change) + weight * found.value)

    def _adam(self, gradient: Tensor) -> None:
        steps = self.steps[:, None]
        self.mean.lerp_(gradient, 1 - _BETA_1)
        self.square.mul_(_BETA_2).addcmul_(gradient, gradient, value=1 - _BETA_2)
        spread = (self.square / (1 - _BETA_2**steps)).sqrt_().add_(_EPSILON)
        self.variables.addcdiv_(self.mean, spread.mul_(1 - _BETA_1**steps), value=-self.method.rate)

    def end_rounds(self) -> None:
        """Those that have stalled or run out. c grows tenfold until a round succeeds, and is then bisected."""
        is_due = self.steps % self.method.patience == 0
        # From a random start, a round that fails creeps back to the original, and its objective never stops falling.
        still_to_beat = self.checked - self.least_fall * ~self.succeeded
        has_fallen = self.objective < (1 - self.method.tolerance) * still_to_beat
        ended = (is_due & ~has_fallen) | (self.steps == self.method.steps)
        self.checked.copy_(self.objective.where(is_due, self.checked).masked_fill(ended, torch.inf))
        self.working_c.copy_(self.c.where(ended & self.succeeded, self.working_c))
        self.failing_c.copy_(self.c.where(ended & ~self.succeeded, self.failing_c))
        grown = (10 * self.c).clamp(max=LARGEST_C)
        self.c.copy_(grown.where(self.working_c.isinf(), (self.failing_c + self.working_c) / 2).where(ended, self.c))
        self.round += ended
        self.variables.copy_(self.start.where(ended[:, None], self.variables))
        self.tau.copy_(self.first_tau.where(ended, self.tau))
        for tensor in (self.mean, self.square, self.steps[:, None], self.succeeded[:, None]):
            tensor.masked_fill_(ended[:, None], 0)


@dataclass(frozen=True)
class Plain(Method):
    """Minimises |x' - x|² + c f(x'), equation 40, on the real logits."""

    name = "plain"
    rate: float = 0.1
    c: float = 0.001
    rounds: int = 10
    steps: int = 300
    patience: int = 10
    tolerance: float = 1e-4
    """A round ends when the objective has fallen by no more than this share in the last `patience` steps."""
    creep: float = 0.02
    """Until a round succeeds, the objective must also fall by this share of the start's squared distance."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("rate", self.rate)
        require_range("c", self.c, 1e-30, LARGEST_C)
        require_range("rounds", self.rounds, 1, 100)
        require_range("steps", self.steps, 1, 10**6)
        require_range("patience", self.patience, 1)
        require_range("tolerance", self.tolerance, 0, 1)
        require_range("creep", self.creep, 0, 1)

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        descent = _Descent(self, problem, starts)
        while descent:
            for _ in range(math.gcd(self.steps, self.patience)):  # No round can end in between.
                descent.advance()
            descent.end_rounds()
            if not (unfinished := (descent.round < self.rounds) & ~descent.problem.is_fooled).all():
                descent = descent[unfinished]
            yield 1 - int((self.rounds - descent.round).sum()) / (self.rounds * len(problem))

    def first_tau(self, problem: Problem) -> Tensor:
        return torch.zeros_like(problem.goal.lead)

    def loss(self, descent: _Descent, points: Tensor) -> tuple[Evaluation, Tensor]:
        """f before its floor, and where it is above the floor."""
        found = descent.problem.evaluate(points)
        return found, found.value >= 0


@dataclass(frozen=True)
class Altered(Plain):
    """The same descent, with the tropical distance replaced by the sums of equations 42 and 43."""

    name = "altered"
    needs_tropical_top = True
    tau: Tau = field(default_factory=PaperTau)
    until_flipped: bool = False
    """Keep pushing while the real network is right, even where the surrogate is satisfied."""
    centred: bool = False
    """Centre features - weights on their midrange, so that a shift changes nothing, as in the real distance."""

    def offsets(self, features: Tensor, centres: Tensor) -> Tensor:
        offsets = features[:, None] - centres
        if self.centred:
            return offsets - (offsets.amax(2, keepdim=True) + offsets.amin(2, keepdim=True)) / 2
        return offsets

    def first_tau(self, problem: Problem) -> Tensor:
        assert problem.network.centres is not None
        outputs = problem.forward(problem.originals)
        labels = outputs.logits.argmax(1) if problem.goal.targeted else problem.goal.classes
        return self.tau.initial(self.offsets(outputs.features, problem.network.centres)[range(len(problem)), labels])

    def loss(self, descent: _Descent, points: Tensor) -> tuple[Evaluation, Tensor]:
        problem, next_tau = descent.problem, descent.tau.clone()

        def surrogate_margin(outputs: Outputs, rows: slice) -> Tensor:
            assert problem.network.centres is not None
            offsets, tau = self.offsets(outputs.features, problem.network.centres), descent.tau[rows]
            next_tau[rows] = self.tau.updated(tau, offsets.detach(), descent.steps[rows])
            return problem.goal[rows].margin(-problem.network.scale * thresholded_distance(offsets, tau))

        found = problem.evaluate(points, surrogate_margin)
        problem.ledger.events.index_add_(0, problem.images, (next_tau != descent.tau).long())
        descent.tau.copy_(next_tau)
        return found, (found.margin if self.until_flipped else found.value) >= 0


def thresholded_distance(offsets: Tensor, tau: Tensor) -> Tensor:
    """Σ (u - τ)⁺ - Σ (u + τ)⁻ over the last axis of (images, classes, width) offsets u."""
    return (offsets.abs() - tau[:, None, None]).relu().sum(2)
