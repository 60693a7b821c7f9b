"""The most that a linear function gains within a ball and the pixel box together."""

from collections.abc import Callable

import torch
from torch import Tensor

from tropbench.threat.norms import bisect

_TINY = 1e-30


def _in_linf(slopes: Tensor, room: Tensor, radius: float) -> Tensor:
    return torch.linalg.vecdot(slopes, room.clamp(max=radius))


def _in_l2(slopes: Tensor, room: Tensor, radius: float) -> Tensor:
    """Any price on the squared length gives a bound. At the best price, the best move has just the radius."""
    with torch.no_grad():
        stride = radius / (slopes * (room > 0)).norm(dim=1, keepdim=True).clamp(min=_TINY)
        for _ in range(2):
            length = (stride * slopes).minimum(room).norm(dim=1, keepdim=True)
            stride = (stride * (radius / length.clamp(min=_TINY)).clamp(max=10) ** 1.2).clamp(_TINY, 1 / _TINY)
        move = (stride * slopes).minimum(room)
    return torch.linalg.vecdot(slopes, move) + (radius**2 - move.square().sum(1)) / (2 * stride[:, 0])


def _in_l1(slopes: Tensor, room: Tensor, radius: float) -> Tensor:
    """Any price on the length gives a bound. At the best price, the pixels that are worth more use up the radius."""
    with torch.no_grad():
        steepest = (slopes * (room > 0)).amax(1, keepdim=True)
        price = steepest * bisect(lambda share: (room * (slopes > share * steepest)).sum(1) < radius, slopes, 8)[1]
    return radius * price[:, 0] + torch.linalg.vecdot((slopes - price).relu(), room)


GAINS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {"linf": _in_linf, "l2": _in_l2, "l1": _in_l1}
"""From rows of slopes without their signs, each pixel's room in its slope's direction, and the radius."""
