"""The graph that an image induces: a vertex for each neuron, and edges that weigh |activation x weight|."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

from tropbench.errors import InputError, require
from tropbench.models.graph import unreadable
from tropbench.topology.chain import Chain, Link
from tropbench.topology.edges import Edges
from tropbench.topology.layers import READERS, Layer

Rho = float | Sequence[float]
"""The share of each layer's non-zero edges that is dropped, lightest first: one for all, or one per layer."""

RHO = 0.99
MAX_NEURONS = 50_000_000
_NEURONS_PER_BATCH = 2**22


def require_rho(rho: Rho) -> None:
    for value in np.atleast_1d(rho).tolist():
        if not 0 <= value < 1:
            raise InputError(f"rho must be at least 0 and below 1, got {value}")


@dataclass(frozen=True)
class Graph:
    """Edges are in order of layer. Level i has vertices bounds[i] to bounds[i + 1]; level 0 is the pixels."""

    sources: np.ndarray
    targets: np.ndarray
    signals: np.ndarray
    """The weights before their signs are dropped."""
    bounds: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.signals)

    @cached_property
    def weights(self) -> np.ndarray:
        return np.abs(self.signals)

    @cached_property
    def lightest(self) -> np.float32:
        return self.weights.min(initial=np.inf)

    @property
    def vertices(self) -> np.ndarray:
        present = np.zeros(self.bounds[-1], bool)
        present[self.sources] = present[self.targets] = True
        return np.flatnonzero(present)

    def select(self, edges: np.ndarray | slice) -> "Graph":
        return Graph(self.sources[edges], self.targets[edges], self.signals[edges], self.bounds)

    def layer(self, index: int) -> "Graph":
        """The edges from level `index` to the next."""
        start, stop = np.searchsorted(self.sources, np.array(self.bounds[index : index + 2], np.int32))
        return self.select(slice(start, stop))


@dataclass(frozen=True)
class Activity:
    """What one image does to a network."""

    inputs: list[np.ndarray]
    """What enters each layer, flattened."""
    image: np.ndarray
    logits: np.ndarray


class Network:
    """A model read as a chain of layers, for images of one shape. The model itself is left untouched."""

    def __init__(self, model: nn.Module, image_shape: Sequence[int]) -> None:
        self.image_shape = tuple(image_shape)
        probe = torch.rand(3, *image_shape, generator=torch.Generator().manual_seed(0))
        probe[0], probe[1] = 0, 1
        self._chain = Chain(model, probe)
        links = self._chain.links
        self.shapes = [self.image_shape, *(tuple(link.call.output.shape[1:]) for link in links)]
        self.bounds = tuple(np.cumsum([0, *(np.prod(shape) for shape in self.shapes)]).tolist())
        require(self.bounds[-1] <= MAX_NEURONS, f"the model has more than {MAX_NEURONS:,} neurons")
        self._gains = _gains(links[0], probe)
        self._layers = [_read(link) for link in links]

    @property
    def classes(self) -> int:
        return self.bounds[-1] - self.bounds[-2]

    def rho_by_layer(self, rho: Rho) -> list[float]:
        require_rho(rho)
        values, layers = np.array(rho, float, ndmin=1).tolist(), len(self._layers)
        require(len(values) in (1, layers), f"rho must have 1 value or {layers}, one per layer, got {len(values)}")
        return values * (layers // len(values))

    def run(self, images: Tensor) -> Iterator[Activity]:
        """Holds one batch at a time, however many images there are."""
        self.require_images(images)
        for batch in images.split(min(128, 1 + _NEURONS_PER_BATCH // self.bounds[-1])) if len(images) else ():
            batch = batch.detach().cpu().float()
            with torch.no_grad():
                inputs, logits = self._chain(batch)
            arrays = [tensor.flatten(1).contiguous().numpy() for tensor in (*inputs, logits)]
            require(all(np.isfinite(array).all() for array in arrays), "the model's activations are not finite")
            for image, *rows in zip(batch.numpy(), *arrays, strict=True):
                yield Activity(rows[:-1], image, rows[-1])

    def graph(self, activity: Activity, rho_by_layer: list[float]) -> Graph:
        # Standardisation is folded into the first layer, so that a black pixel has no edges.
        carried = [activity.image.ravel() * self._gains, *activity.inputs[1:]]
        by_layer = zip(self._layers, activity.inputs, carried, rho_by_layer, strict=True)
        return self._join([layer(inputs, values, share) for layer, inputs, values, share in by_layer])

    def graphs(self, images: Tensor, rho: Rho = RHO) -> Iterator[Graph]:
        by_layer = self.rho_by_layer(rho)
        return (self.graph(activity, by_layer) for activity in self.run(images))

    def require_images(self, images: Tensor) -> None:
        found = tuple(images.shape[1:])
        require(found == self.image_shape, f"images must have shape {self.image_shape}, got {found}")
        if len(images):
            low, high = float(images.detach().min()), float(images.detach().max())
            require(low >= 0 and high <= 1, f"images must lie in [0, 1], got values from {low:g} to {high:g}")

    def _join(self, layers: list[Edges]) -> Graph:
        sources, targets, signals = zip(*layers, strict=True)
        graph = Graph(np.concatenate(sources), np.concatenate(targets), np.concatenate(signals), self.bounds)
        _renumber(
            graph.sources,
            graph.targets,
            np.array([list(map(len, signals)), self.bounds[:-2], self.bounds[1:-1]]),
        )
        return graph


@njit(cache=True)
def _renumber(sources: np.ndarray, targets: np.ndarray, layers: np.ndarray) -> None:
    """`layers` has a column for each: its number of edges, its first source vertex and its first target."""
    for count, first_source, first_target in layers.T:
        for edge in range(count):
            sources[edge] += first_source
            targets[edge] += first_target
        sources, targets = sources[count:], targets[count:]


def _read(link: Link) -> Layer:
    try:
        return READERS[link.operation](link.call)
    except InputError as error:
        raise unreadable(link.name, str(error)) from None


def _gains(first: Link, probe: Tensor) -> np.ndarray:
    """The factor by which each pixel is scaled on its way to the first layer."""
    black, white, noise = first.call.input.flatten(1)
    gains = white - black
    if not torch.allclose(noise, black + gains * probe[2].flatten(), atol=1e-4 * float(gains.abs().max())):
        raise unreadable(first.name, "the pixels may only be shifted and scaled before it")
    return gains.numpy()
