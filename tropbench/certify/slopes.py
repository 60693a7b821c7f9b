"""Tighter linear bounds, from slopes that suit each row (Xu et al., 2021). Any slopes and any mixture give a bound."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tropbench.certify.layers import Interval
from tropbench.certify.linear import Bounds
from tropbench.certify.relaxations import Activation
from tropbench.certify.rows import Rows

_RATE, _RATE_DECAY = 0.3, 0.75
_SHARPNESS = 6


def optimised(
    bounds: Bounds, line: Callable[[list[Tensor]], tuple[Tensor, Rows]], shares: list[Tensor], steps: int
) -> Tensor:
    """Lower bounds on the functions of the features that `line` makes of mixtures, starting from `shares`."""
    scores, crossings = [each.clone().requires_grad_() for each in shares], bounds.crossings.copy()
    unknowns, best = scores.copy(), torch.full_like(shares[0][:, 0], -torch.inf)
    for layer in crossings:
        if isinstance(layer, Activation) and bounds.balls[layer] == torch.inf:
            unknowns.append(move := best.new_zeros(len(best), *layer.shape, requires_grad=True))
            box = bounds.boxes[layer.sources[0]]
            crossings[layer] = partial(_crossing, layer, box, layer.useful_slopes(box), move)
    for step in range(steps):
        with torch.enable_grad():
            value, rows = line([(_SHARPNESS * each).softmax(1) for each in scores])
            found = value + bounds.least_at_once(bounds.layers[-1], rows, crossings)
            gradients = torch.autograd.grad(found.sum(), unknowns, materialize_grads=True)
        best = best.fmax(found.detach())
        for unknown, gradient in zip(unknowns, gradients, strict=True):
            unknown.add_(gradient.sign(), alpha=_RATE * _RATE_DECAY**step)
    return best


def _crossing(layer: Activation, box: Interval, slopes: Tensor, move: Tensor, rows: Rows) -> tuple[Rows, Tensor]:
    """`move` is how far each slope lies from the usual one, as a share of the useful range."""
    weights = rows.whole(layer.shape).weights
    is_below = (weights > 0).to(weights)
    least, usual, greatest = slopes[1].lerp(slopes[0], is_below)
    span = (greatest - least).clamp(min=1e-12)
    with torch.no_grad():
        move.clamp_((least - usual) / span, (greatest - usual) / span)
    slope, offset = layer.line(box, usual + span * move, 2 * is_below - 1)
    return Rows(weights * slope), (weights * offset).flatten(1).sum(1)
