"""Quicker routes to the same numbers for two blocks of a convolution, an activation and a pooling, on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from tropbench.execution.convolutions import channels_last


def conv_tanh_average(x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
    """A few channels leave vector lanes idle. Treating each 2x2 cell of pixels as channels fills them."""
    sources, halved_sum, minus_one = _folding(weight.shape, x.device)
    # Whole cells of padding cost the convolution nothing, where they leave no output to crop.
    cells = [0 if size % 2 else pad // 2 for size, pad in zip(x.shape[2:], padding, strict=True)]
    x = _padded(x, weight, *(pad - 2 * whole for pad, whole in zip(padding, cells, strict=True)))
    # tanh(u) = 2 sigmoid(2u) - 1, and the sigmoid kernel takes a third of the time.
    weight = F.pad(2 * weight.flatten(), (1, 0)).take(sources).permute(0, 3, 1, 2)
    return F.conv2d(F.conv2d(_folded(x), weight, 2 * bias.repeat(4), 1, cells).sigmoid_(), halved_sum, minus_one)


def conv_relu_max(x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
    return _SparseBackward.apply(channels_last(_padded(x, weight, *padding)), weight, bias).relu()


def _folded(x: Tensor) -> Tensor:
    """Each 2x2 cell of pixels as channels, channels-last. pixel_unshuffle takes two to three times as long."""
    count, channels, height, width = x.shape
    if channels == 1:
        return (
            x.flatten(1)
            .index_select(1, _cell_order(height, width, x.device))
            .view(count, -1, width // 2, 4)
            .permute(0, 3, 1, 2)
        )
    cells = x.permute(0, 2, 3, 1).reshape(count, height // 2, 2, width // 2, 2 * channels).transpose(2, 3)
    return cells.flatten(3).permute(0, 3, 1, 2)


@functools.cache
@torch.inference_mode(False)
def _cell_order(height: int, width: int, device: torch.device) -> Tensor:
    return torch.arange(height * width, device=device).view(height // 2, 2, width // 2, 2).transpose(1, 2).flatten()


@functools.cache
@torch.inference_mode(False)
def _folding(shape: torch.Size, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Where each weight of the folded filters comes from, counted from 1 with 0 for a zero, and the pooling."""
    numbered = torch.arange(1, shape.numel() + 1, device=device).view(shape)
    shifted = [F.pad(numbered, (right, 1 - right, down, 1 - down)) for down in (0, 1) for right in (0, 1)]
    sources = _folded(torch.cat(shifted)).permute(0, 2, 3, 1).contiguous()
    eye = torch.eye(shape[0], device=device)
    return sources, eye.repeat(1, 4)[..., None, None] / 2, -eye.sum(1)


def _padded(x: Tensor, weight: Tensor, down: int, right: int) -> Tensor:
    # A last odd row or column of the convolution's output would fall outside every pooling window.
    odd_row, odd_column = ((size - k + 1) % 2 for size, k in zip(x.shape[2:], weight.shape[2:], strict=True))
    margins = (right, right - odd_column, down, down - odd_row)
    return F.pad(x, margins) if any(margins) else x


class _SparseBackward(torch.autograd.Function):
    """Max pooling and ReLU zero most of a convolution's gradient, so the way back visits only the rest."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        outputs = F.conv2d(x, channels_last(weight), bias)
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
        x, gradient = x.float(), gradient.float()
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
