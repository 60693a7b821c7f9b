"""Linear bounds around one image: a function of some layer is carried back to the pixels (Zhang et al., 2018)."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from tropbench.certify.layers import Dense, Interval, Layer
from tropbench.certify.leads import Distances
from tropbench.certify.network import Network
from tropbench.certify.region import GAINS
from tropbench.certify.relaxations import Activation, Relaxed
from tropbench.certify.rows import Rows
from tropbench.certify.windows import Convolution
from tropbench.threat import LINF, Norm

SLACK = 1e-4
"""Every bound is widened by this share of its distance from the centre, for the rounding in its own sums."""

_WORK = 8e7
"""At effort 1, the rows that narrow the intervals hold so many numbers in all on their way back."""
_NUMBERS_AT_ONCE = 2**18
_USEFUL_BALL = 0.4
"""A ball is kept while it is smaller than this share of the distance to the corners of the layer's intervals."""

Crossing = Callable[[Rows], tuple[Rows, Tensor]]


class Survey:
    """What is the same for all images and radii, by each layer's place. It is found when it is first needed."""

    def __init__(self) -> None:
        self.stretches: dict[int, float] = {}
        self.sizes: dict[int, list[int]] = {}
        """How many numbers one row holds at each step of its way back."""


class Bounds:
    """Intervals for every layer, narrowed by linear bounds where that pays."""

    def __init__(self, network: Network, norm: Norm, radius: float, effort: float, survey: Survey) -> None:
        self.layers, self.norm, self.radius, self.survey = network.layers, norm, radius, survey
        first, *others = self.layers
        self.boxes = {first: network.pixel_box(radius)}
        self.balls = {first: math.inf if norm is LINF else radius}
        """How far each layer can move in L2."""
        self.crossings: dict[Layer, Crossing] = {}
        readers = [layer for layer in (*others, network.top) if isinstance(layer, Relaxed | Distances)]
        self._compared = {reader.sources[0] for reader in readers if not isinstance(reader, Activation)}
        depths = {first: 0}
        for layer in (*others, network.top):
            # In L∞, intervals are exact after one layer with weights.
            if layer in readers and depths[layer.sources[0]] > (norm is LINF):
                self._narrow(layer, _WORK * effort / len(readers))
            if layer is not network.top:
                self._add(layer)
                depths[layer] = sum(map(depths.__getitem__, layer.sources)) + isinstance(
                    layer, Dense | Convolution | Relaxed
                )

    def least(self, layer: Layer, rows: Rows) -> Tensor:
        """A lower bound on how much each of these functions of the layer changes."""
        step = max(16, _NUMBERS_AT_ONCE // max(self._sizes(layer)))
        return torch.cat(
            [
                self.least_at_once(layer, rows[first : first + step], self.crossings)
                for first in range(0, len(rows.weights), step)
            ]
        )

    def least_at_once(self, layer: Layer, rows: Rows, crossings: Mapping[Layer, Crossing]) -> Tensor:
        for step in self._carried(layer, rows, crossings):
            rows, constant = step
        weights, pixels = rows.weights.flatten(1), rows.under(self.layers[0].centre).flatten(1)
        loss = GAINS[self.norm.name](weights.abs(), (1 - pixels).lerp(pixels, weights.sign().relu()), self.radius)
        return constant - loss - SLACK * (constant.abs() + loss)

    def _carried(self, last: Layer, rows: Rows, crossings: Mapping[Layer, Crossing]) -> Iterator[tuple[Rows, Tensor]]:
        """The rows at each layer down to the input, and the constants that they have gathered."""
        waiting, constant = {last: rows}, rows.weights.new_zeros(())
        for layer in filter(waiting.__contains__, reversed(self.layers)):
            yield (rows := waiting.pop(layer)), constant
            if layer in crossings:
                rows, own = crossings[layer](rows)
                constant = constant + own
            for source, back in zip(layer.sources, layer.back(rows), strict=True):
                waiting[source] = back.plus(waiting[source], source.shape) if source in waiting else back

    def _sizes(self, layer: Layer) -> list[int]:
        if (place := self.layers.index(layer)) not in self.survey.sizes:
            row = Rows.picking(layer.centre.new_zeros(1, dtype=torch.long), layer.centre.new_ones(1), layer.shape)
            self.survey.sizes[place] = [rows.weights.numel() for rows, _ in self._carried(layer, row, self.crossings)]
        return self.survey.sizes[place]

    def _add(self, layer: Layer) -> None:
        boxes, ball = [self.boxes[each] for each in layer.sources], sum(self.balls[each] for each in layer.sources)
        self.boxes[layer] = layer.interval(*boxes)
        if isinstance(layer, Relaxed):
            ball = ball if ball < _USEFUL_BALL * boxes[0].reach.norm() else math.inf
            self.crossings[layer] = partial(layer.through, lines=(lines := layer.lines(boxes[0])))
            if isinstance(layer, Activation) and ball < math.inf:
                self.crossings[layer] = partial(layer.through_ball, lines=lines, bends=layer.bends(boxes[0]), ball=ball)
        if ball < math.inf and (place := self.layers.index(layer)) not in self.survey.stretches:
            self.survey.stretches[place] = (1 + SLACK) * layer.stretch()
        self.balls[layer] = ball * self.survey.stretches[place] if 0 < ball < math.inf else ball

    def _narrow(self, reader: Layer, work: float) -> None:
        """The intervals of the reader's source. The neurons with the most to gain come first."""
        layer = reader.sources[0]
        box, centre = self.boxes[layer], layer.centre.flatten()
        gains = box.reach * (not isinstance(layer, Activation))
        if isinstance(reader, Activation):
            # A maximum compares its inputs, so it needs narrow intervals even where the activation below it is linear.
            least, greatest = reader.slope_range(box)
            gains = box.reach * (greatest if reader in self._compared else greatest - least)
        if count := min(int((gains > 0).sum()), int(work / 2 / sum(self._sizes(layer)))):
            neurons = gains.flatten().topk(count, sorted=False).indices
            neurons = neurons[(neurons % layer.shape[1:].numel()).argsort()]  # By their place in the image.
            signs = centre.new_tensor([1, -1]).repeat(count)
            down, up = self.least(layer, Rows.picking(neurons.repeat_interleave(2), signs, layer.shape)).view(-1, 2).T
            low, high = box.low.flatten(), box.high.flatten()
            low[neurons] = low[neurons].fmax(centre[neurons] + down)
            high[neurons] = high[neurons].fmin(centre[neurons] - up)
            self.boxes[layer] = Interval.between(
                *(end.view_as(layer.centre) for end in (low.minimum(centre), high.maximum(centre)))
            )
