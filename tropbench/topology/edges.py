"""One layer's heaviest edges, found without forming every product of an activation and a weight.

The kernels index with unsigned integers, which spares numba's test for negative ones.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self, SupportsInt

import numpy as np

from tropbench.execution.compiled import compiled

# How far the search for the lightest kept weight descends in one round.
_DESCENT = np.float32(0.8)
# Anything lighter counts as zero, whether or not the processor flushes denormals.
_TINY = np.finfo(np.float32).tiny
_TINY_BITS = int(_TINY.view(np.int32))

Edges = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Sources, targets and signed weights. Neurons are numbered within their own level."""


class Row(NamedTuple):
    """The connections that leave a neuron: their weights, and their targets counted from its base."""

    weights: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True)
class Fanout:
    """A linear layer's connections, sorted once, so that a source's heavy edges are a prefix of its row.

    Source i owns `sizes[i]` weights from `starts[i]` on, which lead to `bases[i]` plus their offsets.
    Sources may share a row, as the positions of a convolution do.
    """

    starts: np.ndarray
    sizes: np.ndarray
    tops: np.ndarray
    bases: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, rows: list[Row], row_of_source: np.ndarray, bases: np.ndarray) -> Self:
        sizes = np.array([np.count_nonzero(row.weights) for row in rows], np.uint32)
        # A zero closes each row, so that a scan needs no other test for its end.
        starts = np.cumsum([0, *(sizes + 1)]).astype(np.uint32)
        weights, offsets = np.zeros(starts[-1], np.float32), np.zeros(starts[-1], np.int32)
        for row, start, size in zip(rows, starts.tolist(), sizes.tolist(), strict=False):
            order, place = np.argsort(-np.abs(row.weights))[:size], slice(start, start + size)
            weights[place], offsets[place] = row.weights[order], row.offsets[order]
        starts, sizes = starts[row_of_source.ravel()], sizes[row_of_source.ravel()]
        return cls(starts, sizes, weights[starts], bases.ravel().astype(np.int32), weights, offsets)

    def heaviest(self, activations: np.ndarray, rho: float) -> Edges:
        return _prefixes(activations, rho, *vars(self).values())


@compiled
def heaviest(sources: np.ndarray, targets: np.ndarray, signals: np.ndarray, rho: float) -> Edges:
    """For a layer that has so few edges that they can all be listed."""
    weights = np.abs(signals)
    floor = _ranked(weights, _kept(np.count_nonzero(weights), rho))
    chosen = _reaching(weights, floor)
    return sources[chosen], targets[chosen], signals[chosen]


@compiled
def _kept(nonzero: SupportsInt, rho: float) -> int:
    # The nudge makes 0.29 of 100 come to 29, not 28.
    return max(1, int(nonzero) - int(rho * int(nonzero) + 1e-6))


@compiled
def _ranked(weights: np.ndarray, rank: int) -> np.float32:
    """The highest level that `rank` weights reach, but at least the lightest weight that counts.

    Non-negative floats order as their bits do. Counting is vectorised and, unlike a partition, blind to ties.
    """
    bits = weights.view(np.int32)
    low, high = _TINY_BITS, int(_largest(bits)) + 1
    while high - low > 1:
        middle, count = np.int32((low + high) // 2), np.int32(0)
        for index in range(len(bits)):
            count = np.int32(count + (bits[index] >= middle))
        low, high = (int(middle), high) if count >= rank else (low, int(middle))
    return _as_float(low)


@compiled
def _as_float(bits: SupportsInt) -> np.float32:
    return np.int32(bits).view(np.float32)


@compiled
def _largest(bits: np.ndarray) -> np.int32:
    largest = np.int32(0)
    for index in range(len(bits)):
        largest = max(largest, bits[index])
    return largest


@compiled
def _reaching(values: np.ndarray, level: np.float32) -> np.ndarray:
    """np.flatnonzero(values >= level), without a branch to mispredict."""
    found, count = np.empty(len(values), np.uint32), 0
    for index in range(len(values)):
        found[np.uint64(count)] = index
        count += values[index] >= level
    return found[:count]


@compiled
def _prefixes(
    activations: np.ndarray,
    rho: float,
    starts: np.ndarray,
    sizes: np.ndarray,
    tops: np.ndarray,
    bases: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
) -> Edges:
    nonzero = 0
    for source in range(len(activations)):
        nonzero += np.int64(sizes[source]) * (activations[source] != 0)
    floor, room = _find_floor(activations, _kept(nonzero, rho), starts, sizes, tops, weights)
    sources, targets, signals = np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room, np.float32)
    count = 0
    for source in _reaching(_first_weights(activations, tops), floor):
        activation, base, start = activations[source], bases[source], np.int64(starts[source])
        for entry in range(start, len(weights)):
            signal, slot = activation * weights[np.uint64(entry)], np.uint64(count)
            if abs(signal) < floor:
                break
            sources[slot], targets[slot], signals[slot] = source, base + offsets[np.uint64(entry)], signal
            count += 1
    return sources[:count], targets[:count], signals[:count]


@compiled
def _first_weights(activations: np.ndarray, tops: np.ndarray) -> np.ndarray:
    weights = np.empty(len(tops), np.float32)
    for source in range(len(tops)):
        weights[source] = abs(activations[source] * tops[source])
    return weights


@compiled
def _find_floor(
    activations: np.ndarray,
    wanted: int,
    starts: np.ndarray,
    sizes: np.ndarray,
    tops: np.ndarray,
    weights: np.ndarray,
) -> tuple[np.float32, int]:
    """The lightest kept weight, and a bound on the number of edges that reach it.

    A level descends in rounds, each source's cursor following it, until `wanted` edges have been passed.
    Only the band of weights that the last round passed needs ranking.
    """
    cursors, waiting = starts.copy(), _first_weights(activations, tops)
    band, above, count, one = np.empty(0, np.float32), 0, 0, np.uint64(1)
    while above + count < wanted:
        top = _largest(waiting.view(np.int32))
        if top < _TINY_BITS:
            break
        level = max(_as_float(top) * _DESCENT, _TINY)
        reached = _reaching(waiting, level)
        room = 0
        for source in reached:
            room += sizes[source]
        band, above, count = np.empty(room, np.float32), above + count, 0
        for source in reached:
            activation, weight, entry = activations[source], waiting[source], np.uint64(cursors[source])
            while weight >= level:
                band[np.uint64(count)] = weight
                count, entry = count + 1, entry + one
                weight = abs(activation * weights[entry])
            waiting[source], cursors[source] = weight, entry
    return _ranked(band[:count], max(1, min(count, wanted - above))), above + count
