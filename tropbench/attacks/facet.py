"""The facet attack: races several routes to the decision boundary, and slides along it to the nearest point."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.attacks.problem import Method, Problem
from tropbench.attacks.rescue import rescued
from tropbench.attacks.routes import FREE, Routes, choose_routes
from tropbench.attacks.slide import SCHEDULES, Slide, Stages, between, land
from tropbench.attacks.square import repaint
from tropbench.errors import require_range
from tropbench.threat import LINF

LEAST_EFFORT, MOST_EFFORT = 0.01, 200

_SPRINT = ((1, 8),)
"""Within `eps`, most images that fall at all fall to this."""
_FREE_ROUTES = 9
_MOST_CLASSES = 128
_RETRIES, _SETTLED = 2, 0.01
"""Images without a success, or not converged to within this share, race again, each time with thrice the effort."""
_TIERS = ((0.25, 8), (0.5, 1), (2.0, 0))
"""Within `eps`: each race's share of the effort, and how many doubts beyond `eps` an image may end and go on."""
_CORNER_DOUBTS, _CORNER_SEARCH = 0.25, (250, 14, 0.2)
"""In L∞, images that end so many doubts beyond `eps` get a random search: its steps, trials and first area."""

_DAMPING = 0.1
"""The factor on the shrink, the dither and the softness at the end of each stage."""
_JITTER = 0.25
"""Sets routes apart that would otherwise be the same."""
_HANDICAP, _MOST_COMPARED = 0.3, 64
_BISECTIONS = 4
_NOISE_OFFSETS = 4093


@dataclass(frozen=True)
class Facet(Method):
    name = "facet"
    norms = ("l2", "linf", "l1")
    effort: float = 1.0
    """For each unit, about 230 passes per image in L2, and 310 to 330 in the other norms."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("effort", self.effort, LEAST_EFFORT, MOST_EFFORT)

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        yield from (_nearest if problem.goal.eps is None else _within_eps)(problem, starts, self.effort)


def _nearest(problem: Problem, starts: Tensor, effort: float) -> Iterator[float]:
    left, settled = problem, 1 + _SETTLED / min(effort, 1) ** 2
    is_hard = problem.goal.targeted or problem.network.classes > _FREE_ROUTES + 1
    for attempt in range(1 + _RETRIES):
        ends = torch.empty_like(left.goal.lead)
        yield from (1.0 if attempt else share for share in _race(left, starts, *_plan(left, effort), ends))
        # A race that ended well short of the nearest success had not converged. Only in hard cases is another worth it.
        again = ~(left.nearest <= settled * ends) if is_hard else left.nearest.isinf()
        if attempt == _RETRIES or not again.any():
            break
        left, effort = left[again], min(3 * max(effort, 0.5), MOST_EFFORT)
        starts = rescued(left, starts[again], attempt)
    _bisect(problem[problem.nearest.isfinite()])


def _within_eps(problem: Problem, starts: Tensor, effort: float) -> Iterator[float]:
    """Fooled images stop, and so do those far out of reach. What they save goes to those that might still fall."""
    doubt = SCHEDULES[problem.goal.norm.name].doubt * max(effort, 1) ** 0.5
    yield from (0.0 for _ in _race(problem, starts, _SPRINT, 1, torch.empty_like(problem.goal.lead)))
    everything, (problem, starts) = problem, problem.unfooled(0, starts)
    for tier, (share, doubts) in enumerate(_TIERS):
        if not len(problem):
            break
        ends = torch.empty_like(problem.goal.lead)
        race = _race(problem, starts, *_plan(problem, min(share * effort, MOST_EFFORT)), ends)
        yield from ((tier + done) / len(_TIERS) for done in race)
        _bisect(problem[~problem.is_fooled & (problem.nearest <= 1.01 * problem.radius)])
        is_near = problem.nearest.minimum(ends) <= (1 + doubts * doubt) * problem.radius
        again = ~problem.is_fooled & (is_near | problem.nearest.isinf()) & (doubts > 0)
        problem = problem[again]
        starts = rescued(problem, starts[again], tier)
    if everything.goal.norm is LINF:
        yield from (1.0 for _ in _try_corners(everything, 1 + _CORNER_DOUBTS * doubt))


def _try_corners(problem: Problem, reach: float) -> Iterator[float]:
    """A network trained in L∞ learns a cliff just beyond its radius, where every gradient search ends.

    On the flat ground before the cliff a corner of the ball may still fool it, and only trying corners finds that.
    """
    problem = problem[~problem.is_fooled & (problem.nearest <= reach * problem.radius)]
    if len(problem):
        corners = problem.radius[:, None] * (problem.ledger.points[problem.images] - problem.originals).sign()
        yield from repaint(problem, problem.box.clip(corners), *_CORNER_SEARCH)


def _plan(problem: Problem, effort: float) -> tuple[Stages, int]:
    """Each stage's routes and steps, and how many of the first stage's routes go freely to a class of their own."""
    # More effort buys routes and steps alike. Less gives up mostly steps, since a wrong class costs most.
    wider = effort ** (0.5 if effort > 1 else 0.2)
    longer = effort / wider
    if problem.goal.targeted:
        # There is no class to choose, and the way is longer.
        wider, longer = wider / 3, longer * 2
    race = SCHEDULES[problem.goal.norm.name].stages
    stages = [(max(1, round(routes * wider)), max(2, round(steps * longer))) for routes, steps in race]
    starters, rivals = stages[0][0], 1 if problem.goal.targeted else problem.network.classes - 1
    free = min(rivals, starters, max(_FREE_ROUTES, starters // 2))
    if rivals <= _FREE_ROUTES:
        return stages, free
    # The order of the logits is a poor guide among many classes, so each gets a step to show its distance.
    screened = min(rivals, max(free, round(_MOST_CLASSES * effort)))
    facets = 0 if problem.network.centres is None else screened
    return [(screened + facets + starters - free, 1), *stages], screened


def _race(problem: Problem, starts: Tensor, stages: Stages, free: int, ends: Tensor) -> Iterator[float]:
    """Each stage takes some steps on every route, and only the routes that look nearest go on.

    `ends` receives the distance at which each image's search ended, whether or not that point is a success.
    """
    norm, pixels = problem.goal.norm, starts.shape[1]
    routes = choose_routes(problem, problem.forward(problem.originals), free, stages[0][0] - free)
    # All rows share the noise, so that an image's place among the others plays no part.
    noise = torch.randn(pixels + _NOISE_OFFSETS, generator=torch.Generator().manual_seed(0)).to(starts)
    images = torch.arange(len(problem), device=starts.device)[:, None]
    if stages[0][1] == 1:
        estimates = _screen(problem, routes, starts - problem.originals, noise[:pixels])
        stages, free = stages[1:], stages[1][0]
        routes = routes[images, _ranking(routes, estimates)[:, :free]]
    changes = (starts - problem.originals)[:, None].repeat(1, stages[0][0], 1)
    is_twin = routes.pair[:, free:, :1] == FREE
    changes[:, free:] += _JITTER * norm.stride(pixels) * problem.directions(stages[0][0] - free) * is_twin

    estimates = torch.zeros_like(changes[:, :, 0])
    steps_in_all, passes_in_all = sum(steps for _, steps in stages), len(problem) * sum(a * b for a, b in stages)
    step = passes = 0
    for count, steps in stages:
        is_last = step + steps == steps_in_all
        kept = images, _ranking(routes, estimates)[:, :count]
        routes, changes, estimates = routes[kept], changes[kept], estimates[kept]
        for rows, lanes in _groups(problem, count):
            slide = Slide.starting(problem[rows], routes[rows, lanes], changes[rows, lanes])
            for done in range(steps):
                time, offset = (step + done) / (steps_in_all - 1), 97 * (step + done) % _NOISE_OFFSETS
                # Long steps make some routes look nearer than they are, so a stage settles before it is judged.
                damping = 1 if is_last or steps == 1 else between(1, _DAMPING, (done / (steps - 1)) ** 2)
                slide = slide.step(time, damping, noise[offset : offset + pixels])
                passes += len(rows)
                yield passes / passes_in_all
                _, slide, rows, lanes = slide.problem.unfooled(done, slide, rows, lanes)
                if not len(slide.problem):
                    break
            changes[rows, lanes], estimates[rows, lanes] = slide.change, slide.estimate
            if is_last:
                land(slide)
        step += steps
    ends.copy_(norm.size(changes).amin(1))


def _groups(problem: Problem, count: int) -> list[tuple[Tensor, Tensor]]:
    """The images that are still standing and their routes, a few at a time, so that they stay in the cache."""
    pairs = (~problem.is_fooled)[:, None].expand(-1, count).nonzero()
    parts = pairs.tensor_split(-(-len(pairs) // problem.network.rows)) if len(pairs) else ()
    return [(part[:, 0], part[:, 1]) for part in parts]


def _screen(problem: Problem, routes: Routes, changes: Tensor, noise: Tensor) -> Tensor:
    """Each route's distance as it looks after one step. The steps are not kept, since there may be a thousand."""
    estimates = torch.zeros_like(routes.gap)
    for rows, lanes in _groups(problem, estimates.shape[1]):
        slide = Slide.starting(problem[rows], routes[rows, lanes], changes[rows])
        estimates[rows, lanes] = slide.step(0, 1, noise).estimate
    return estimates


def _ranking(routes: Routes, estimates: Tensor) -> Tensor:
    """The nearest first. A route that only repeats a nearer one yields to another that is not far behind."""
    order = estimates.argsort(dim=1, stable=True)[:, :_MOST_COMPARED]
    choices = torch.cat([routes.winner[..., None], routes.pair], 2).gather(1, order[..., None].expand(-1, -1, 3))
    repeats = (choices[:, :, None] == choices[:, None]).all(3).tril(-1).any(2)
    handicaps = torch.ones_like(estimates).scatter_(1, order, 1 + _HANDICAP * repeats.to(estimates))
    return (estimates * handicaps).argsort(dim=1, stable=True)


def _bisect(problem: Problem) -> None:
    """Take back what the best point went past the boundary."""
    if not len(problem):
        return
    best = problem.ledger.points[problem.images]
    share, step = torch.ones_like(problem.goal.lead), 0.004
    for _ in range(_BISECTIONS):
        outputs = problem.forward(problem.originals.lerp(best, (share - step)[:, None]))
        share, step = share - step * problem.goal.is_met(outputs.logits), step / 3
