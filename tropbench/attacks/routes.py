"""The facet attack's discrete choices: which class to make win, and through which facet of the boundary.

In feature space, class t beats class y where d(z, w_t) <= (z_k - w_yk) - (z_l - w_yl) for some coordinates k and l.
Once t, k and l are chosen, that region is convex. So these three choices are all that is not.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tropbench.attacks.problem import Problem
from tropbench.execution.devices import Number
from tropbench.models.classifier import Outputs

FREE = -1
_COORDINATES_TRIED = 6
_USUAL_WIDTH = 64
_LOSERS = 3
"""A target must beat every class, but only the leading few can matter in one step."""


@dataclass(frozen=True)
class Routes:
    """Tensors whose leading axes are (images, routes), or one axis of rows."""

    winner: Tensor
    loser: Tensor
    """The class that leads at the original image."""
    pair: Tensor
    """(..., 2): the coordinates k and l, or FREE to let the search find them."""
    gap: Tensor
    """The image's margin before the search: the unit of temperature, so that the logits' scale plays no part."""
    features: Tensor
    """At the original image."""

    def __getitem__(self, rows: Any) -> Routes:
        return Routes(*(tensor[rows] for tensor in vars(self).values()))


def choose_routes(problem: Problem, outputs: Outputs, free: int, extra: int) -> Routes:
    """Per image: a free route to each of the `free` likeliest classes, then `extra` more."""
    goal, logits = problem.goal, outputs.logits
    if goal.targeted:
        loser, classes = logits.argmax(1), goal.classes[:, None]
    else:
        loser, classes = goal.classes, goal.own_and_others(logits)[1].topk(free).indices
    if problem.network.centres is None:
        winner = classes[:, torch.arange(extra) % min(free, 4)]
        pair = winner.new_full((*winner.shape, 2), FREE)
    else:
        winner, pair = _nearest_facets(problem, outputs.features, loser, classes, extra)
    winner = torch.cat([classes, winner], 1)
    pair = torch.cat([classes.new_full((*classes.shape, 2), FREE), pair], 1)
    gap = goal.margin(logits).clamp(min=torch.finfo(logits.dtype).tiny)
    loser, gap, features = (
        own[:, None].expand(*winner.shape, *own.shape[1:]) for own in (loser, gap, outputs.features)
    )
    return Routes(winner, loser, pair, gap, features)


def _nearest_facets(
    problem: Problem, features: Tensor, loser: Tensor, classes: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The (class, k, l) that are nearest to holding, among those that can hold."""
    centres = problem.network.centres
    assert centres is not None
    to_winner, to_loser = features[:, None] - centres[classes], (features - centres[loser])[:, None]
    apart = to_loser - to_winner
    # Through k and l a winner leads by at most apart[k] - apart[l]. The extremes give the largest lead of all.
    needed = (problem.goal.lead / problem.network.scale)[:, None, None]
    tried = min(_COORDINATES_TRIED, features.shape[1])
    high, ks = torch.where(apart - apart.amin(2, keepdim=True) > needed, to_loser, -torch.inf).topk(tried)
    low, ls = torch.where(apart.amax(2, keepdim=True) - apart > needed, -to_loser, -torch.inf).topk(tried)
    distance = to_winner.amax(2) - to_winner.amin(2)
    shortfall = distance[:, :, None, None] - high[..., :, None] - low[..., None, :]
    can_hold = apart.gather(2, ks)[..., :, None] - apart.gather(2, ls)[..., None, :] > needed[..., None]
    order = shortfall.where(can_hold, torch.inf).flatten(1).argsort(dim=1, stable=True)
    best = order[:, torch.arange(count) % order.shape[1]]
    # torch.unravel_index would import sympy, which takes longer than a small attack.
    which, upper, lower = best // tried**2, best // tried % tried, best % tried
    images = torch.arange(len(features), device=features.device)[:, None]
    pair = torch.stack([ks[images, which, upper], ls[images, which, lower]], 2)
    return classes.gather(1, which), pair.where(can_hold[images, which, upper, lower, None], FREE)


def shortfall(problem: Problem, routes: Routes, outputs: Outputs, temperature: Number, pinned: Number) -> Tensor:
    """How far each row's winner is from winning. The value is exact; the gradient is that of a smoothed version."""
    logits, centres, scale = outputs.logits, problem.network.centres, problem.network.scale
    losers = routes.loser[:, None]
    if problem.goal.targeted:
        losers = problem.goal.own_and_others(logits.detach())[1].topk(min(_LOSERS, logits.shape[1] - 1)).indices
    classes = torch.cat([routes.winner[:, None], losers], 1)
    scores, softness = logits.gather(1, classes), temperature * routes.gap[:, None]
    if centres is not None:
        is_pinned = (classes == routes.loser[:, None]) & (routes.pair[:, :1] != FREE) & (pinned > 0)
        # Between nearly parallel facets a small margin takes a long way, and the smoothing must span that way.
        moved = (outputs.features.detach() - routes.features).abs().amax(1, keepdim=True)
        # In a wider layer more coordinates crowd near each extreme, and the same softness would blur over too many.
        narrowed = (softness / scale).maximum(temperature * moved) * min(1, _USUAL_WIDTH / centres.shape[1]) ** 0.7
        distances = _smoothed_distances(outputs.features, centres[classes], narrowed, routes.pair, is_pinned)
        scores = -scale * distances
    rivals = scores[:, 1:]
    weights = ((rivals - rivals.amax(1, keepdim=True)).detach() / softness).softmax(1)
    return _with_gradient_of((weights * rivals).sum(1), rivals.amax(1)) - scores[:, 0] + problem.goal.lead


def _smoothed_distances(features: Tensor, centres: Tensor, softness: Tensor, pair: Tensor, pinned: Tensor) -> Tensor:
    """Tropical distances to (rows, classes, width) centres, with log-sum-exp's gradient for each max and min."""
    offsets = features.detach()[:, None] - centres
    sides = torch.stack([offsets, -offsets], 2)
    is_other = torch.arange(sides.shape[3], device=pair.device) != pair[:, None, :, None]
    sides.masked_fill_(is_other & pinned[:, :, None, None], -torch.inf)
    extremes = sides.amax(3, keepdim=True)
    weights = ((sides - extremes) / softness[:, :, None, None]).softmax(3)
    smooth = ((weights[:, :, 0] - weights[:, :, 1]) * features[:, None]).sum(2)
    return _with_gradient_of(smooth, extremes.sum((2, 3)))


def _with_gradient_of(smooth: Tensor, value: Tensor) -> Tensor:
    return value.detach() + (smooth - smooth.detach())
