"""Carlini and Wagner's L2 attack, with the tropical paper's plain and altered descent."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tropbench.attacks.problem import Evaluation, Method, Problem
from tropbench.attacks.thresholds import PaperTau, Tau
from tropbench.errors import require_positive, require_range
from tropbench.models.classifier import Outputs

LARGEST_C = 1e10
_INSIDE_TANH = 1 - 1e-6
"""Keeps the variables of black and white pixels finite."""
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


class _Descent:
    """Adam on the tanh variables and the search on c. Each image is in a round and at a step of its own."""

    def __init__(self, problem: Problem, starts: Tensor, c: float, tau: Tensor) -> None:
        self.start = torch.atanh(_INSIDE_TANH * (2 * starts - 1))
        self.range = problem.high - problem.low
        self.variables = self.start.clone()
        self.mean, self.square = torch.zeros_like(starts), torch.zeros_like(starts)
        self.first_tau, self.tau = tau, tau.clone()
        self.c, self.failing_c, self.working_c, self.checked = (
            torch.full_like(tau, value) for value in (c, 0, torch.inf, torch.inf)
        )
        self.round, self.step = torch.zeros_like(problem.images), torch.zeros_like(problem.images)
        self.succeeded = torch.zeros_like(tau, dtype=torch.bool)

    def keep(self, rows: Tensor) -> None:
        vars(self).update({name: tensor[rows] for name, tensor in vars(self).items()})

    def adam(self, gradient: Tensor, rate: float) -> None:
        steps = self.step[:, None]
        self.mean.lerp_(gradient, 1 - _BETA_1)
        self.square.mul_(_BETA_2).addcmul_(gradient, gradient, value=1 - _BETA_2)
        spread = (self.square / (1 - _BETA_2**steps)).sqrt_().add_(_EPSILON)
        self.variables.addcdiv_(self.mean, spread.mul_(1 - _BETA_1**steps), value=-rate)

    def next_round(self, ended: Tensor) -> None:
        """c grows tenfold until a round succeeds, and is then bisected."""
        self.working_c = self.c.where(ended & self.succeeded, self.working_c)
        self.failing_c = self.c.where(ended & ~self.succeeded, self.failing_c)
        grown = (10 * self.c).clamp(max=LARGEST_C)
        self.c[ended] = grown.where(self.working_c.isinf(), (self.failing_c + self.working_c) / 2)[ended]
        self.round += ended
        self.variables[ended], self.tau[ended] = self.start[ended], self.first_tau[ended]
        self.checked[ended] = torch.inf
        for tensor in (self.mean, self.square, self.step, self.succeeded):
            tensor[ended] = 0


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

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("rate", self.rate)
        require_range("c", self.c, 1e-30, LARGEST_C)
        require_range("rounds", self.rounds, 1, 100)
        require_range("steps", self.steps, 1, 10**6)
        require_range("patience", self.patience, 1)
        require_range("tolerance", self.tolerance, 0, 1)

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        descent = _Descent(problem, starts, self.c, self._first_tau(problem))
        rounds_in_all = self.rounds * len(problem)
        while len(problem):
            objective = self._step(problem, descent)
            is_due = descent.step % self.patience == 0
            ended = (is_due & ~(objective < (1 - self.tolerance) * descent.checked)) | (descent.step == self.steps)
            descent.checked = objective.where(is_due, descent.checked)
            if ended.any():
                descent.next_round(ended)
                if not (unfinished := (descent.round < self.rounds) & ~problem.is_fooled).all():
                    problem = problem[unfinished]
                    descent.keep(unfinished)
            yield 1 - int((self.rounds - descent.round).sum()) / rounds_in_all

    def _step(self, problem: Problem, descent: _Descent) -> Tensor:
        descent.step += 1
        # (tanh(z) + 1) / 2, by the faster kernel.
        squashed = (2 * descent.variables).sigmoid_()
        points = torch.addcmul(problem.low, descent.range, squashed)
        found, pushing = self._loss(problem, points, descent)
        descent.succeeded |= found.margin < 0
        weight, change = descent.c * pushing, points - problem.originals
        by_pixel = found.gradient.mul_(2 * weight[:, None]).add_(change, alpha=4).mul_(descent.range).mul_(squashed)
        descent.adam(by_pixel.addcmul_(by_pixel, squashed, value=-1), self.rate)
        return torch.linalg.vecdot(change, change) + weight * found.value

    def _first_tau(self, problem: Problem) -> Tensor:
        return torch.zeros_like(problem.goal.lead)

    def _loss(self, problem: Problem, points: Tensor, descent: _Descent) -> tuple[Evaluation, Tensor]:
        """f before its floor, and where it is above the floor."""
        found = problem.evaluate(points)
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

    def _first_tau(self, problem: Problem) -> Tensor:
        assert problem.network.centres is not None
        outputs = problem.forward(problem.originals)
        labels = outputs.logits.argmax(1) if problem.goal.targeted else problem.goal.classes
        return self.tau.initial(self.offsets(outputs.features, problem.network.centres)[range(len(problem)), labels])

    def _loss(self, problem: Problem, points: Tensor, descent: _Descent) -> tuple[Evaluation, Tensor]:
        next_tau = descent.tau.clone()

        def surrogate_margin(outputs: Outputs, rows: slice) -> Tensor:
            assert problem.network.centres is not None
            offsets, tau = self.offsets(outputs.features, problem.network.centres), descent.tau[rows]
            next_tau[rows] = self.tau.updated(tau, offsets.detach(), descent.step[rows])
            return problem.goal[rows].margin(-problem.network.scale * thresholded_distance(offsets, tau))

        found = problem.evaluate(points, surrogate_margin)
        problem.ledger.events[problem.images] += next_tau != descent.tau
        descent.tau = next_tau
        return found, (found.margin if self.until_flipped else found.value) >= 0


def thresholded_distance(offsets: Tensor, tau: Tensor) -> Tensor:
    """Σ (u - τ)⁺ - Σ (u + τ)⁻ over the last axis of (images, classes, width) offsets u."""
    return (offsets.abs() - tau[:, None, None]).relu().sum(2)
