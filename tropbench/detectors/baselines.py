"""Detectors that use no topology. A topological one is worth its cost only where it beats these."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from tropbench.detectors.base import Batch, Clean, Detector, State, observe
from tropbench.errors import require_range

_SHRINKAGE = 0.01
"""This share of the mean variance is added to every direction."""


@dataclass(frozen=True)
class LogitMargin(Detector):
    """Flags an image that lies close to the decision boundary."""

    name = "logit_margin"
    needs_graphs = False

    def score(self, state: State, batch: Batch) -> np.ndarray:
        return -batch.margins


@dataclass(frozen=True)
class FeatureSqueezing(Detector):
    """The L1 distance between the class probabilities of an image and of its copy with fewer bits."""

    name = "feature_squeezing"
    needs_graphs = False
    bits: int = 1

    def __post_init__(self) -> None:
        require_range("bits", self.bits, 1, 8)

    def score(self, state: State, batch: Batch) -> np.ndarray:
        levels = 2**self.bits - 1
        squeezed = [activity.logits for activity in batch.network.run((levels * batch.images).round() / levels)]
        before, after = softmax(np.array([batch.logits, squeezed], np.float64), axis=2)
        return np.abs(before - after).sum(1)


@dataclass(frozen=True)
class Mahalanobis(Detector):
    """How far the last features lie from the nearest class's mean, under one covariance for all (Lee et al., 2018)."""

    name = "mahalanobis"
    needs_graphs = False

    def fit(self, clean: Clean) -> State:
        features = np.concatenate([batch.features for batch in observe(clean.network, clean.images, clean.rho, False)])
        means = np.stack([features[clean.labels == label].mean(0) for label in range(clean.network.classes)])
        # The covariance by its axes, since there may be far more features than images.
        _, spreads, axes = np.linalg.svd((features - means[clean.labels]) / len(features) ** 0.5, full_matrices=False)
        floor = _SHRINKAGE * (spreads**2).sum() / features.shape[1] + 1e-20
        return {"means": means, "axes": axes, "explained": spreads**2 / (spreads**2 + floor), "floor": np.array(floor)}

    def score(self, state: State, batch: Batch) -> np.ndarray:
        features, means = batch.features.astype(np.float64), state["means"].astype(np.float64)
        axes = state["axes"].T * np.sqrt(state["explained"])
        squares = cdist(features, means, "sqeuclidean") - cdist(features @ axes, means @ axes, "sqeuclidean")
        return np.sqrt(squares.min(1).clip(min=0) / state["floor"])


@dataclass(frozen=True)
class NonzeroPixels(Detector):
    """Flags an image with few black pixels."""

    name = "nonzero_pixels"
    needs_graphs = False

    def score(self, state: State, batch: Batch) -> np.ndarray:
        return batch.images.flatten(1).count_nonzero(1).numpy()
