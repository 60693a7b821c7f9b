"""What a detector is shown, and what it must provide."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tropbench.detectors.denoiser import train_denoiser
from tropbench.errors import require
from tropbench.progress import Progress, silent
from tropbench.settings import Choice
from tropbench.topology import Network, Persistence, Rho

State = dict[str, np.ndarray]
"""What a detector learnt. It is saved as it is, so it holds arrays of numbers only."""

MIN_PER_CLASS = 3
_IMAGES_PER_BATCH, _EDGES_PER_BATCH = 64, 2**23


@dataclass(frozen=True)
class Batch:
    """Images, and what they do to the network."""

    network: Network
    images: Tensor
    logits: np.ndarray
    persistences: list[Persistence]
    """Empty if no detector needs them."""
    features: np.ndarray
    """What enters the last layer."""

    @property
    def predictions(self) -> np.ndarray:
        return self.logits.argmax(1)

    @property
    def margins(self) -> np.ndarray:
        return lead(self.logits, self.predictions)


def lead(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """By how much each row's value for its class exceeds the best of its others."""
    is_own = classes[:, None] == np.arange(values.shape[1])
    return values[is_own] - np.where(is_own, -np.inf, values).max(1)


def observe(network: Network, images: Tensor, rho: Rho, with_graphs: bool = True) -> Iterator[Batch]:
    """Batches end early where graphs are large, so memory depends on neither the count of images nor ρ."""
    rho_by_layer = network.rho_by_layer(rho)
    outputs, persistences, edges = [], [], 0
    for done, activity in enumerate(network.run(images), 1):
        outputs.append((activity.logits, activity.inputs[-1].copy()))
        edges += network.bounds[-1]
        if with_graphs:
            persistences.append(Persistence.of(network.graph(activity, rho_by_layer)))
            edges += len(persistences[-1].graph)
        if len(outputs) == _IMAGES_PER_BATCH or edges >= _EDGES_PER_BATCH or done == len(images):
            logits, features = map(np.stack, zip(*outputs, strict=True))
            yield Batch(
                network, images[done - len(logits) : done].detach().cpu().float(), logits, persistences, features
            )
            outputs, persistences, edges = [], [], 0


@dataclass(frozen=True)
class Clean:
    """The clean images that detectors are fitted on."""

    network: Network
    images: Tensor
    labels: np.ndarray
    rho: Rho
    seed: int = 0
    progress: Progress = silent

    def __post_init__(self) -> None:
        self.network.require_images(self.images)
        require(
            self.labels.shape == (len(self.images),), f"there must be one label for each of {len(self.images)} images"
        )
        classes = self.network.classes
        require(np.isin(self.labels, range(classes)).all(), f"labels must lie in 0..{classes - 1}, the model's classes")
        counts = np.bincount(self.labels, minlength=classes)
        require(
            counts.min() >= MIN_PER_CLASS,
            f"too few clean images to fit: class {counts.argmin()} has {counts.min()}, and each needs {MIN_PER_CLASS}",
        )

    def persistences(self, images: Tensor | None = None) -> Iterator[Persistence]:
        """Of the clean images, or of others made from them."""
        images, done = self.images if images is None else images, 0
        for batch in observe(self.network, images, self.rho):
            yield from batch.persistences
            done += len(batch.images)
            self.progress("Fitting", done, len(images))

    @cached_property
    def denoiser(self) -> Callable[[int], State]:
        """From a number of steps to the weights after that much training. Detectors share them."""
        return cache(partial(train_denoiser, self.images, seed=self.seed, progress=self.progress))

    @cached_property
    def scale(self) -> float:
        """The median weight of a clean image's edges: the unit of λ, which then scales with the network."""
        sample = self.images[torch.linspace(0, len(self.images) - 1, min(100, len(self.images))).long()]
        return float(
            np.mean([np.median(each.graph.weights) if len(each.graph) else 0 for each in self.persistences(sample)])
        )


@dataclass(frozen=True)
class Detector(Choice):
    """The options of `detector=`. An image is flagged when its score exceeds the threshold."""

    needs_graphs: ClassVar[bool] = True

    def fit(self, clean: Clean) -> State:
        return {}

    def score(self, state: State, batch: Batch) -> np.ndarray:
        """One finite number for each image; the higher, the more suspicious."""
        raise NotImplementedError

    def differentiable_score(self, state: State, network: Network, images: Tensor) -> Tensor | None:
        """The same scores with their gradients, if they have any. The attacker who knows the detector follows them."""
        return None

    def threshold(self, clean_scores: np.ndarray, false_positive_rate: float) -> float:
        """From the scores of clean images that `fit` has not seen.

        A further clean image exceeds the k-th highest of n scores with a probability of at most k / (n + 1).
        """
        rank = max(1, int(false_positive_rate * (len(clean_scores) + 1)))
        return float(np.sort(clean_scores)[-rank])
