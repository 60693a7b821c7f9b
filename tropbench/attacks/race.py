"""The facet attack's race: many routes start, and stages keep those that look nearest."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tropbench.attacks.problem import Problem
from tropbench.attacks.routes import FREE, Routes, choose_routes
from tropbench.attacks.slide import Slide, Stages, between, land

_DAMPING = 0.1
"""The factor on the shrink, the dither and the softness at the end of each stage."""
_JITTER = 0.25
"""Sets routes apart that would otherwise be the same."""
_HANDICAP, _MOST_COMPARED = 0.3, 64
"""A route that repeats a nearer one counts as this much farther. Only so many routes are compared."""
_NOISE_OFFSETS = 4093


def race(problem: Problem, starts: Tensor, stages: Stages, free: int, ends: Tensor) -> Iterator[float]:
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
