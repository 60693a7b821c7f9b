"""The edges of each kind of layer. With their signs, a neuron's sum to its pre-activation less its bias."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropbench.errors import require
from tropbench.topology.edges import Edges, Fanout, Row, heaviest

MAX_CONNECTIONS = 200_000_000
"""Of one layer, counting once those that the inner positions of a convolution share."""

Layer = Callable[[np.ndarray, np.ndarray, float], Edges]
"""From one image's inputs to the layer, the values that its source vertices carry, and ρ, to its edges."""


@dataclass(frozen=True)
class Call:
    """`output = function(input, *args, **kwargs)`, on a batch."""

    function: Any
    input: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def require_axes(self, count: int) -> None:
        require(self.input.ndim == count, f"its input has {self.input.ndim} axes, not {count}")


def _linear(rows: list[Row], row_of_source: np.ndarray, bases: np.ndarray) -> Layer:
    fanout = Fanout.of(rows, *np.broadcast_arrays(row_of_source, bases))
    return lambda inputs, carried, rho: fanout.heaviest(carried, rho)


def _require_size(connections: int) -> None:
    require(connections <= MAX_CONNECTIONS, f"it has more than {MAX_CONNECTIONS:,} connections")


def _dense(call: Call) -> Layer:
    weight = call.argument(0, "weight").detach().numpy()
    _require_size(weight.size)
    outputs, width = weight.shape
    targets = np.arange(outputs)
    rows = [Row(column, targets) for column in np.ascontiguousarray(weight.T)]
    repeats = call.input[0].numel() // width
    return _linear(rows, np.arange(width), outputs * np.arange(repeats)[:, None])


def _convolution(call: Call) -> Layer:
    call.require_axes(4)
    weight = call.argument(0, "weight").detach().numpy()
    channels, (filters, *out_size) = call.input.shape[1], call.output.shape[1:]
    kernel = np.array(weight.shape[2:])
    stride = np.broadcast_to(call.argument(2, "stride", 1), 2)
    dilation = np.broadcast_to(call.argument(4, "dilation", 1), 2)
    padding = call.argument(3, "padding", 0)
    if isinstance(padding, str):
        padding = dilation * (kernel - 1) // 2 if padding == "same" else 0
    axes = zip(call.input.shape[2:], out_size, kernel, stride, np.broadcast_to(padding, 2), dilation, strict=True)
    down, across = (_Axis.of(*axis) for axis in axes)
    per_group = filters // call.argument(5, "groups", 1)
    _require_size(channels * per_group * down.taps_in_all * across.taps_in_all)
    rows = []
    for channel, (ys, dys), (xs, dxs) in product(range(channels), down.patterns, across.patterns):
        group, member = divmod(channel, weight.shape[1])
        fed = np.arange(group * per_group, (group + 1) * per_group)[:, None, None]
        offsets = (fed * out_size[0] + dys[:, None]) * out_size[1] + dxs
        rows.append(Row(weight[fed, member, ys[:, None], xs].ravel(), offsets.ravel()))
    numbers = np.arange(len(rows)).reshape(channels, len(down.patterns), len(across.patterns))
    row_of_source = numbers[:, down.pattern_of[:, None], across.pattern_of]
    return _linear(rows, row_of_source, down.bases[:, None] * out_size[1] + across.bases)


@dataclass(frozen=True)
class _Axis:
    """One axis of a convolution. Positions that meet the same taps of the kernel share a pattern."""

    patterns: list[tuple[np.ndarray, np.ndarray]]
    """The taps, and the output that each leads to, counted from the position's base."""
    pattern_of: np.ndarray
    bases: np.ndarray

    @classmethod
    def of(cls, size: int, out_size: int, kernel: int, stride: int, padding: int, dilation: int) -> _Axis:
        padded = np.arange(size) + padding
        outputs, remainders = np.divmod(padded[:, None] - dilation * np.arange(kernel), stride)
        meets = (remainders == 0) & (outputs >= 0) & (outputs < out_size)
        _, examples, pattern_of = np.unique(meets, axis=0, return_index=True, return_inverse=True)
        bases = padded // stride
        patterns = [(np.flatnonzero(meets[at]), outputs[at, meets[at]] - bases[at]) for at in examples]
        return cls(patterns, pattern_of.ravel(), bases)

    @property
    def taps_in_all(self) -> int:
        return sum(len(taps) for taps, _ in self.patterns)


def _average_pooling(call: Call) -> Layer:
    """Every kind of average is a product of one along each axis, so pooling single lines reveals it."""
    call.require_axes(4)
    channels, height, width = call.input.shape[1:]
    out_height, out_width = call.output.shape[2:]

    def pool(images: Tensor) -> np.ndarray:
        return call.function(images.expand(-1, height, width).double(), *call.args, **call.kwargs).numpy()

    down = pool(torch.eye(height)[:, :, None])[:, :, 0]
    across = pool(torch.eye(width)[:, None, :])[:, 0, :] / down[:, 0].sum()
    rows = []
    for y, x in product(range(height), range(width)):
        ys, xs = np.flatnonzero(down[y])[:, None], np.flatnonzero(across[x])
        rows.append(Row((down[y, ys] * across[x, xs]).ravel(), (ys * out_width + xs).ravel()))
    return _linear(rows, np.arange(height * width), out_height * out_width * np.arange(channels)[:, None])


def _max_pooling(call: Call) -> Layer:
    """One edge, from the winner."""
    call.require_axes(4)
    channels, height, width = call.input.shape[1:]
    starts = height * width * np.arange(channels, dtype=np.int32)[:, None, None]
    targets = np.arange(call.output[0].numel(), dtype=np.int32)
    pool = getattr(torch.nn.functional, call.function.__name__)

    def edges(inputs: np.ndarray, carried: np.ndarray, rho: float) -> Edges:
        planes = torch.from_numpy(inputs).view(1, channels, height, width)
        # torch pools several times faster with the channels last.
        planes = planes.contiguous(memory_format=torch.channels_last)
        _, winners = pool(planes, *call.args, **call.kwargs | {"return_indices": True})
        sources = np.add(winners.numpy(), starts, dtype=np.int32, order="C").ravel()
        return heaviest(sources, targets, carried.take(sources), rho)

    return edges


def _mean(call: Call) -> Layer:
    """Over any axes of one image."""
    inputs, outputs = call.input[0].numel(), call.output[0].numel()
    axes = np.atleast_1d(call.argument(0, "dim", 0)) % call.input.ndim
    require(0 not in axes, "its mean mixes the images of a batch")
    kept = [1 if axis in axes else size for axis, size in enumerate(call.input[:1].shape)]
    targets = np.broadcast_to(np.arange(outputs).reshape(kept), call.input[:1].shape)
    return _linear([Row(np.array([outputs / inputs]), np.zeros(1))], np.zeros(1, int), targets)


def summands(first: Tensor, second: Tensor) -> Tensor:
    """The input of a sum, as one tensor."""
    return torch.stack(torch.broadcast_tensors(first, second), 1)


def _sum(call: Call) -> Layer:
    """One edge from each summand, with a weight of 1, or of -1 from what is subtracted."""
    signs = (1.0, -1.0 if call.function == "sub" else 1.0)
    rows = [Row(np.array([sign]), np.zeros(1)) for sign in signs]
    return _linear(rows, np.arange(2)[:, None], np.arange(call.output[0].numel()))


def _tropical(call: Call) -> Layer:
    """Two edges, from the largest and the smallest of features - weight. Each weighs half the distance."""
    call.require_axes(2)
    weight = call.function.weight.detach().numpy()
    targets = np.tile(np.arange(len(weight), dtype=np.int32), 2)

    def edges(inputs: np.ndarray, carried: np.ndarray, rho: float) -> Edges:
        difference = inputs - weight
        sources = np.concatenate([difference.argmax(1), difference.argmin(1)], dtype=np.int32)
        high, low = difference[targets, sources].reshape(2, -1)
        return heaviest(sources, targets, ((low - high) / 2)[targets], rho)

    return edges


def _asymmetric(call: Call) -> Layer:
    """An edge from each entry of features - weight, which weighs its height above the smallest."""
    weight = call.function.weight.detach().numpy()

    def signals(inputs: np.ndarray, carried: np.ndarray) -> np.ndarray:
        difference = inputs - weight
        return difference.min(1, keepdims=True) - difference

    return _all_pairs(call, signals)


def _maxout(call: Call) -> Layer:
    """The dense edges of each class's winning piece."""
    linear, classes = call.function.linear, call.output.shape[1]
    weight, bias = linear.weight.detach().numpy(), linear.bias.detach().numpy()
    first_pieces = call.function.pieces * np.arange(classes)

    def signals(inputs: np.ndarray, carried: np.ndarray) -> np.ndarray:
        winners = (weight @ inputs + bias).reshape(classes, -1).argmax(1)
        return weight[first_pieces + winners] * carried

    return _all_pairs(call, signals)


def _all_pairs(call: Call, signals: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Layer:
    call.require_axes(2)
    targets, sources = np.indices((call.output.shape[1], call.input.shape[1]), np.int32).reshape(2, -1)
    return lambda inputs, carried, rho: heaviest(sources, targets, signals(inputs, carried).ravel(), rho)


READERS: dict[str, Callable[[Call], Layer]] = {
    "linear": _dense,
    "conv2d": _convolution,
    "avg_pool2d": _average_pooling,
    "adaptive_avg_pool2d": _average_pooling,
    "max_pool2d": _max_pooling,
    "adaptive_max_pool2d": _max_pooling,
    "mean": _mean,
    "add": _sum,
    "sub": _sum,
    "TropicalLayer": _tropical,
    "AsymmetricTropicalLayer": _asymmetric,
    "Maxout": _maxout,
}
