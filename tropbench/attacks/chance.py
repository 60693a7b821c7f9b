"""Random numbers that depend only on a row's own seed, made on the device. torch has one generator for all rows."""

import torch
from torch import Tensor

_STRIDE, _MIXERS = -0x61C8864680B583EB, (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)
"""SplitMix64's (Steele, Lea and Flood, 2014), as signed numbers."""
_BITS = 23


def uniform(seeds: Tensor, count: int) -> Tensor:
    """(rows, count) numbers strictly between 0 and 1."""
    state = _mixed(seeds[:, None] + _STRIDE * torch.arange(count, device=seeds.device))
    return (state >> 64 - _BITS).float().add_(0.5).div_(2**_BITS).add_(0.5)


def normal(seeds: Tensor, count: int) -> Tensor:
    return uniform(seeds, count).mul_(2).sub_(1).erfinv_().mul_(2**0.5)


def next_seeds(seeds: Tensor) -> Tensor:
    return _mixed(seeds + 1)


def _mixed(state: Tensor) -> Tensor:
    for shift, mixer in zip((30, 27), _MIXERS, strict=True):
        state.bitwise_xor_(state >> shift).mul_(mixer)
    return state
