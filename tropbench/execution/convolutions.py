"""Convolutions on a CPU, in the cases where torch's own choice of kernel is a slow one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

Pair = tuple[int, int]

FEW_CHANNELS = 3


def channels_last(x: Tensor) -> Tensor:
    # Unlike contiguous(), this also restrides a one-channel tensor, which is what picks the fast kernels.
    return x.to(memory_format=torch.channels_last)


def matching_gradient(x: Tensor) -> Tensor:
    """Flattening hands back a gradient in the other layout, and work on two layouts at once is not vectorised."""
    if isinstance(x, Tensor) and x.requires_grad and x.ndim == 4 and not x.is_contiguous():
        x.register_hook(channels_last)
    return x


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    """Of few channels."""
    return _Convolution.apply(channels_last(x), weight, bias, stride, padding)


def transposed_convolution(x: Tensor, weight: Tensor, stride: Pair, dilation: Pair, groups: int) -> Tensor:
    """Without padding. Towards an image's few channels, torch's own kernel leaves most vector lanes idle."""
    if not (x.is_cpu and groups == 1 and weight.shape[1] <= FEW_CHANNELS):
        return F.conv_transpose2d(x, weight, None, stride, 0, 0, groups, dilation)
    height, width = ((x.shape[2 + i] - 1) * stride[i] + (weight.shape[2 + i] - 1) * dilation[i] + 1 for i in (0, 1))
    if stride != (1, 1) and dilation == (1, 1):
        return _by_phases(x, weight, stride)[:, :, :height, :width]
    return F.fold(weight.flatten(1).T @ x.flatten(2), (height, width), weight.shape[2:], dilation, 0, stride)


def _by_phases(x: Tensor, weight: Tensor, stride: Pair) -> Tensor:
    """Each place within a stride gets channels of its own, which makes it an ordinary convolution."""
    (down, across), channels = stride, weight.shape[1]
    whole = F.pad(weight, (0, -weight.shape[3] % across, 0, -weight.shape[2] % down))
    taps = whole.unflatten(3, (-1, across)).unflatten(2, (-1, down)).flip(2, 4)
    filters = taps.permute(3, 5, 1, 2, 4, 0).flatten(0, 2).contiguous().permute(0, 3, 1, 2)
    cells = F.conv2d(x, filters, None, 1, [side - 1 for side in filters.shape[2:]]).permute(0, 2, 3, 1)
    pixels = cells.unflatten(3, (down, -1)).transpose(2, 3).reshape(len(x), down * cells.shape[1], -1, channels)
    return pixels.permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.size, ctx.stride, ctx.padding = x.shape[2:], stride, padding
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (down, across), (height, width) = ctx.saved_tensors, ctx.padding, ctx.size
        to_input = to_weight = None
        if ctx.needs_input_grad[0]:
            spread = transposed_convolution(gradient, weight.to(gradient.dtype), ctx.stride, (1, 1), 1)
            margins = (-across, width + across - spread.shape[3], -down, height + down - spread.shape[2])
            to_input = F.pad(spread, margins)
        if ctx.needs_input_grad[1]:
            to_weight = conv2d_weight(x.to(gradient.dtype), weight.shape, gradient, ctx.stride, ctx.padding)
        return to_input, to_weight, gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None, None
