"""The facet attack: races several routes to the decision boundary, and slides along it to the nearest point."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.attacks.problem import Method, Problem
from tropbench.attacks.race import race
from tropbench.attacks.rescue import rescued
from tropbench.attacks.rough import borne_out, roughened
from tropbench.attacks.slide import SCHEDULES, Stages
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
_TIERS = ((0.25, 8, 0.5), (0.5, 1, 0.25), (2.0, 0, 0))
"""Within `eps`: each race's share of the effort, how many doubts beyond `eps` an image may end and go on, and the share
of its margin with which it goes on anyway under a tropical top."""
_LONGER_FINAL = 1.5
_CORNER_DOUBTS, _CORNER_SEARCH = 0.25, (250, 14, 0.2)
"""In L∞, images that end so many doubts beyond `eps` get a random search: its steps, trials and first area."""

_BISECTIONS = 4


@dataclass(frozen=True)
class Facet(Method):
    name = "facet"
    norms = ("l2", "linf", "l1")
    effort: float = 1.0
    """For each unit, at most about 190 passes per image in L2, and 280 to 300 in the other norms."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("effort", self.effort, LEAST_EFFORT, MOST_EFFORT)

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        yield from (_nearest if problem.goal.eps is None else _within_eps)(problem, starts, self.effort)


def _nearest(problem: Problem, starts: Tensor, effort: float) -> Iterator[float]:
    left, settled = problem, 1 + _SETTLED / min(effort, 1) ** 2
    is_hard = problem.goal.targeted or problem.network.classes > _FREE_ROUTES + 1
    for attempt in range(1 + _RETRIES):
        ends, rough = torch.empty_like(left.goal.lead), left if attempt else roughened(left)
        yield from (1.0 if attempt else share for share in race(left, rough, starts, *_plan(left, effort), ends))
        if rough is not left and (doubted := ~borne_out(left, rough)).any():
            part, own_ends = left[doubted], ends[doubted]
            yield from (1.0 for _ in race(part, part, starts[doubted], *_plan(left, effort), own_ends))
            ends[doubted] = own_ends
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
    yield from (0.0 for _ in race(problem, problem, starts, _SPRINT, 1, torch.empty_like(problem.goal.lead)))
    everything, problem, starts = problem, problem[~problem.is_fooled], starts[~problem.is_fooled]
    for tier, (share, doubts, margin) in enumerate(_TIERS):
        if not len(problem):
            break
        ends = torch.empty_like(problem.goal.lead)
        shares = race(problem, problem, starts, *_plan(problem, min(share * effort, MOST_EFFORT)), ends)
        yield from ((tier + done) / len(_TIERS) for done in shares)
        _bisect(problem[~problem.is_fooled & (problem.nearest <= 1.01 * problem.radius)])
        is_near = problem.nearest.minimum(ends) <= (1 + doubts * doubt) * problem.radius
        if doubts and problem.network.centres is not None:
            # A short race picks the wrong facet for a few images in a hundred, and then ends up to a fifth too far.
            is_near |= _margin_left(problem) <= margin
        again = ~problem.is_fooled & (is_near | problem.nearest.isinf()) & (doubts > 0)
        problem = problem[again]
        starts = rescued(problem, starts[again], tier)
    if everything.goal.norm is LINF:
        yield from (1.0 for _ in _try_corners(everything, 1 + _CORNER_DOUBTS * doubt))


def _margin_left(problem: Problem) -> Tensor:
    """The share of each image's margin that remains at `eps`, on the way to its nearest success."""
    shares = (problem.radius / problem.nearest).clamp(max=1)[:, None]
    within = problem.originals.lerp(problem.ledger.points[problem.images], shares)
    before, after = (problem.goal.margin(problem.forward(points).logits) for points in (problem.originals, within))
    return after / before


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
    usual = SCHEDULES[problem.goal.norm.name].stages
    if problem.goal.eps is not None:
        # The last tenths of a percent, which a mean distance hardly shows, decide whether an image near `eps` falls.
        usual = [*usual[:-1], (usual[-1][0], round(_LONGER_FINAL * usual[-1][1]))]
    stages = [(max(1, round(routes * wider)), max(2, round(steps * longer))) for routes, steps in usual]
    starters, rivals = stages[0][0], 1 if problem.goal.targeted else problem.network.classes - 1
    free = min(rivals, starters, max(_FREE_ROUTES, starters // 2))
    if rivals <= _FREE_ROUTES:
        return stages, free
    # The order of the logits is a poor guide among many classes, so each gets a step to show its distance.
    screened = min(rivals, max(free, round(_MOST_CLASSES * effort)))
    facets = 0 if problem.network.centres is None else screened
    return [(screened + facets + starters - free, 1), *stages], screened


def _bisect(problem: Problem) -> None:
    """Take back what the best point went past the boundary."""
    if not len(problem):
        return
    best = problem.ledger.points[problem.images]
    share, step = torch.ones_like(problem.goal.lead), 0.004
    for _ in range(_BISECTIONS):
        outputs = problem.forward(problem.originals.lerp(best, (share - step)[:, None]))
        share, step = share - step * problem.goal.is_met(outputs.logits), step / 3
