"""The one part of the facet attack that knows the norm: the way to a nearer point on a linearised boundary."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.execution.devices import Number
from tropbench.threat.norms import L1, LINF, Box, Norm, bisect

_LINF_PUSH, _LEAST_L1_PUSH = 0.7, 0.5
_SURPLUS = 1.5
"""A point far outside the plane is pushed this many times its way there, so that the cut has something to choose."""
_BISECTIONS = 10


@dataclass(frozen=True)
class Aim:
    """Rows of changes, each with the plane that stands in for the boundary near it."""

    change: Tensor
    size: Tensor
    normal: Tensor
    """Of length 1 in L2. It points away from the successes."""
    outside: Tensor
    """How far the change lies outside the plane, in L2."""
    overshoot: Tensor
    """How far inside the plane to land, as a share of the change."""
    shrink: Number
    """The share of the change to take back. The greater it is, the farther a point slides along the plane."""
    reach: Tensor
    """The most by which the change may grow."""
    box: Box


Move = Callable[[Aim], tuple[Tensor, Tensor]]
"""Returns the new changes, and an estimate of the size at which each meets the boundary."""


def _in_l2(aim: Aim) -> tuple[Tensor, Tensor]:
    """Pull towards the original, then go straight back to the plane."""
    normal, start = aim.normal, (1 - aim.shrink) * aim.change
    drop = aim.outside + aim.overshoot * aim.size - aim.shrink * torch.linalg.vecdot(normal, aim.change)
    stride = drop.abs().clamp(1e-6, 1e3).minimum(aim.reach).copysign(drop)
    for _ in range(2):
        # Clipped pixels take up none of the stride, so it is lengthened by the share that they wasted.
        moved = torch.addcmul(start, normal, stride[:, None], value=-1).clamp_(*aim.box)
        slope = (torch.linalg.vecdot(normal, moved.neg_().add_(start)) / stride).clamp(1e-6, 1).sqrt()
        stride = (drop.abs() / slope).clamp(min=1e-6).minimum(aim.reach).copysign(drop) / slope
    change = torch.addcmul(start, normal, stride[:, None], value=-1).clamp_(*aim.box)
    return change, aim.size + (aim.outside / slope).maximum(-aim.size / 2)


def _in_linf(aim: Aim) -> tuple[Tensor, Tensor]:
    """Every pixel costs the same, so all are pushed alike."""
    return _push_and_cut(aim, LINF, aim.normal.sign(), _LINF_PUSH * aim.shrink * aim.size)


def _in_l1(aim: Aim) -> tuple[Tensor, Tensor]:
    """The push is measured by the steepest pixel that can still move, since the cut spares only the steepest."""
    can_move = aim.box.room(aim.change, -aim.normal) > 1e-3
    direction = aim.normal / (aim.normal.abs() * can_move).amax(1, keepdim=True).clamp(min=1e-12)
    return _push_and_cut(aim, L1, direction, aim.shrink * LINF.size(aim.change).clamp(min=_LEAST_L1_PUSH))


def _push_and_cut(aim: Aim, norm: Norm, direction: Tensor, push: Tensor) -> tuple[Tensor, Tensor]:
    """Push past the plane, then cut the change back as far as the plane allows."""
    normal, box = aim.normal, aim.box
    height = torch.linalg.vecdot(normal, aim.change)
    drop = aim.outside + aim.overshoot * height.abs()
    slope = torch.linalg.vecdot(normal * (box.room(aim.change, -normal) > 0), direction).clamp(min=1e-12)
    push = push.maximum((_SURPLUS * drop / slope).minimum(aim.reach))
    cut = norm.cuts(torch.addcmul(aim.change, direction, push[:, None], value=-1))
    wanted, limit = height - drop, aim.size + aim.reach

    def is_enough(share: Tensor) -> Tensor:
        change = box.clip(cut(share))
        return (torch.linalg.vecdot(normal, change) <= wanted) | (norm.size(change) > limit)

    change = box.clip(cut(bisect(is_enough, normal, _BISECTIONS)[1].clamp(min=1e-3)))
    share = (height - aim.outside) / torch.linalg.vecdot(normal, change).clamp(max=-1e-12)
    return change, (norm.size(change) * share.clamp(min=1)).maximum(aim.size / 2).nan_to_num(1e30)


MOVES: dict[str, Move] = {"l2": _in_l2, "linf": _in_linf, "l1": _in_l1}
