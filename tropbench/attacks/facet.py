"""The facet attack: races several routes to the decision boundary, and slides along it to the nearest point."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.attacks.problem import Method, Problem
from tropbench.attacks.routes import FREE, Routes, choose_routes, shortfall
from tropbench.errors import require_range
from tropbench.models.classifier import Outputs

LEAST_EFFORT, MOST_EFFORT = 0.01, 200

_RACE = ((10, 7), (5, 7), (3, 12), (1, 85))
"""Routes per image, and steps, in each stage at effort 1."""
_FREE_ROUTES = 9
_MOST_CLASSES = 128
_RETRIES, _SETTLED = 2, 0.01
"""Images that have not converged to within this share race again, with three times the effort each time."""

_SHRINK = (0.7, 0.02)
"""The share of the perturbation that the first and the last step take back."""
_DITHER = 0.5
"""The first step reads the gradient where each pixel's change is off by about this share. It falls to 0."""
_DAMPING = 0.1
"""The factor on both at the end of each stage."""
_TEMPERATURE = (0.12, 0.003)
"""Of the smoothed max and min, at the first and the last step, in units of the image's margin."""
_RELU_SOFTNESS = 0.5
_SOFT_UNTIL, _PINNED_UNTIL = 0.5, 0.9
"""The shares of the steps after which ReLUs are hard again, and pinned coordinates are free."""
_GROWTH, _LEAST_REACH = 0.25, 0.5
"""A step may lengthen the perturbation by this share, and may always be this long."""
_JITTER = 0.25
"""Sets routes apart that would otherwise be the same."""
_BISECTIONS = 4
_LANDINGS = 8


@dataclass(frozen=True)
class Facet(Method):
    name = "facet"
    effort: float = 1.0
    """About 230 passes per image for each unit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("effort", self.effort, LEAST_EFFORT, MOST_EFFORT)

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        unsettled, effort = problem, self.effort
        for attempt in range(1 + _RETRIES):
            lengths = torch.empty_like(unsettled.goal.lead)
            yield from (1.0 if attempt else share for share in _race(unsettled, starts, effort, lengths))
            # Where the race ended well short of the nearest success, or with none, it had not converged.
            again = ~(problem.ledger.l2[unsettled.images] <= (1 + _SETTLED / min(effort, 1) ** 2) * lengths)
            if not again.any():
                break
            unsettled, starts, effort = unsettled[again], starts[again], min(3 * max(effort, 0.5), MOST_EFFORT)
        _bisect(problem[problem.ledger.l2[problem.images].isfinite()])


def _plan(problem: Problem, classes: int, effort: float) -> tuple[list[tuple[int, int]], int]:
    """Each stage's routes and steps, and how many of the first stage's routes go freely to a class of their own."""
    # More effort buys routes and steps alike. Less gives up mostly steps, since a wrong class costs most.
    wider = effort ** (0.5 if effort > 1 else 0.2)
    longer = effort / wider
    if problem.goal.targeted:
        # There is no class to choose, and the way is longer.
        wider, longer = wider / 3, longer * 2
    stages = [(max(1, round(routes * wider)), max(2, round(steps * longer))) for routes, steps in _RACE]
    starters, rivals = stages[0][0], 1 if problem.goal.targeted else classes - 1
    free = min(rivals, starters, max(_FREE_ROUTES, starters // 2))
    if rivals <= _FREE_ROUTES:
        return stages, free
    # The order of the logits is a poor guide among many classes, so each gets a step to show its distance.
    screened = min(rivals, max(free, round(_MOST_CLASSES * effort)))
    facets = 0 if problem.network.centres is None else screened
    return [(screened + facets + starters - free, 1), *stages], screened


def _race(problem: Problem, starts: Tensor, effort: float, lengths: Tensor) -> Iterator[float]:
    """Each stage takes some steps on every route, and only the routes that look nearest go on.

    `lengths` receives the distance at which each image's search ended, whether or not that point is a success.
    """
    outputs = problem.forward(problem.originals)
    stages, free = _plan(problem, outputs.logits.shape[1], effort)
    extra = stages[0][0] - free
    routes = choose_routes(problem, outputs, free, extra)
    changes = (starts - problem.originals)[:, None].repeat(1, free + extra, 1)
    changes[:, free:] += _JITTER * problem.directions(extra) * (routes.pair[:, free:, :1] == FREE)

    images = torch.arange(len(problem), device=starts.device)[:, None]
    estimates = torch.zeros_like(changes[:, :, 0])
    steps_in_all, passes_in_all = sum(steps for _, steps in stages), len(problem) * sum(a * b for a, b in stages)
    step = passes = 0
    for count, steps in stages:
        is_last = step + steps == steps_in_all
        kept = images, estimates.argsort(dim=1, stable=True)[:, :count]
        routes, changes, estimates = routes[kept], changes[kept], estimates[kept]
        # A few images at a time, so that their routes stay in the processor's cache.
        for group in images[:, 0].split(max(1, problem.network.rows // count)):
            rows = group.repeat_interleave(count), torch.arange(count, device=starts.device).repeat(len(group))
            slide = _Slide(problem[rows[0]], routes[rows], changes[rows])
            for done in range(steps):
                # Long steps make some routes look nearer than they are, so a stage settles before it is judged.
                damping = 1 if is_last or steps == 1 else _between(1, _DAMPING, (done / (steps - 1)) ** 2)
                slide.step((step + done) / (steps_in_all - 1), damping)
                passes += len(rows[0])
                yield passes / passes_in_all
            if is_last:
                slide.land()
            changes[rows], estimates[rows] = slide.change, slide.estimate
        step += steps
    lengths.copy_(changes.norm(dim=2).amin(1))


class _Slide:
    """Each step pulls a point towards its original, then puts it back on the linearised boundary."""

    def __init__(self, problem: Problem, routes: Routes, change: Tensor) -> None:
        self.problem, self.routes = problem, routes
        self.low, self.high = problem.low - problem.originals, problem.high - problem.originals
        self.change = change.clamp(self.low, self.high)
        self.overshoot = torch.zeros_like(problem.goal.lead)
        self.estimate = torch.full_like(self.overshoot, torch.inf)
        """Of the distance at which each route meets the boundary."""

    def step(self, time: float, damping: float) -> None:
        # Long steps pass over the small dents of a ReLU network's boundary, so they last well into the search.
        # A target must beat several classes at once, which takes more short steps to settle.
        shrink = damping * _between(*_SHRINK, time ** (1.5 if self.problem.goal.targeted else 2.5))
        length = self.change.norm(dim=1)
        normal, outside = self._linearise(time, damping * _DITHER * (1 - time))
        # At an edge between facets every step lands just outside the other one, so a miss widens the aim.
        self.overshoot = (self.overshoot + torch.where(outside > 0, 0.02, -0.02)).clamp(min=0.001)
        drop = outside + shrink * (self.overshoot * length - torch.linalg.vecdot(normal, self.change))
        reach = ((shrink + _GROWTH) * length).clamp(min=_LEAST_REACH)
        self.change, slope = self._descend((1 - shrink) * self.change, normal, drop, reach)
        estimate = length + (outside / slope).maximum(-length / 2)
        self.estimate = estimate.where(self.estimate.isinf(), (self.estimate + estimate) / 2)

    def land(self) -> None:
        """The last point may still lie just outside. Aim ever farther in, until it is a success."""
        slide = self
        for attempt in range(_LANDINGS):
            normal, outside = slide._linearise(1.0)
            if not (missed := outside > 0).any():
                return
            length = slide.change.norm(dim=1)
            change, _ = slide._descend(slide.change, normal, outside + 1e-4 * 2.5**attempt * length, _GROWTH * length)
            slide = _Slide(slide.problem[missed], slide.routes[missed], change[missed])

    def _linearise(self, time: float, dither: float = 0.0) -> tuple[Tensor, Tensor]:
        """The boundary's unit normal, and how far outside it each point lies."""
        temperature, softness = _between(*_TEMPERATURE, time), _RELU_SOFTNESS * max(0, 1 - time / _SOFT_UNTIL)

        def objective(outputs: Outputs, rows: slice) -> Tensor:
            return shortfall(self.problem[rows], self.routes[rows], outputs, temperature, time < _PINNED_UNTIL)

        # Gradients read beside the point average over the dents of a rough boundary, in which a search would stick.
        # All rows share the noise, so that an image's place among the others plays no part.
        noise = torch.randn(self.change.shape[1], generator=torch.Generator().manual_seed(round(1e9 * time)))
        beside = (self.change * (1 + dither * noise).to(self.change)).clamp_(self.low, self.high)
        found = self.problem.evaluate(self.problem.originals + beside, objective, softness)
        steepness = found.gradient.norm(dim=1).clamp(min=1e-30)
        normal = found.gradient.div_(steepness[:, None])
        return normal, found.value / steepness - torch.linalg.vecdot(normal, beside.sub_(self.change))

    def _descend(self, start: Tensor, normal: Tensor, drop: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
        """The point of the pixel box nearest `start` that lies `drop` lower along `normal`, and the slope there."""
        stride = drop.abs().clamp(1e-6, 1e3).minimum(reach).copysign(drop)
        for _ in range(2):
            # Clipped pixels take up none of the stride, so it is lengthened by the share that they wasted.
            moved = torch.addcmul(start, normal, stride[:, None], value=-1).clamp_(self.low, self.high)
            slope = (torch.linalg.vecdot(normal, moved.neg_().add_(start)) / stride).clamp(1e-6, 1).sqrt()
            stride = (drop.abs() / slope).clamp(min=1e-6).minimum(reach).copysign(drop) / slope
        return torch.addcmul(start, normal, stride[:, None], value=-1).clamp_(self.low, self.high), slope


def _between(first: float, last: float, share: float) -> float:
    return first * (last / first) ** share


def _bisect(problem: Problem) -> None:
    """Take back what the best point went past the boundary."""
    if not len(problem):
        return
    best = problem.ledger.points[problem.images]
    share, step = torch.ones_like(problem.goal.lead), 0.004
    for _ in range(_BISECTIONS):
        outputs = problem.forward(problem.originals.lerp(best, (share - step)[:, None]))
        share, step = share - step * (problem.goal.margin(outputs.logits) < 0), step / 3
