"""One layer's heaviest edges, found without forming every product of an activation and a weight."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numba import njit

# How far the search for the lightest kept weight descends in one round.
_DESCENT = np.float32(0.8)


class Edges(NamedTuple):
    """Neurons are numbered within their own layer. A signal is a weight before its sign is dropped."""

    sources: np.ndarray
    targets: np.ndarray
    signals: np.ndarray

    def heaviest(self, rho: float) -> "Edges":
        weights = np.abs(self.signals)
        nonzero = int(np.count_nonzero(weights))
        floor = _largest(weights, _kept(nonzero, rho)) if nonzero else np.inf
        chosen = np.flatnonzero(weights >= floor)
        return Edges(self.sources[chosen], self.targets[chosen], self.signals[chosen])


class Row(NamedTuple):
    """The connections that leave a neuron: their weights, and their targets counted from the neuron's base."""

    weights: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True)
class Fanout:
    """A linear layer's connections, sorted once, so that a source's heavy edges are a prefix of its row.

    Source i owns `weights[starts[i]:stops[i]]`, which lead to `bases[i] + offsets[starts[i]:stops[i]]`.
    Sources may share a row, as the positions of a convolution do.
    """

    starts: np.ndarray
    stops: np.ndarray
    bases: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    tops: np.ndarray

    @classmethod
    def of(cls, rows: list[Row], row_of_source: np.ndarray, bases: np.ndarray) -> Self:
        bounds = np.cumsum([0, *(np.count_nonzero(row.weights) for row in rows)])
        # One spare entry, so that an empty last row can be looked at.
        weights, offsets = np.zeros(bounds[-1] + 1, np.float32), np.zeros(bounds[-1] + 1, np.int32)
        for row, start, stop in zip(rows, bounds[:-1], bounds[1:], strict=True):
            order = np.argsort(-np.abs(row.weights))[: stop - start]
            weights[start:stop], offsets[start:stop] = row.weights[order], row.offsets[order]
        starts, stops = bounds[row_of_source.ravel()], bounds[row_of_source.ravel() + 1]
        tops = np.abs(weights[starts]) * (starts < stops)
        return cls(starts, stops, bases.ravel().astype(np.int32), weights, offsets, tops)

    def heaviest(self, activations: np.ndarray, rho: float) -> Edges:
        nonzero = _count_nonzero(activations, self.starts, self.stops)
        wanted = _kept(nonzero, rho)
        live, lengths, band, above = _descend(
            activations, self.starts, self.stops, self.weights, self.tops, wanted
        )
        floor = _largest(band, wanted - above) if len(band) else np.float32(np.inf)
        table = self.starts, self.bases, self.weights, self.offsets
        return Edges(*_gather(activations, *table, live, lengths, floor))


def _kept(nonzero: int, rho: float) -> int:
    # The nudge makes 0.29 of 100 come to 29, not 28.
    return max(1, nonzero - math.floor(rho * nonzero + 1e-6))


def _largest(values: np.ndarray, rank: int) -> np.float32:
    position = max(0, len(values) - rank)
    return np.partition(values, position)[position]


@njit(cache=True)
def _count_nonzero(activations: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> int:
    count = 0
    for source in range(len(activations)):
        count += (stops[source] - starts[source]) * (activations[source] != 0)
    return count


@njit(cache=True)
def _descend(
    activations: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    weights: np.ndarray,
    tops: np.ndarray,
    wanted: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Lower a level in rounds until `wanted` edges reach it.

    Returns the sources of those edges, how many each source has, the weights that came in the last round,
    and the number that came before it.
    """
    waiting = np.abs(activations) * tops
    lengths = np.zeros(len(activations), np.int32)
    band = np.empty(0, np.float32)
    above = 0
    while above + len(band) < wanted:
        # Non-negative floats order as their bits do, and a maximum of integers is vectorised.
        heaviest = np.int32(_maximum(waiting.view(np.int32))).view(np.float32)
        if heaviest == 0:
            break
        above += len(band)
        band = _advance(activations, starts, stops, weights, waiting, lengths, heaviest * _DESCENT)
    return np.flatnonzero(lengths), lengths, band, above


@njit(cache=True)
def _maximum(values: np.ndarray) -> int:
    largest = values[0]
    for index in range(len(values)):
        largest = max(largest, values[index])
    return largest


@njit(cache=True)
def _advance(
    activations: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    weights: np.ndarray,
    waiting: np.ndarray,
    lengths: np.ndarray,
    level: np.float32,
) -> np.ndarray:
    """Lengthen each source's prefix down to `level`. `waiting` holds the weight of each one's next edge."""
    reached = np.flatnonzero(waiting >= level)
    room = 0
    for source in reached:
        room += stops[source] - starts[source] - lengths[source]
    band = np.empty(room, np.float32)
    count = 0
    for source in reached:
        activation, weight = activations[source], waiting[source]
        row = weights[starts[source] : stops[source]]
        length = lengths[source]
        while weight >= level:
            band[np.uint64(count)] = weight
            count += 1
            length += 1
            weight = abs(activation * row[np.uint64(length)]) if length < len(row) else np.float32(0)
        waiting[source], lengths[source] = weight, length
    return band[:count]


@njit(cache=True)
def _gather(
    activations: np.ndarray,
    starts: np.ndarray,
    bases: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    live: np.ndarray,
    lengths: np.ndarray,
    floor: np.float32,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    room = lengths.sum()
    sources, targets, signals = np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room, np.float32)
    count = 0
    for source in live:
        activation, base = activations[source], bases[source]
        for entry in range(starts[source], starts[source] + lengths[source]):
            # Unsigned indices spare numba's test for negative ones.
            here, there = np.uint64(entry), np.uint64(count)
            signal = activation * weights[here]
            if abs(signal) < floor:
                break
            sources[there], targets[there], signals[there] = source, base + offsets[here], signal
            count += 1
    return sources[:count], targets[:count], signals[:count]
