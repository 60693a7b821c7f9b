"""The layers that move a window over an image. On the way back, a patch stays a patch, and grows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tropbench.certify.layers import Interval, Layer
from tropbench.certify.relaxations import Lines, Relaxed
from tropbench.certify.rows import Rows
from tropbench.execution.convolutions import Pair, transposed_convolution

_NEVER = -1e30
"""What a max pooling's padding holds."""


@dataclass(eq=False)
class Windowed(Layer):
    size: Pair
    stride: Pair
    padding: Pair
    """Above and to the left. The other sides get what the output's size asks for."""
    dilation: Pair

    def span(self, axis: int, outputs: int) -> int:
        """How many inputs so many neighbouring outputs cover."""
        return (outputs - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1

    @property
    def margins(self) -> list[int]:
        """As `F.pad` takes them. One is negative where the window stops short of the edge."""
        beyond = [self.span(axis, self.shape[1 + axis]) - self.sources[0].shape[1 + axis] for axis in (0, 1)]
        return [side for axis in (1, 0) for side in (self.padding[axis], beyond[axis] - self.padding[axis])]

    @property
    def overlap(self) -> int:
        """In how many windows an input can lie."""
        return math.prod(min(self.size[axis], math.ceil(self.span(axis, 1) / self.stride[axis])) for axis in (0, 1))

    def placed(self, rows: Rows, weights: Tensor) -> Rows:
        """`weights` are those of `rows`, spread over the padded input."""
        source = self.sources[0]
        if rows.corners is None:
            return Rows(F.pad(weights, [-margin for margin in self.margins]) if any(self.margins) else weights)
        stride, padding = rows.corners.new_tensor([self.stride, self.padding])
        rows = Rows(weights, rows.corners * stride - padding)
        if weights.shape[2:].numel() >= source.shape[1:].numel():
            return rows.whole(source.shape)
        if max(self.margins) > 0:
            return rows.having(weights * rows.under(torch.ones_like(source.centre[:, :1])))
        return rows


@dataclass(eq=False)
class Convolution(Windowed):
    weight: Tensor
    bias: Tensor | None
    groups: int

    def interval(self, *boxes: Interval) -> Interval:
        middle, reach = boxes[0]
        return Interval(self._apply(middle, self.weight, self.bias), self._apply(reach, self.weight.abs(), None))

    def back(self, rows: Rows) -> Sequence[Rows]:
        weights = transposed_convolution(rows.weights, self.weight, self.stride, self.dilation, self.groups)
        return [self.placed(rows, weights)]

    def stretch(self) -> float:
        """It is part of a circular convolution, which is one small matrix at each frequency (Sedghi et al., 2019)."""
        cells = [math.ceil(self.span(axis, 1) / self.stride[axis]) for axis in (0, 1)]
        spread = self.weight.new_zeros(
            *self.weight.shape[:2], *(a * b for a, b in zip(cells, self.stride, strict=True))
        )
        spread[..., : self.span(0, 1) : self.dilation[0], : self.span(1, 1) : self.dilation[1]] = self.weight
        # Pixels that lie within one stride count as channels.
        phases = spread.unflatten(3, (cells[1], -1)).unflatten(2, (cells[0], -1)).permute(2, 4, 0, 1, 3, 5).flatten(3)
        spectrum = torch.fft.rfft2(phases.cpu(), [self.shape[1 + axis] + cells[axis] for axis in (0, 1)], (0, 1))
        return float(torch.linalg.matrix_norm(spectrum.unflatten(2, (self.groups, -1)), 2).max())

    def _apply(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        left, right, top, bottom = self.margins
        if right > left or bottom > top:
            values = F.pad(values, (0, max(0, right - left), 0, max(0, bottom - top)))
        return F.conv2d(values, weight, bias, self.stride, (top, left), self.dilation, self.groups)


@dataclass(eq=False)
class SumPool(Windowed):
    def interval(self, *boxes: Interval) -> Interval:
        padded = (F.pad(part, self.margins) if any(self.margins) else part for part in boxes[0])
        return Interval(*(F.avg_pool2d(part, self.size, self.stride, divisor_override=1) for part in padded))

    def back(self, rows: Rows) -> Sequence[Rows]:
        down, across = (self._windows(axis, rows.weights) for axis in (0, 1))
        return [self.placed(rows, down.T @ (rows.weights @ across))]

    def stretch(self) -> float:
        return (math.prod(self.size) * self.overlap) ** 0.5

    def _windows(self, axis: int, like: Tensor) -> Tensor:
        """(outputs, inputs) along one axis: 1 where the input lies in the output's window."""
        inputs = torch.eye(self.span(axis, like.shape[2 + axis]), dtype=like.dtype, device=like.device)
        return inputs.unfold(0, self.size[axis], self.stride[axis]).sum(2)


@dataclass(eq=False)
class MaxPool(Windowed, Relaxed):
    def interval(self, *boxes: Interval) -> Interval:
        padded = (F.pad(end, self.margins, value=_NEVER) for end in (boxes[0].low, boxes[0].high))
        return Interval.between(*(F.max_pool2d(each, self.size, self.stride, 0, self.dilation) for each in padded))

    def stretch(self) -> float:
        return self.overlap**0.5

    def lines(self, box: Interval) -> tuple[Lines, Lines]:
        """Below lies any one input. Above lies θ + Σ relu(x - θ) for any θ, and over that the ReLUs' chords."""
        low, high, centre = map(self._windows, (box.low, box.high, self.sources[0].centre))
        chosen = torch.zeros_like(low).scatter_(2, (low + high).argmax(2, keepdim=True), 1)
        level = low.amax(2, keepdim=True)
        if high.shape[2] > 2:  # The area is least where two inputs can exceed θ.
            level = level.maximum(high.topk(3, 2).values[:, :, -1:])
        slope = (high - level).relu() / (high - low).clamp(min=1e-30)
        below = Lines(chosen.flatten(1, 2), (chosen * centre).sum(2) - self.centre)
        return below, Lines(slope.flatten(1, 2), level[:, :, 0] + (slope * (centre - low)).sum(2) - self.centre)

    def sloped(self, rows: Rows, up: Tensor, down: Tensor, below: Tensor, above: Tensor) -> Rows:
        below, above = (rows.under(slope).unflatten(1, (self.shape[0], -1)) for slope in (below, above))
        cells = torch.addcmul(up[:, :, None] * below, down[:, :, None], above).flatten(1, 2).flatten(2)
        spans = [self.span(axis, up.shape[2 + axis]) for axis in (0, 1)]
        return self.placed(rows, F.fold(cells, (spans[0], spans[1]), self.size, self.dilation, 0, self.stride))

    def _windows(self, values: Tensor) -> Tensor:
        """(images, channels, cells of the window, height, width)"""
        cells = F.unfold(F.pad(values, self.margins, value=_NEVER), self.size, self.dilation, 0, self.stride)
        return cells.view(len(values), self.shape[0], -1, *self.shape[1:])
