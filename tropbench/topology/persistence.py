"""H0 persistence of a weighted graph whose edges enter from heaviest to lightest.

Sorting the edges would cost more than all the rest. So each vertex first joins the basin that its heaviest
edge leads up to, Borůvka's algorithm finds the few edges that merge basins, and only those are sorted.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit

from tropbench.errors import require_range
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
        entries, basins, births = _find_basins(*edges, graph.bounds[-1])
        merges, elders = _merge(*_spanning_forest(*edges, basins, len(births)), len(births))
        return cls(graph, entries, basins, births, merges, elders)

    @property
    def deaths(self) -> np.ndarray:
        return np.maximum(self.merges, self.graph.lightest)

    @property
    def diagram(self) -> np.ndarray:
        """Birth and death of each bar, shape (bars, 2), oldest first."""
        bars = np.column_stack([self.births, self.deaths]).astype(np.float64)
        return bars[bars[:, 0] > bars[:, 1]]

    def subgraph(self, lifetime: float) -> Graph:
        """The union of the components of all bars but the oldest that live longer than λ = `lifetime`."""
        require_range("lifetime", lifetime, 0)
        chosen = self.births.astype(np.float64) - self.deaths > lifetime
        chosen[:1] = False
        floors = _floors(chosen, self.merges, self.elders)
        return self.graph.select(_above(self.graph.sources, self.graph.weights, self.basins, floors))


@njit(cache=True)
def _find_basins(
    sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, vertices: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    entries = np.zeros(vertices, np.float32)
    uphill = np.empty(vertices, np.int32)
    for edge in range(len(weights)):
        # Unsigned indices spare numba's test for negative ones.
        source, target, weight = np.uint32(sources[edge]), np.uint32(targets[edge]), weights[edge]
        if weight > entries[source]:
            entries[source], uphill[source] = weight, target
        if weight > entries[target]:
            entries[target], uphill[target] = weight, source
    present = np.flatnonzero(entries)
    for vertex in present:
        if entries[uphill[vertex]] == entries[vertex] and uphill[vertex] > vertex:
            uphill[vertex] = vertex
    peaks = present[uphill[present] == present]
    peaks = peaks[np.argsort(-entries[peaks], kind="mergesort")]
    basins = np.zeros(vertices, np.uint32)
    for basin, peak in enumerate(peaks):
        basins[peak] = basin
    for vertex in present:
        basins[vertex] = basins[_root(uphill, vertex)]
    return entries, basins, entries[peaks]


@njit(cache=True)
def _root(parents: np.ndarray, member: int) -> int:
    while parents[member] != member:
        parents[member] = parents[parents[member]]
        member = parents[member]
    return member


@njit(cache=True)
def _spanning_forest(
    sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, basins: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """A heaviest spanning forest of the basins, as pairs of basins and their weights."""
    pairs, strengths = np.empty((count, 2), np.int64), np.empty(count, np.float32)
    found = 0
    parents = np.arange(count)
    trees = basins.copy()
    present = np.flatnonzero(basins)
    crossing = np.arange(len(weights), dtype=np.uint32)
    while len(crossing):
        best, exits = np.zeros(count, np.float32), np.zeros(count, np.uint32)
        remaining = 0
        for edge in crossing:
            here, there = trees[np.uint32(sources[edge])], trees[np.uint32(targets[edge])]
            crossing[np.uint64(remaining)] = edge
            remaining += here != there
            weight = weights[edge] * np.float32(here != there)
            if weight > best[here]:
                best[here], exits[here] = weight, edge
            if weight > best[there]:
                best[there], exits[there] = weight, edge
        crossing = crossing[:remaining]
        for tree in np.flatnonzero(best):
            one, other = np.int64(basins[sources[exits[tree]]]), np.int64(basins[targets[exits[tree]]])
            if _unite(parents, one, other)[0] >= 0:
                pairs[found, 0], pairs[found, 1], strengths[found] = one, other, best[tree]
                found += 1
        for vertex in present:
            trees[vertex] = _root(parents, np.int64(trees[vertex]))
    return pairs[:found], strengths[:found]


@njit(cache=True)
def _unite(parents: np.ndarray, one: int, other: int) -> tuple[int, int]:
    """Hang the younger root under the older. Returns (younger, older), or (-1, -1) if they are the same."""
    one, other = _root(parents, one), _root(parents, other)
    if one == other:
        return -1, -1
    parents[max(one, other)] = min(one, other)
    return max(one, other), min(one, other)


@njit(cache=True)
def _merge(pairs: np.ndarray, strengths: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    merges, elders, parents = np.zeros(count, np.float32), np.arange(count), np.arange(count)
    for link in np.argsort(-strengths, kind="mergesort"):
        younger, older = _unite(parents, pairs[link, 0], pairs[link, 1])
        merges[younger], elders[younger] = strengths[link], older
    return merges, elders


@njit(cache=True)
def _floors(chosen: np.ndarray, merges: np.ndarray, elders: np.ndarray) -> np.ndarray:
    """For each basin, the lowest death of a chosen bar whose component holds it, or infinity."""
    floors = np.full(len(chosen), np.inf, np.float32)
    for basin in range(len(chosen)):
        if merges[basin] > floors[elders[basin]]:
            floors[basin] = floors[elders[basin]]
        elif chosen[basin]:
            floors[basin] = merges[basin]
    return floors


@njit(cache=True)
def _above(sources: np.ndarray, weights: np.ndarray, basins: np.ndarray, floors: np.ndarray) -> np.ndarray:
    kept = np.empty(len(weights), np.bool_)
    for edge in range(len(weights)):
        kept[edge] = weights[edge] > floors[basins[np.uint32(sources[edge])]]
    return kept
