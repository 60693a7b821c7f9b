"""Quicker routes to the same numbers for the two LeNets' blocks, which torch's CPU kernels suit badly."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


def with_shortcuts(model: nn.Module) -> nn.Module:
    """The same function of the same parameters. Only a plain `nn.Sequential` on the CPU is rewritten."""
    # Freeing one large block makes glibc keep its heap, not return it and fault it in again at every pass.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    on_cpu = all(p.is_cpu and p.dtype == torch.float32 for p in model.parameters())
    # The shortcuts leave their output channels-last, on which a hand-written layer's view() would fail.
    own_layers = all(type(layer).__module__.startswith(("torch.nn.", "tropbench.")) for layer in model.modules())
    if not (on_cpu and own_layers and isinstance(model, nn.Sequential) and _plain_type(model) is nn.Sequential):
        return model
    waiting, layers = list(model), []
    while waiting:
        shortcut = _shortcut_for(*waiting[:3]) if len(waiting) >= 3 else None
        layers.append(shortcut or with_shortcuts(waiting[0]))
        del waiting[: 3 if shortcut else 1]
    return nn.Sequential(*layers)


def _plain_type(layer: nn.Module) -> type | None:
    return None if layer._forward_hooks or layer._forward_pre_hooks else type(layer)


def _shortcut_for(conv: Any, activation: nn.Module, pool: Any) -> nn.Module | None:
    block = _BLOCKS.get((_plain_type(conv), _plain_type(activation), _plain_type(pool)))
    fits = (
        block
        and (conv.stride, conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), (1, 1), 1, "zeros")
        and conv.bias is not None
        and all(size % 2 for size in conv.kernel_size)
        and isinstance(conv.padding, tuple)
        and (pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode) == (2, 2, 0, False)
        and getattr(pool, "dilation", 1) == 1
        and not getattr(pool, "divisor_override", None)
    )
    return block(conv) if block and fits else None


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


class _Block(nn.Module):
    """A convolution, an activation and a 2x2 pooling."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.conv = conv

    def padded(self, x: Tensor, down: int, right: int) -> Tensor:
        # A last odd row or column of the convolution's output would fall outside every pooling window.
        odd_row, odd_column = ((size - k + 1) % 2 for size, k in zip(x.shape[2:], self.conv.kernel_size, strict=True))
        margins = (right, right - odd_column, down, down - odd_row)
        return F.pad(x, margins) if any(margins) else x


class _TanhAverage(_Block):
    """A few channels leave vector lanes idle. Treating each 2x2 cell of pixels as channels fills them."""

    def __init__(self, conv: Any) -> None:
        super().__init__(conv)
        # Where each weight of the folded filters comes from, counted from 1; 0 stands for a zero.
        numbered = torch.arange(1, conv.weight.numel() + 1).view(conv.weight.shape)
        shifted = [F.pad(numbered, (right, 1 - right, down, 1 - down)) for down in (0, 1) for right in (0, 1)]
        self.sources = _folded(torch.cat(shifted)).permute(0, 2, 3, 1).contiguous()
        self.halved_sum = torch.eye(conv.out_channels).repeat(1, 4)[..., None, None] / 2
        self.minus_one = -torch.ones(conv.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        # Whole cells of padding cost the convolution nothing, where they leave no output to crop.
        cells = [0 if size % 2 else pad // 2 for size, pad in zip(x.shape[2:], self.conv.padding, strict=True)]
        x = self.padded(x, *(pad - 2 * whole for pad, whole in zip(self.conv.padding, cells, strict=True)))
        # tanh(u) = 2 sigmoid(2u) - 1, and the sigmoid kernel takes a third of the time.
        weight = F.pad(2 * self.conv.weight.flatten(), (1, 0)).take(self.sources).permute(0, 3, 1, 2)
        folded = F.conv2d(_folded(x), weight, 2 * self.conv.bias.repeat(4), 1, cells)
        return F.conv2d(folded.sigmoid_(), self.halved_sum, self.minus_one)


class _ReluMax(_Block):
    def forward(self, x: Tensor) -> Tensor:
        x = _channels_last(self.padded(x, *self.conv.padding))
        return _SparseBackward.apply(x, self.conv.weight, self.conv.bias).relu()


_BLOCKS: dict[tuple[type | None, ...], type[_Block]] = {
    (nn.Conv2d, nn.Tanh, nn.AvgPool2d): _TanhAverage,
    (nn.Conv2d, nn.ReLU, nn.MaxPool2d): _ReluMax,
}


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
    import numba  # Takes a while, which networks without max pooling should not pay.

    @numba.njit(cache=True, nogil=True, fastmath=True)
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

    return spread
