"""The graph that an image induces: a vertex for each neuron, and edges that weigh |activation x weight|."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from tropbench.errors import InputError, require
from tropbench.execution.compiled import compiled
from tropbench.models.graph import unreadable
from tropbench.topology.edges import Edges
from tropbench.topology.layers import READERS, Layer
from tropbench.topology.wiring import Link, Wiring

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

    def select(self, edges: np.ndarray | slice) -> Graph:
        return Graph(self.sources[edges], self.targets[edges], self.signals[edges], self.bounds)

    def layer(self, index: int) -> Graph:
        """The edges into level `index` + 1. Without skip connections, they all come from level `index`."""
        start, stop = np.searchsorted(self.targets, np.array(self.bounds[index + 1 : index + 3], np.int32))
        return self.select(slice(start, stop))


@dataclass(frozen=True)
class Activity:
    """What one image does to a network."""

    inputs: list[np.ndarray]
    """What enters each layer, flattened."""
    image: np.ndarray
    logits: np.ndarray


class Network:
    """A model read as layers of neurons, for images of one shape. The model itself is left untouched."""

    def __init__(self, model: nn.Module, image_shape: Sequence[int]) -> None:
        self.image_shape = tuple(image_shape)
        probe = torch.rand(3, *image_shape, generator=torch.Generator().manual_seed(0))
        probe[0], probe[1] = 0, 1
        self._wiring = Wiring(model, probe)
        links = self._wiring.links
        self.shapes = [self.image_shape, *(tuple(link.call.output.shape[1:]) for link in links)]
        self.bounds = tuple(np.cumsum([0, *(np.prod(shape) for shape in self.shapes)]).tolist())
        require(self.bounds[-1] <= MAX_NEURONS, f"the model has more than {MAX_NEURONS:,} neurons")
        self._feeds = [_Feed(link, probe) for link in links]
        self._layers = [_read(link) for link in links]

    @property
    def classes(self) -> int:
        return self.bounds[-1] - self.bounds[-2]

    def rho_by_layer(self, rho: Rho) -> list[float]:
        require_rho(rho)
        values, layers = np.array(rho, float, ndmin=1).tolist(), len(self._layers)
        require(len(values) in (1, layers), f"rho must have 1 value or {layers}, one per layer, got {len(values)}")
        return values * (layers // len(values))

    @property
    def rows(self) -> int:
        """How many images one pass may take."""
        return min(128, 1 + _NEURONS_PER_BATCH // self.bounds[-1])

    def logits(self, images: Tensor) -> Tensor:
        """One pass on the CPU, which is differentiable in the images."""
        return self._wiring(images)[1]

    def run(self, images: Tensor) -> Iterator[Activity]:
        """Holds one batch at a time, however many images there are."""
        self.require_images(images)
        for batch in images.split(self.rows) if len(images) else ():
            batch = batch.detach().cpu().float()
            with torch.no_grad():
                inputs, logits = self._wiring(batch)
            arrays = [tensor.flatten(1).contiguous().numpy() for tensor in (*inputs, logits)]
            require(all(np.isfinite(array).all() for array in arrays), "the model's activations are not finite")
            for image, *rows in zip(batch.numpy(), *arrays, strict=True):
                yield Activity(rows[:-1], image, rows[-1])

    def graph(self, activity: Activity, rho_by_layer: list[float]) -> Graph:
        by_layer = zip(self._layers, self._feeds, activity.inputs, rho_by_layer, strict=True)
        return self._join(
            [layer(inputs, feed.carried(inputs, activity.image), rho) for layer, feed, inputs, rho in by_layer]
        )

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
        numbered = [
            feed.vertices[own] if feed.first is None else own for feed, own in zip(self._feeds, sources, strict=True)
        ]
        graph = Graph(np.concatenate(numbered), np.concatenate(targets), np.concatenate(signals), self.bounds)
        _renumber(
            graph.sources,
            graph.targets,
            np.array([list(map(len, signals)), [feed.first or 0 for feed in self._feeds], self.bounds[1:-1]]),
        )
        return graph


@compiled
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


class _Feed:
    """Where a layer's input comes from. Standardisation is folded into the layer, so a black pixel has no edges."""

    def __init__(self, link: Link, probe: Tensor) -> None:
        self.vertices = link.vertices.int().numpy()
        self.first = None if (np.diff(self.vertices) != 1).any() else int(self.vertices[0])
        """The first vertex, if all follow it in order."""
        self.places = np.flatnonzero(self.vertices < probe[0].numel())
        """Of the pixels among the input."""
        self.pixels = self.vertices[self.places].astype(np.int64)
        black, white, noise = link.call.input.flatten(1).numpy()[:, self.places]
        self.gains = white - black
        expected = black + self.gains * probe[2].numpy().take(self.pixels)
        if not np.allclose(noise, expected, atol=1e-4 * np.abs(self.gains).max(initial=0)):
            raise unreadable(link.name, "the pixels may only be shifted and scaled before it")

    def carried(self, inputs: np.ndarray, image: np.ndarray) -> np.ndarray:
        if len(self.places):
            inputs = inputs.copy()
            inputs[self.places] = self.gains * image.take(self.pixels)
        return inputs
