"""The tropical distance of arrays, along their last axis."""

import numpy as np


def tropical_distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.ptp(x - y, axis=-1)


def distance_gradient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """With respect to x: 1 where x - y is largest and -1 where it is smallest. Ties go to the first."""
    difference = x - y
    index = np.arange(difference.shape[-1])
    largest, smallest = difference.argmax(axis=-1, keepdims=True), difference.argmin(axis=-1, keepdims=True)
    return (index == largest).astype(float) - (index == smallest)
