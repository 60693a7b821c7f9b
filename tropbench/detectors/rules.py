"""The homology paper's four rules, and the Wasserstein distance to clean diagrams."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from tropbench.detectors.base import Batch, Clean, Detector, State, lead
from tropbench.errors import require_range
from tropbench.topology import Graph, Persistence, longest_bars, wasserstein


@dataclass(frozen=True)
class _SubgraphRule(Detector):
    lifetime: float | None = None
    """λ, in the units of the edge weights. By default it follows from `relative_lifetime`."""
    relative_lifetime: float = 2.0
    """λ as a multiple of the median weight of a clean image's edges."""

    def __post_init__(self) -> None:
        require_range("lifetime", self.lifetime or 0, 0)
        require_range("relative_lifetime", self.relative_lifetime, 0)

    def fit(self, clean: Clean) -> State:
        return {"lifetime": np.array(self.relative_lifetime * clean.scale if self.lifetime is None else self.lifetime)}

    def subgraphs(self, state: State, batch: Batch) -> list[Graph]:
        return [persistence.subgraph(float(state["lifetime"])) for persistence in batch.persistences]


@dataclass(frozen=True)
class _SignatureRule(_SubgraphRule):
    """A class's signature ranks neurons by how often they recur in its clean images' persistent subgraphs."""

    def fit(self, clean: Clean) -> State:
        state = super().fit(clean)
        recurrences = np.zeros((clean.network.classes, clean.network.bounds[-2]), np.float32)
        for label, persistence in zip(clean.labels, clean.persistences(), strict=True):
            recurrences[label, _inner_vertices(persistence.subgraph(float(state["lifetime"])))] += 1
        signatures = np.zeros_like(recurrences)
        for signature, counts in zip(signatures, recurrences, strict=True):
            size = np.count_nonzero(counts)
            signature[np.argsort(-counts, kind="stable")[:size]] = np.arange(size, 0, -1) / size
        return state | {"signatures": signatures}

    def similarities(self, state: State, batch: Batch) -> np.ndarray:
        """Shape (images, classes)."""
        return np.stack([state["signatures"][:, _inner_vertices(each)].sum(1) for each in self.subgraphs(state, batch)])


def _inner_vertices(graph: Graph) -> np.ndarray:
    vertices = graph.vertices
    return vertices[vertices < graph.bounds[-2]]


def _one_deviation_above(scores: np.ndarray) -> float:
    return float(scores.mean() + scores.std())


@dataclass(frozen=True)
class MaxNode(_SignatureRule):
    """Flags an image whose most similar signature is not its predicted class's."""

    name = "max_node"
    relative_lifetime: float = 0.1

    def score(self, state: State, batch: Batch) -> np.ndarray:
        return -lead(self.similarities(state, batch), batch.predictions)

    def threshold(self, clean_scores: np.ndarray, false_positive_rate: float) -> float:
        return 0.0


@dataclass(frozen=True)
class AverageNode(_SignatureRule):
    """Flags an image that is unusually similar to all signatures."""

    name = "average_node"

    def score(self, state: State, batch: Batch) -> np.ndarray:
        return self.similarities(state, batch).mean(1)

    def threshold(self, clean_scores: np.ndarray, false_positive_rate: float) -> float:
        return _one_deviation_above(clean_scores)


@dataclass(frozen=True)
class EdgeCount(_SubgraphRule):
    """Flags an image whose persistent subgraph has more edges than the clean median plus a high percentile."""

    name = "edge_count"
    percentile: float = 90.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("percentile", self.percentile, 0, 100)

    def score(self, state: State, batch: Batch) -> np.ndarray:
        return np.array([len(subgraph) for subgraph in self.subgraphs(state, batch)])

    def threshold(self, clean_scores: np.ndarray, false_positive_rate: float) -> float:
        return float(np.percentile(clean_scores, [50, self.percentile]).sum())


@dataclass(frozen=True)
class EdgeWeight(_SubgraphRule):
    """Flags an image whose persistent subgraph has unusually light edges. An empty one weighs 0."""

    name = "edge_weight"

    def score(self, state: State, batch: Batch) -> np.ndarray:
        return -np.array([each.weights.mean() if len(each) else 0 for each in self.subgraphs(state, batch)])

    def threshold(self, clean_scores: np.ndarray, false_positive_rate: float) -> float:
        return _one_deviation_above(clean_scores)


@dataclass(frozen=True)
class Wasserstein(Detector):
    """The mean Wasserstein distance to clean diagrams of the predicted class."""

    name = "wasserstein"
    references: int = 5
    """Clean diagrams for each class."""
    bars: int = 20
    """Only a diagram's longest bars count, because the cost grows faster than their number."""

    def __post_init__(self) -> None:
        require_range("references", self.references, 1, 1000)
        require_range("bars", self.bars, 1, 10_000)

    def fit(self, clean: Clean) -> State:
        by_class = (np.flatnonzero(clean.labels == label) for label in range(clean.network.classes))
        chosen = np.concatenate([rows[: self.references] for rows in by_class])
        diagrams = [self._longest(persistence) for persistence in clean.persistences(clean.images[chosen])]
        return {"diagrams": np.stack(diagrams), "labels": clean.labels[chosen]}

    def score(self, state: State, batch: Batch) -> np.ndarray:
        def mean_distance(diagram: np.ndarray, label: int) -> float:
            return float(np.mean([wasserstein(diagram, each) for each in state["diagrams"][state["labels"] == label]]))

        # gudhi lets go of the interpreter's lock.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return np.array(list(pool.map(mean_distance, map(self._longest, batch.persistences), batch.predictions)))

    def _longest(self, persistence: Persistence) -> np.ndarray:
        return longest_bars(persistence.diagram, self.bars)
