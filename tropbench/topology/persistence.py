"""H0 persistence of a weighted graph whose edges enter from heaviest to lightest.

Sorting the edges would cost more than all the rest. So each vertex first joins the basin that its heaviest
edge leads up to, Borůvka's algorithm finds the few edges that merge basins, and only those are sorted.
The kernels index with unsigned integers, which spares numba's test for negative ones.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from tropbench.errors import require_range
from tropbench.execution.compiled import compiled
from tropbench.topology.graph import Graph


@dataclass(frozen=True)
class Persistence:
    """Basins are numbered from the oldest. Of two born together, the one with the lower vertex is older."""

    graph: Graph
    entries: np.ndarray
    """The weight at which each vertex enters: that of its heaviest edge, or 0 if it has none."""
    basins: np.ndarray
    births: np.ndarray
    merges: np.ndarray
    """The weight at which each basin's component merges into an older one, or 0 if it never does."""
    elders: np.ndarray
    """The oldest basin of that older component."""

    @classmethod
    def of(cls, graph: Graph) -> Self:
        edges = graph.sources, graph.targets, graph.weights
        entries, uphill, present, peaks = _climb(*edges, graph.bounds[-1])
        peaks = peaks[_heaviest_first(entries[peaks])]
        basins = _label(uphill, present, peaks)
        is_crowded = len(peaks) ** 2 < len(graph)
        crossing = _heaviest_crossings(*edges, basins, len(peaks)) if is_crowded else _crossings(*edges, basins)
        pairs, strengths = _spanning_forest(crossing, len(peaks))
        merges, elders = _merge(pairs, strengths, _heaviest_first(strengths), len(peaks))
        return cls(graph, entries, basins, entries[peaks], merges, elders)

    @property
    def deaths(self) -> np.ndarray:
        return np.maximum(self.merges, self.graph.lightest, dtype=np.float64)

    @property
    def diagram(self) -> np.ndarray:
        """Birth and death of each bar, shape (bars, 2), oldest first."""
        deaths = self.deaths
        return np.column_stack([self.births, deaths]).compress(self.births > deaths, axis=0)

    def subgraph(self, lifetime: float) -> Graph:
        """The union of the components of all bars but the oldest that live longer than λ = `lifetime`."""
        require_range("lifetime", lifetime, 0)
        floors = _floors(self.births - self.deaths > lifetime, self.merges, self.elders)
        return self.graph.select(_above(self.graph.sources, self.graph.weights, self.basins, floors))


def _heaviest_first(weights: np.ndarray) -> np.ndarray:
    """A stable order. Sorting keys that end in their own index is several times faster than an argsort."""
    keys = np.arange(len(weights)) - (weights.view(np.int32).astype(np.int64) << 32)
    keys.sort()
    return keys & 0xFFFFFFFF


@compiled
def _climb(
    sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, vertices: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each vertex's entry, its step towards an older vertex, the vertices that have edges, and the peaks."""
    entries, uphill = np.zeros(vertices, np.float32), np.empty(vertices, np.uint32)
    for edge in range(len(weights)):
        source, target, weight = np.uint32(sources[edge]), np.uint32(targets[edge]), weights[edge]
        if weight > entries[source]:
            entries[source], uphill[source] = weight, target
        if weight > entries[target]:
            entries[target], uphill[target] = weight, source
    present, size = np.empty(vertices, np.uint32), 0
    for vertex in range(vertices):
        present[np.uint64(size)] = vertex
        size += entries[vertex] > 0
    peaks, count = np.empty(size, np.uint32), 0
    for vertex in present[:size]:
        is_peak = (entries[uphill[vertex]] == entries[vertex]) & (uphill[vertex] > vertex)
        uphill[vertex] = vertex if is_peak else uphill[vertex]
        peaks[np.uint64(count)] = vertex
        count += is_peak
    return entries, uphill, present[:size], peaks[:count]


@compiled
def _label(uphill: np.ndarray, present: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    basins = np.zeros(len(uphill), np.uint32)
    for basin, peak in enumerate(peaks):
        basins[peak] = basin
    for vertex in present:
        basins[vertex] = basins[_root(uphill, vertex)]
    return basins


@partial(compiled, inline="always")
def _root(parents: np.ndarray, member: np.uint32) -> np.uint32:
    # Most roots are this near, and steps taken without a test cannot be mispredicted.
    root = parents[parents[parents[member]]]
    while parents[root] != root:
        parents[root] = parents[parents[root]]
        root = parents[root]
    parents[member] = root
    return root


@compiled
def _crossings(sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, basins: np.ndarray) -> np.ndarray:
    """A row for each edge between two basins: those, and its weight's bits, which order as the weights do."""
    crossing, size = np.empty((len(weights), 3), np.uint32), 0
    for edge, weight in enumerate(weights.view(np.uint32)):
        one, other = basins[np.uint32(sources[edge])], basins[np.uint32(targets[edge])]
        slot = np.uint64(size)
        crossing[slot, 0], crossing[slot, 1], crossing[slot, 2] = one, other, weight
        size += one != other
    return crossing[:size]


@compiled
def _heaviest_crossings(
    sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, basins: np.ndarray, count: int
) -> np.ndarray:
    """The same where edges outnumber the pairs of basins, and only each pair's heaviest can matter."""
    heaviest = np.zeros((count, count), np.float32)
    for edge, weight in enumerate(weights):
        one, other = basins[np.uint32(sources[edge])], basins[np.uint32(targets[edge])]
        heaviest[one, other] = max(heaviest[one, other], weight)
    ones, others = np.nonzero(heaviest)
    pair_weights = heaviest.ravel()[ones * count + others]
    return _crossings(ones.astype(np.int32), others.astype(np.int32), pair_weights, np.arange(count, dtype=np.uint32))


@compiled
def _spanning_forest(crossing: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A heaviest spanning forest of the basins, as pairs of basins and their weights."""
    size = len(crossing)
    pairs, strengths, found = np.empty((count, 2), np.uint32), np.empty(count, np.uint32), 0
    trees = np.arange(count, dtype=np.uint32)
    while size:
        exits, size = _heaviest_exits(crossing, size, trees)
        for key in exits:
            if key:
                row = np.uint32(key)
                one, other = _root(trees, crossing[row, 0]), _root(trees, crossing[row, 1])
                trees[max(one, other)] = min(one, other)
                pairs[found, 0], pairs[found, 1] = crossing[row, 0], crossing[row, 1]
                strengths[found] = crossing[row, 2]
                found += one != other
        for basin in range(count):
            trees[basin] = trees[trees[basin]]
    return pairs[:found], strengths[:found].view(np.float32)


@compiled
def _heaviest_exits(crossing: np.ndarray, size: int, trees: np.ndarray) -> tuple[np.ndarray, int]:
    """Drop the edges within a tree. Returns each tree's heaviest exit (weight, row), and the edges left."""
    exits, remaining = np.zeros(len(trees), np.uint64), np.uint64(0)
    for edge in range(size):
        one, other, weight = crossing[edge, 0], crossing[edge, 1], crossing[edge, 2]
        crossing[remaining, 0], crossing[remaining, 1], crossing[remaining, 2] = one, other, weight
        here, there = trees[one], trees[other]
        key = (np.uint64(weight) << np.uint64(32) | remaining) * np.uint64(here != there)
        exits[here], exits[there] = max(exits[here], key), max(exits[there], key)
        remaining += np.uint64(here != there)
    return exits, int(np.int64(remaining))


@compiled
def _merge(pairs: np.ndarray, strengths: np.ndarray, order: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    merges, elders = np.zeros(count, np.float32), np.arange(count, dtype=np.uint32)
    parents = elders.copy()
    for link in order:
        one, other = _root(parents, pairs[link, 0]), _root(parents, pairs[link, 1])
        younger, older = max(one, other), min(one, other)
        merges[younger], elders[younger], parents[younger] = strengths[link], older, older
    return merges, elders


@compiled
def _floors(chosen: np.ndarray, merges: np.ndarray, elders: np.ndarray) -> np.ndarray:
    """For each basin, the lowest death of a chosen bar whose component holds it, or infinity."""
    floors = np.full(len(chosen), np.inf, np.float32)
    for basin in range(1, len(chosen)):
        if merges[basin] > floors[elders[basin]]:
            floors[basin] = floors[elders[basin]]
        elif chosen[basin]:
            floors[basin] = merges[basin]
    return floors


@compiled
def _above(sources: np.ndarray, weights: np.ndarray, basins: np.ndarray, floors: np.ndarray) -> np.ndarray:
    kept, count = np.empty(len(weights), np.int64), np.uint64(0)
    for edge in range(len(weights)):
        kept[count] = edge
        count += np.uint64(weights[edge] > floors[basins[np.uint32(sources[edge])]])
    return kept[:count]
