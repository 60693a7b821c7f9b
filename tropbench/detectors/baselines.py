"""Detectors that use no topology. A topological one is worth its cost only where it beats these."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from tropbench.detectors.base import Batch, Detector, State
from tropbench.errors import require_range


@dataclass(frozen=True)
class LogitMargin(Detector):
    """Flags an image that lies close to the decision boundary."""

    name = "logit_margin"

    def score(self, state: State, batch: Batch) -> np.ndarray:
        return -batch.margins


@dataclass(frozen=True)
class FeatureSqueezing(Detector):
    """The L1 distance between the class probabilities of an image and of its copy with fewer bits."""

    name = "feature_squeezing"
    bits: int = 1

    def __post_init__(self) -> None:
        require_range("bits", self.bits, 1, 8)

    def score(self, state: State, batch: Batch) -> np.ndarray:
        levels = 2**self.bits - 1
        squeezed = [activity.logits for activity in batch.network.run((levels * batch.images).round() / levels)]
        before, after = softmax(np.array([batch.logits, squeezed], np.float64), axis=2)
        return np.abs(before - after).sum(1)


@dataclass(frozen=True)
class NonzeroPixels(Detector):
    """Flags an image with few black pixels."""

    name = "nonzero_pixels"

    def score(self, state: State, batch: Batch) -> np.ndarray:
        return batch.images.flatten(1).count_nonzero(1).numpy()
