"""The facet attack's race: many routes start, and stages keep those that look nearest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.attacks import chance
from tropbench.attacks.problem import Problem
from tropbench.attacks.routes import FREE, Routes, choose_routes
from tropbench.attacks.slide import Pace, Slide, Stages, paces_of

_JITTER = 0.25
"""Sets routes apart that would otherwise be the same."""
_HANDICAP, _MOST_COMPARED = 0.3, 64
"""A route that repeats a nearer one counts as this much farther. Only so many routes are compared."""
_NOISE_OFFSETS = 4093
_FINISH = 6
"""The last steps, which every image takes on the exact network."""
_EARLY_LOOK = 3
_BEHIND = (2.2, 1.35, 1.15)
"""A route drops out when it is so many times as far as its image's nearest: at the early look, then after a stage."""


@dataclass
class _Field:
    """The routes still in the race. The leading axes are (images, routes)."""

    routes: Routes
    changes: Tensor
    estimates: Tensor
    noise: Tensor
    """All rows share it, so that an image's place among the others plays no part."""
    steps_done: int = 0

    def keep(self, count: int) -> None:
        images = torch.arange(len(self.changes), device=self.changes.device)
        kept = images[:, None], _ranking(self.routes, self.estimates)[:, :count]
        self.routes, self.changes, self.estimates = self.routes[kept], self.changes[kept], self.estimates[kept]

    def drop(self, limit: float) -> None:
        self.estimates.masked_fill_(self.estimates > limit * self.estimates.amin(1, keepdim=True), torch.inf)

    def run(self, problem: Problem, paces: Sequence[Pace], lands: bool = False) -> Iterator[int]:
        """Yields the number of rows in each step."""
        pixels, first = self.changes.shape[2], self.steps_done
        self.steps_done += len(paces)
        for places in _groups(problem, ~self.estimates.isinf()) if paces else ():
            where = places.unbind(1)
            slide = Slide.starting(problem[where[0]], self.routes[where], places, self.changes[where])
            for done, pace in enumerate(paces):
                slide.advance(self.noise[97 * (first + done) % _NOISE_OFFSETS :][:pixels], *pace)
                yield len(slide)
                if not (slide := slide.unfooled(done)):
                    break
            where = slide.places.unbind(1)
            self.changes[where], self.estimates[where] = slide.change, slide.estimate.nan_to_num(1e30, 1e30)
            if lands:
                slide.land()


def race(problem: Problem, rough: Problem, starts: Tensor, stages: Stages, free: int, ends: Tensor) -> Iterator[float]:
    """Each stage takes some steps on every route, and only the routes that look nearest go on.

    All but the last steps are taken on `rough`. `ends` receives the distance at which each image's search ended,
    whether or not that point is a success.
    """
    field = _start(problem, rough, starts, stages, free)
    stages = stages[1:] if stages[0][1] == 1 else stages
    passes, passes_in_all = 0, len(problem) * sum(routes * steps for routes, steps in stages)
    for rows in _stages(problem, rough, field, stages):
        passes += rows
        yield min(1, passes / passes_in_all)
    ends.copy_(problem.goal.norm.size(field.changes).amin(1))


def _start(problem: Problem, rough: Problem, starts: Tensor, stages: Stages, free: int) -> _Field:
    pixels, count = starts.shape[1], stages[0][0]
    routes = choose_routes(problem, problem.forward(problem.originals), free, count - free)
    noise = chance.normal(problem.seeds.new_ones(1), pixels + _NOISE_OFFSETS)[0].to(starts)
    changes = (starts - problem.originals)[:, None]
    field = _Field(routes, changes.expand(-1, count, -1), torch.zeros_like(routes.gap), noise)
    if stages[0][1] == 1:
        _screen(rough, field)
        field.keep(count := stages[1][0])
    field.changes = changes.repeat(1, count, 1)
    field.estimates.zero_()
    if count > free:
        jitter = _JITTER * problem.goal.norm.stride(pixels) * problem.directions(count - free)
        field.changes[:, free:] += jitter * (field.routes.pair[:, free:, :1] == FREE)
    return field


def _stages(problem: Problem, rough: Problem, field: _Field, stages: Stages) -> Iterator[int]:
    *heats, final = paces_of(stages, problem.goal)
    # Under a tropical top, a route that looks ten times too far may still win.
    limits = list(_BEHIND) if problem.network.centres is None else []
    for place, paces in enumerate(heats):
        field.keep(stages[place][0])
        for part in (paces[:_EARLY_LOOK], paces[_EARLY_LOOK:]) if limits and not place else [paces]:
            yield from field.run(rough, part)
            field.drop(limits.pop(0) if limits else torch.inf)
    field.keep(stages[-1][0])
    yield from field.run(rough, final[:-_FINISH])
    yield from field.run(problem, final[-_FINISH:], lands=True)


def _groups(problem: Problem, running: Tensor) -> Sequence[Tensor]:
    """Pairs of an image that is still standing and a route, a few at a time, so that they stay in the cache."""
    pairs = (running & ~problem.is_fooled[:, None]).nonzero()
    return pairs.tensor_split(-(-len(pairs) // problem.network.rows)) if len(pairs) else ()


def _screen(problem: Problem, field: _Field) -> None:
    """Each route's distance as it looks after one step. The steps are not kept, since there may be a thousand."""
    for places in _groups(problem, field.estimates == 0):
        where = places.unbind(1)
        slide = Slide.starting(problem[where[0]], field.routes[where], places, field.changes[where])
        slide.step(field.noise[: slide.change.shape[1]], *Pace.at(0, 1, problem.goal))
        field.estimates[where] = slide.estimate


def _ranking(routes: Routes, estimates: Tensor) -> Tensor:
    """The nearest first. A route that only repeats a nearer one yields to another that is not far behind."""
    order = estimates.argsort(dim=1, stable=True)[:, :_MOST_COMPARED]
    choices = torch.cat([routes.winner[..., None], routes.pair], 2).gather(1, order[..., None].expand(-1, -1, 3))
    repeats = (choices[:, :, None] == choices[:, None]).all(3).tril(-1).any(2)
    handicaps = torch.ones_like(estimates).scatter_(1, order, 1 + _HANDICAP * repeats.to(estimates))
    return (estimates * handicaps).argsort(dim=1, stable=True)
