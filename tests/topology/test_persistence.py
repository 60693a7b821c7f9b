import gudhi
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from tropbench.errors import InputError
from tropbench.topology import Graph, Persistence, bottleneck, h1_diagram, wasserstein

seeded = settings(derandomize=True, deadline=None, max_examples=150)
VERTICES = 14


def graph_of(edges):
    sources, targets = np.array(list(edges), np.int32).reshape(-1, 2).T
    return Graph(sources.copy(), targets.copy(), np.array(list(edges.values()), np.float32), (0, VERTICES))


def edges_of(graph):
    return set(zip(graph.sources.tolist(), graph.targets.tolist(), strict=True))


@st.composite
def weighted_edges(draw):
    """Few distinct weights make many ties."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    levels = draw(st.sampled_from([2, 4, 8, 1000]))
    pairs = np.sort(random.integers(VERTICES, size=(draw(st.integers(0, 24)), 2))).tolist()
    return {(u, v): int(random.integers(1, levels + 1)) for u, v in pairs if u != v}


def component(edges, vertex):
    reached = {vertex}
    while grown := {end for edge in edges if reached & set(edge) for end in edge} - reached:
        reached |= grown
    return reached


def brute_force_subgraph(edges, lifetime):
    """Straight from the definition: follow each vertex until its component holds an older one."""
    entry = {v: max(w for edge, w in edges.items() if v in edge) for edge in edges for v in edge}
    by_age = sorted(entry, key=lambda vertex: (-entry[vertex], vertex))
    union = set()
    for rank, vertex in list(enumerate(by_age))[1:]:
        joined = [
            level
            for level in edges.values()
            if component([edge for edge, w in edges.items() if w >= level], vertex) & set(by_age[:rank])
        ]
        if entry[vertex] - max(joined, default=min(edges.values())) > lifetime:
            heavier = [edge for edge, w in edges.items() if w > max(joined, default=0)]
            union |= {edge for edge in heavier if edge[0] in component(heavier, vertex)}
    return union


@seeded
@given(weighted_edges(), st.sampled_from([0, 1, 2, 200]))
def test_subgraph_matches_a_brute_force_search(edges, lifetime):
    assert edges_of(Persistence.of(graph_of(edges)).subgraph(lifetime)) == brute_force_subgraph(edges, lifetime)


@seeded
@given(weighted_edges())
def test_neither_the_order_nor_the_sign_of_edges_matters(edges):
    flipped = {edge: -weight for edge, weight in reversed(edges.items())}
    one, other = Persistence.of(graph_of(edges)), Persistence.of(graph_of(flipped))
    assert edges_of(one.subgraph(0)) == edges_of(other.subgraph(0))
    assert np.array_equal(one.diagram, other.diagram)


def gudhi_bars(graph):
    tree = gudhi.SimplexTree()
    for source, target, weight in zip(graph.sources, graph.targets, graph.weights, strict=True):
        tree.insert([source, target], -weight)
    bars = [(-birth, max(-death, graph.weights.min())) for _, (birth, death) in tree.persistence()]
    return sorted(bar for bar in bars if bar[0] > bar[1])


@seeded
@given(weighted_edges())
def test_bars_match_gudhi(edges):
    graph = graph_of(edges)
    assert sorted(map(tuple, Persistence.of(graph).diagram)) == gudhi_bars(graph)


@pytest.mark.parametrize("levels", [20, 10**6])
def test_bars_match_gudhi_on_a_graph_that_takes_many_rounds(levels):
    random = np.random.default_rng(0)
    sources, targets = np.unique(random.integers(1500, size=(2, 5000), dtype=np.int32), axis=1).copy()
    weights = random.integers(1, levels, len(sources)).astype(np.float32)
    graph = Graph(sources, targets + 1500, weights, (0, 1500, 3000))
    assert sorted(map(tuple, Persistence.of(graph).diagram)) == gudhi_bars(graph)


def test_a_worked_example():
    persistence = Persistence.of(graph_of({(0, 1): 9, (2, 3): 7, (3, 4): 5, (1, 2): 3, (5, 6): 4, (6, 7): 1}))
    assert persistence.diagram.tolist() == [[9, 1], [7, 3], [4, 1]]
    assert edges_of(persistence.subgraph(3)) == {(2, 3), (3, 4)}
    assert edges_of(persistence.subgraph(2.5)) == {(2, 3), (3, 4), (5, 6), (6, 7)}
    with pytest.raises(InputError, match="lifetime must be at least 0"):
        persistence.subgraph(-1)


def test_a_cycle_is_born_at_its_lightest_edge():
    square = {(0, 1): 9, (1, 2): 7, (2, 3): 8, (0, 3): 5, (3, 4): 2}
    assert h1_diagram(graph_of(square)).tolist() == [[5, 2]]
    assert h1_diagram(graph_of({})).shape == (0, 2)


@seeded
@given(weighted_edges(), weighted_edges())
def test_wasserstein_matches_an_optimal_assignment(first, second):
    one, other = (Persistence.of(graph_of(edges)).diagram for edges in (first, second))
    costs = np.zeros((len(one) + len(other),) * 2)
    costs[: len(one), : len(other)] = np.abs(one[:, None] - other).max(2)
    costs[: len(one), len(other) :] = (one[:, :1] - one[:, 1:]) / 2
    costs[len(one) :, : len(other)] = (other[:, 0] - other[:, 1]) / 2
    assert wasserstein(one, other) == pytest.approx(costs[linear_sum_assignment(costs)].sum(), rel=0.011)


def test_bottleneck_is_the_largest_move():
    assert bottleneck(np.array([[9, 1], [4, 3]]), np.array([[7, 1], [2, 2]])) == pytest.approx(2)
    assert bottleneck(np.array([[9, 1]]), np.empty((0, 2))) == pytest.approx(4)


@pytest.mark.parametrize("distance", [wasserstein, bottleneck])
def test_diagrams_may_follow_gudhis_convention_but_not_both(distance):
    assert distance([[0, 1]], [[0, 5]]) == distance([[1, 0]], [[5, 0]]) >= 2.5
    assert distance([[0, 1], [0, np.inf]], [[0, 1], [2, np.inf]]) == pytest.approx(2)
    for other in ([[5, 0]], [[0, np.nan]], [[0, 1, 2]]):
        with pytest.raises(ValueError, match=r"conventions|NaN|shape"):
            distance([[0, 1]], other)
