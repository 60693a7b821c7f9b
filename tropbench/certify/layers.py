"""The affine layers. Each carries intervals forwards, and linear functions backwards.

A linear function is always of the change from the layer's `centre`, so biases play no part on the way back.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tropbench.certify.rows import Rows


class Interval(NamedTuple):
    middle: Tensor
    reach: Tensor

    @classmethod
    def between(cls, low: Tensor, high: Tensor) -> Interval:
        middle = low.lerp(high, 0.5)
        return cls(middle, high - middle)

    @property
    def low(self) -> Tensor:
        return self.middle - self.reach

    @property
    def high(self) -> Tensor:
        return self.middle + self.reach


@dataclass(eq=False)
class Layer:
    """This class itself is the input."""

    sources: Sequence[Layer]
    centre: Tensor
    """Its values at the original images."""

    @property
    def shape(self) -> torch.Size:
        return self.centre.shape[1:]

    def interval(self, *boxes: Interval) -> Interval:
        raise NotImplementedError

    def back(self, rows: Rows) -> Sequence[Rows]:
        """The same functions, of each of the sources."""
        return [rows] * len(self.sources)

    def stretch(self) -> float:
        """A change's Euclidean length grows at most by this factor, from the sum of those in the sources."""
        return math.inf


@dataclass(eq=False)
class Dense(Layer):
    weight: Tensor
    bias: Tensor | None

    def interval(self, *boxes: Interval) -> Interval:
        return Interval(F.linear(boxes[0].middle, self.weight, self.bias), F.linear(boxes[0].reach, self.weight.abs()))

    def back(self, rows: Rows) -> Sequence[Rows]:
        return [Rows(rows.whole(self.shape).weights @ self.weight)]

    def stretch(self) -> float:
        return float(torch.linalg.matrix_norm(self.weight, 2))


@dataclass(eq=False)
class Scale(Layer):
    """A factor and a shift for each value."""

    factor: Tensor
    shift: Tensor

    def interval(self, *boxes: Interval) -> Interval:
        return Interval(torch.addcmul(self.shift, boxes[0].middle, self.factor), boxes[0].reach * self.factor.abs())

    def back(self, rows: Rows) -> Sequence[Rows]:
        return [
            rows.having(
                rows.weights * (self.factor if self._is_level else rows.under(self.factor.expand_as(self.centre)))
            )
        ]

    @cached_property
    def _is_level(self) -> bool:
        """Whether the factor is the same all over the image."""
        return self.factor.shape[-2:].numel() == 1

    def stretch(self) -> float:
        return float(self.factor.abs().max())


@dataclass(eq=False)
class Reshape(Layer):
    def interval(self, *boxes: Interval) -> Interval:
        return Interval(*(part.reshape(-1, *self.shape) for part in boxes[0]))

    def back(self, rows: Rows) -> Sequence[Rows]:
        shape = self.sources[0].shape
        return [rows if shape == self.shape else Rows(rows.whole(self.shape).weights.reshape(-1, *shape))]

    def stretch(self) -> float:
        return 1


@dataclass(eq=False)
class Sum(Layer):
    """Of two layers of one shape."""

    def interval(self, *boxes: Interval) -> Interval:
        return Interval(*map(torch.add, *boxes, strict=True))

    def stretch(self) -> float:
        return 1


@dataclass(eq=False)
class Mixing(Layer):
    """Any affine function without negative weights, such as a mean, a slice, a padding or a concatenation."""

    function: Callable[..., Tensor]

    def interval(self, *boxes: Interval) -> Interval:
        low, high = self.function(*(box.low for box in boxes)), self.function(*(box.high for box in boxes))
        return Interval.between(low, high)

    def back(self, rows: Rows) -> Sequence[Rows]:
        # Rows may share one pass, since the function treats all the images of a batch alike.
        _, transposed, *_ = torch.func.vjp(self.function, *(source.centre for source in self.sources))
        return [Rows(each[:, 0]) for each in torch.func.vmap(transposed)(rows.whole(self.shape).weights[:, None])]
