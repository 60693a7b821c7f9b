"""Quicker routes to the same numbers for convolutions, and for the activation and pooling after one, on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

Pair = tuple[int, int]

FEW_CHANNELS = 3


def transposed_convolution(x: Tensor, weight: Tensor, stride: Pair, dilation: Pair, groups: int) -> Tensor:
    """Without padding. Towards an image's few channels, torch's own kernel leaves most vector lanes idle."""
    if not (x.is_cpu and groups == 1 and weight.shape[1] <= FEW_CHANNELS):
        return F.conv_transpose2d(x, weight, None, stride, 0, 0, groups, dilation)
    height, width = ((x.shape[2 + i] - 1) * stride[i] + (weight.shape[2 + i] - 1) * dilation[i] + 1 for i in (0, 1))
    return F.fold(weight.flatten(1).T @ x.flatten(2), (height, width), weight.shape[2:], dilation, 0, stride)


def image_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    """With frozen weights, and few input channels."""
    return _ImageConvolution.apply(x, weight, bias, stride, padding)


class _ImageConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
        ctx.weight, ctx.window = weight, (x.shape[2:], weight.shape[2:], 1, padding, stride)
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return F.fold(ctx.weight.flatten(1).T @ gradient.flatten(2), *ctx.window), None, None, None, None


def conv_tanh_average(x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
    """A few channels leave vector lanes idle. Treating each 2x2 cell of pixels as channels fills them."""
    sources, halved_sum, minus_one = _folding(weight.shape)
    # Whole cells of padding cost the convolution nothing, where they leave no output to crop.
    cells = [0 if size % 2 else pad // 2 for size, pad in zip(x.shape[2:], padding, strict=True)]
    x = _padded(x, weight, *(pad - 2 * whole for pad, whole in zip(padding, cells, strict=True)))
    # tanh(u) = 2 sigmoid(2u) - 1, and the sigmoid kernel takes a third of the time.
    weight = F.pad(2 * weight.flatten(), (1, 0)).take(sources).permute(0, 3, 1, 2)
    return F.conv2d(F.conv2d(_folded(x), weight, 2 * bias.repeat(4), 1, cells).sigmoid_(), halved_sum, minus_one)


def conv_relu_max(x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
    return _SparseBackward.apply(_channels_last(_padded(x, weight, *padding)), weight, bias).relu()


def _channels_last(x: Tensor) -> Tensor:
    # Unlike contiguous(), this also restrides a one-channel tensor, which is what picks the fast kernels.
    return x.to(memory_format=torch.channels_last)


def _folded(x: Tensor) -> Tensor:
    """Each 2x2 cell of pixels as channels, channels-last. pixel_unshuffle takes two to three times as long."""
    count, channels, height, width = x.shape
    if channels == 1:
        return (
            x.flatten(1).index_select(1, _cell_order(height, width)).view(count, -1, width // 2, 4).permute(0, 3, 1, 2)
        )
    cells = x.permute(0, 2, 3, 1).reshape(count, height // 2, 2, width // 2, 2 * channels).transpose(2, 3)
    return cells.flatten(3).permute(0, 3, 1, 2)


@functools.cache
@torch.inference_mode(False)
def _cell_order(height: int, width: int) -> Tensor:
    return torch.arange(height * width).view(height // 2, 2, width // 2, 2).transpose(1, 2).flatten()


@functools.cache
@torch.inference_mode(False)
def _folding(shape: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
    """Where each weight of the folded filters comes from, counted from 1 with 0 for a zero, and the pooling."""
    numbered = torch.arange(1, shape.numel() + 1).view(shape)
    shifted = [F.pad(numbered, (right, 1 - right, down, 1 - down)) for down in (0, 1) for right in (0, 1)]
    sources = _folded(torch.cat(shifted)).permute(0, 2, 3, 1).contiguous()
    return sources, torch.eye(shape[0]).repeat(1, 4)[..., None, None] / 2, -torch.ones(shape[0])


def _padded(x: Tensor, weight: Tensor, down: int, right: int) -> Tensor:
    # A last odd row or column of the convolution's output would fall outside every pooling window.
    odd_row, odd_column = ((size - k + 1) % 2 for size, k in zip(x.shape[2:], weight.shape[2:], strict=True))
    margins = (right, right - odd_column, down, down - odd_row)
    return F.pad(x, margins) if any(margins) else x


class _SparseBackward(torch.autograd.Function):
    """Max pooling and ReLU zero most of a convolution's gradient, so the way back visits only the rest."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        outputs = F.conv2d(x, _channels_last(weight), bias)
        pooled, winners = F.max_pool2d(outputs, 2, return_indices=True)
        ctx.save_for_backward(x, weight, winners)
        ctx.output_size = outputs.shape[2:]
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # A second derivative is wanted, which only torch's own operations have.
            x, weight, winners = ctx.saved_tensors
            dense = F.max_unpool2d(gradient, winners, (2, 2), output_size=ctx.output_size)
            to_weight = conv2d_weight(x, weight.shape, dense)
            return F.conv_transpose2d(dense, weight), to_weight, gradient.sum((0, 2, 3))
        x, weight, winners = (tensor.detach().permute(0, 2, 3, 1).contiguous() for tensor in ctx.saved_tensors)
        _, _, width, channels = x.shape
        rows, columns = np.indices(ctx.output_size).reshape(2, -1)
        corners = (rows * width + columns) * channels
        by_pixel = gradient.permute(0, 2, 3, 1).contiguous()
        to_input, to_weight = torch.zeros_like(x), torch.zeros_like(weight)
        spread = _spreader(weight.shape[1], weight.shape[2] * channels, *ctx.needs_input_grad[:2])
        arrays = (tensor.flatten(1).numpy() for tensor in (by_pixel, winners, x, weight, to_input, to_weight))
        spread(*arrays, corners, width * channels)
        to_bias = by_pixel.sum((0, 1, 2)) if ctx.needs_input_grad[2] else None
        return to_input.permute(0, 3, 1, 2), to_weight.permute(0, 3, 1, 2), to_bias


@functools.cache
def _spreader(rows: int, run: int, for_input: bool, for_weight: bool) -> Callable[..., None]:
    """Compiled for one filter size, so that its loops unroll. A filter is `rows` runs of adjacent numbers."""
    from tropbench.execution.compiled import compiled  # numba takes a while to import, and few networks need it.

    def spread(
        gradient: Any,
        winners: Any,
        x: Any,
        weight: Any,
        to_input: Any,
        to_weight: Any,
        corners: Any,
        stride: int,
    ) -> None:
        filters = len(weight)
        live = np.empty(filters, np.uint64)
        for image in range(len(gradient)):
            for first in range(0, gradient.shape[1], filters):
                count = 0
                for f in range(filters):  # Without a branch, which the processor could not predict.
                    live[count] = f
                    count += gradient[image, first + f] != 0
                for f in live[:count]:
                    output = np.uint64(first) + f
                    value, corner = gradient[image, output], corners[winners[image, output]]
                    for row in range(rows):
                        for k in range(run):
                            pixel, tap = np.uint64(corner + row * stride) + np.uint64(k), row * run + k
                            if for_input:
                                to_input[image, pixel] += value * weight[f, tap]
                            if for_weight:
                                to_weight[f, tap] += value * x[image, pixel]

    # numba files its cache by name. Variants under one name overwrite each other's code when two processes compile.
    spread.__qualname__ = f"spread_{rows}_{run}_{for_input}_{for_weight}"
    return compiled(spread, nogil=True, fastmath=True)
