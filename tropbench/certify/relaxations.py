"""The layers that are not affine. Over given intervals, each lies between two linear functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tropbench.certify.layers import Interval, Layer
from tropbench.certify.rows import Rows
from tropbench.threat.norms import bisect

_CHORDS = 10
_TANH_BEND = math.atanh(3**-0.5)


class Lines(NamedTuple):
    """The change of the output is at least `slope` times that of the input plus `offset`, or at most."""

    slope: Tensor
    offset: Tensor


@dataclass(eq=False)
class Relaxed(Layer):
    def lines(self, box: Interval) -> tuple[Lines, Lines]:
        """Below and above."""
        raise NotImplementedError

    def through(self, rows: Rows, lines: tuple[Lines, Lines]) -> tuple[Rows, Tensor]:
        """Functions of the source and constants, whose sums lie below the given functions."""
        (below, above), weights = lines, rows.weights
        up, down = weights.clamp(min=0), weights.clamp(max=0)
        constant = _dot(up, rows.under(below.offset)) + _dot(down, rows.under(above.offset))
        return self.sloped(rows, up, down, below.slope, above.slope), constant

    def sloped(self, rows: Rows, up: Tensor, down: Tensor, below: Tensor, above: Tensor) -> Rows:
        return rows.having((up * rows.under(below)).addcmul_(down, rows.under(above)))


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    weights, values = weights.flatten(1), values.flatten(1)
    return weights @ values[0] if len(values) == 1 else torch.linalg.vecdot(weights, values)


@dataclass(frozen=True)
class Curve:
    """A rising function that is convex below 0, and above 0 either concave or straight."""

    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]
    touch: Callable[[Tensor], Tensor]
    """From a slope to the x ≥ 0 such that lines of this slope touch the curve at ±x."""
    bends: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    """From an interval's low end, a point in it and its high end: see `Activation.bends`."""


def _tanh_touch(slope: Tensor) -> Tensor:
    return slope.clamp(1e-30, 1).rsqrt().acosh()


def _relu_bends(low: Tensor, centre: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(centre), ((low < 0) & (high > 0)) / (4 * centre.abs()).clamp(min=1e-20)


def _tanh_bends(low: Tensor, centre: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Half the second derivative, as near as the interval comes to its two extremes."""
    right, left = ((side * torch.full_like(low, side * _TANH_BEND).clamp(low, high)).tanh().relu() for side in (1, -1))
    return right * (1 - right**2), left * (1 - left**2)


def _sigmoid_bends(low: Tensor, centre: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    below, above = _tanh_bends(low / 2, centre / 2, high / 2)
    return below / 8, above / 8


RELU = Curve(torch.relu, lambda x: (x >= 0).to(x), torch.zeros_like, _relu_bends)
TANH = Curve(torch.tanh, lambda x: x.cosh() ** -2, _tanh_touch, _tanh_bends)
SIGMOID = Curve(
    torch.sigmoid, lambda x: (2 * (x / 2).cosh()) ** -2, lambda slope: 2 * _tanh_touch(4 * slope), _sigmoid_bends
)


@dataclass(eq=False)
class Activation(Relaxed):
    curve: Curve

    def interval(self, *boxes: Interval) -> Interval:
        return Interval.between(self.curve.function(boxes[0].low), self.curve.function(boxes[0].high))

    def slope_range(self, box: Interval) -> tuple[Tensor, Tensor]:
        """The least and the greatest derivative over each interval."""
        derivative, low, high = self.curve.derivative, box.low, box.high
        return derivative(low).minimum(derivative(high)), derivative(low.clamp(min=0).minimum(high))

    def useful_slopes(self, box: Interval) -> Tensor:
        """(below or above, least or usual or greatest, ...): those of the curve's convex and concave hull.

        The usual one touches the hull at the interval's middle, which leaves the least area.
        """
        function, derivative, low, high = self.curve.function, self.curve.derivative, box.low, box.high
        inner = low.lerp(high, torch.linspace(0, 1, _CHORDS + 1).to(low).view(-1, *[1] * low.ndim))
        values, widths = function(inner), (inner[1:] - low).clamp(min=1e-30)
        from_low = torch.cat([derivative(low)[None], (values[1:] - values[0]) / widths])
        to_high = torch.cat([derivative(high)[None], (values[-1] - values[:-1]) / widths.flip(0)])
        sides = []
        for least, x, greatest in (from_low, box.middle.clamp(max=0), to_high), (to_high, box.middle.relu(), from_low):
            least, greatest = least.amin(0), greatest.amax(0)
            sides.append(torch.stack([least, derivative(x).clamp(least, greatest), greatest]))
        # Over a tiny interval a chord is mostly rounding.
        return torch.stack(sides).clamp(*self.slope_range(box))

    def lines(self, box: Interval) -> tuple[Lines, Lines]:
        below, above = self.useful_slopes(box)[:, 1]
        return self.line(box, below, 1), self.line(box, above, -1)

    def line(self, box: Interval, slope: Tensor, side: Tensor | int) -> Lines:
        """The nearest line of any slope, below the curve where `side` is 1 and above it where it is -1."""
        low, high = box.low, box.high
        # The gap between curve and line is least at an end of the interval, or where the two are parallel.
        parallel = (-side * self.curve.touch(slope.detach())).clamp(low, high)
        first, second, third = (
            side * (self.curve.function(x) - self.centre - slope * (x - self.sources[0].centre))
            for x in (low, high, parallel)
        )
        return Lines(slope, side * first.minimum(second).minimum(third))

    def bends(self, box: Interval) -> tuple[Tensor, Tensor]:
        """The most that the curve falls below its tangent at the centre, and rises above it, per squared change."""
        return self.curve.bends(box.low, self.sources[0].centre, box.high)

    def stretch(self) -> float:
        return float(self.curve.derivative(torch.zeros(())))

    def through_ball(
        self, rows: Rows, lines: tuple[Lines, Lines], bends: tuple[Tensor, Tensor], ball: float
    ) -> tuple[Rows, Tensor]:
        """`through`, where the source's whole change is no longer than `ball`, so that few neurons move far at once.

        Each neuron blends its line with its tangent. The tangents' errors are at most a price on the squared change.
        """
        (below, above), up, down = lines, rows.weights.clamp(min=0), rows.weights.clamp(max=0)

        def weighted(first: Tensor, second: Tensor) -> Tensor:
            return self.sloped(rows, up, down, first, second).weights

        loss, tangent = weighted(-below.offset, -above.offset), self.curve.derivative(self.sources[0].centre)
        with torch.no_grad():
            cost = weighted(bends[0], -bends[1]).flatten(1).clamp_(min=1e-30)
            worth, most = loss.flatten(1) / cost, loss.flatten(1).sum(1, keepdim=True).relu() / ball**2
            share, _ = bisect(
                lambda share: torch.linalg.vecdot(worth, (cost - share**2 * most).sign_().relu_()) < ball**2, cost, 3
            )
            price = share**2 * most
            blend = (price / cost).clamp_(max=1).view_as(up)
        weights = weighted(below.slope, above.slope).lerp(rows.weights * rows.under(tangent), blend)
        return rows.having(weights), _dot(blend - 1, loss) - price[:, 0] * ball**2
