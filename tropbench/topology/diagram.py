"""Diagrams of images, and the distances between diagrams. A diagram is a (bars, 2) array of birth, death."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from tropbench.errors import require
from tropbench.topology.graph import RHO, Graph, Network, Rho, require_rho
from tropbench.topology.persistence import Persistence


def diagrams(model: nn.Module, images: Tensor, *, rho: Rho = RHO, dimension: int = 0) -> list[np.ndarray]:
    """The H0 diagram of each image's induced graph, or with `dimension=1` the H1 diagram. Birth > death.

    `images` has shape (n, channels, height, width) and lies in [0, 1].
    """
    require_rho(rho)
    require(dimension in (0, 1), f"dimension must be 0 or 1, got {dimension}")
    images = torch.as_tensor(images)
    require(images.ndim > 1, f"images must be a batch, got shape {tuple(images.shape)}")
    graphs = Network(model, images.shape[1:]).graphs(images, rho)
    return [h1_diagram(graph) if dimension else Persistence.of(graph).diagram for graph in graphs]


def h1_diagram(graph: Graph) -> np.ndarray:
    """A graph has no faces to fill a cycle, so every bar dies at the lightest weight."""
    import gudhi

    tree = gudhi.SimplexTree()
    tree.insert_batch(np.stack([graph.sources, graph.targets]), -graph.weights.astype(np.float64))
    tree.compute_persistence(persistence_dim_max=True)
    births = np.sort(-tree.persistence_intervals_in_dimension(1).reshape(-1, 2)[:, 0])[::-1]
    births = births[births > graph.lightest]
    return np.column_stack([births, np.full_like(births, graph.lightest)])


def longest_bars(diagram: np.ndarray, count: int) -> np.ndarray:
    """Always `count` rows: a shorter diagram is padded with points on the diagonal, which count for nothing."""
    padded = np.concatenate([diagram, np.zeros((count, 2))])
    return padded[np.argsort(-np.abs(padded[:, 1] - padded[:, 0]), kind="stable")[:count]]


def wasserstein(one: np.ndarray, other: np.ndarray, order: float = 1.0) -> float:
    """The Wasserstein distance, within 1%, with the maximum norm between points.

    Like `bottleneck`, it takes two diagrams with birth > death, as ours, or two with birth < death, as gudhi's.
    """
    from gudhi import hera

    require(1 <= order < np.inf, f"order must be at least 1 and finite, got {order}")
    pair = _upright(one, other)
    # hera never settles where only the endless bars differ, so those are matched apart.
    parts = ([bars[np.isinf(bars).any(1) == endless] for bars in pair] for endless in (False, True))
    costs = [hera.wasserstein_distance(*part, order=order, internal_p=np.inf, delta=0.01) for part in parts]
    return math.fsum(cost**order for cost in costs) ** (1 / order)


def bottleneck(one: np.ndarray, other: np.ndarray) -> float:
    import gudhi

    return gudhi.bottleneck_distance(*_upright(one, other), 0)


def _upright(*diagrams: np.ndarray) -> list[np.ndarray]:
    """gudhi wants birth below death, and no points on the diagonal."""
    arrays = [np.asarray(each, np.float64) if np.size(each) else np.empty((0, 2)) for each in diagrams]
    require(all(each.ndim <= 2 and each.shape[-1] == 2 for each in arrays), "a diagram must have shape (bars, 2)")
    births, deaths = np.vstack(arrays).T
    require(not np.isnan([births, deaths]).any(), "a diagram holds NaN")
    falls = (births > deaths).any()
    require(
        not (falls and (births < deaths).any()),
        "the bars mix two conventions: birth > death, as in tropbench, and birth < death, as in gudhi and ripser",
    )
    return [(-bars if falls else bars)[bars[:, 0] != bars[:, 1]] for bars in map(np.atleast_2d, arrays)]
