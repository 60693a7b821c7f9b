"""Two small models of an attack on a tropical network: its gradient in the plane, and its oscillation."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from tropbench.geometry.chart import from_chart
from tropbench.geometry.distance import distance_gradient, tropical_distance

Penalty = Literal["L2", "tropical"]

START = (1.5, 1.0)
STEP_SIZE = 0.05
STEPS = 100
TAU_DECAY = 0.9
_SLOPES = np.array([2.0, -2.2])


def attack_gradient(
    x: np.ndarray, start: np.ndarray, centres: tuple[np.ndarray, np.ndarray], penalty: Penalty
) -> np.ndarray:
    """The gradient of penalty(x - start) + max(0, d(x, target) - d(x, source)), with all points in the chart.

    The source is the class centre nearer to the start, and the target is the other.
    """
    x, start = from_chart(x), from_chart(start)
    source, target = sorted(map(from_chart, centres), key=lambda centre: float(tropical_distance(start, centre)))
    if penalty == "L2":
        length = np.linalg.norm(x - start, axis=-1, keepdims=True)
        gradient = (x - start) / np.where(length > 0, length, 1)
    else:
        gradient = distance_gradient(x, start)
    not_fooled = tropical_distance(x, target) > tropical_distance(x, source)
    gradient += not_fooled[..., None] * (distance_gradient(x, target) - distance_gradient(x, source))
    return gradient[..., :-1]


def components(x: np.ndarray) -> np.ndarray:
    """h of the paper's equation 41, along the last axis. max(h) is least, and 0, at the origin."""
    return x[..., :1] ** 2 + x[..., 1:] * _SLOPES


def plain_descent() -> np.ndarray:
    """The path of gradient descent on max(h). Shape (STEPS + 1, 2)."""
    return _descend(lambda h: np.arange(len(h)) == h.argmax())


def altered_descent(tau: float) -> np.ndarray:
    """The path of descent on the sum of (h - τ)⁺. A positive τ shrinks until some component exceeds it."""

    def above_threshold(h: np.ndarray) -> np.ndarray:
        nonlocal tau
        while 0 < h.max() <= tau:
            tau *= TAU_DECAY
        return h > tau

    return _descend(above_threshold)


def turns(path: np.ndarray) -> int:
    """How often the second coordinate changes direction."""
    moves = np.diff(path[:, 1])
    return int((moves[1:] * moves[:-1] < 0).sum())


def _descend(counted: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Each step follows the summed gradients of the components that `counted` picks."""
    path = [np.array(START)]
    for _ in range(STEPS):
        x = path[-1]
        jacobian = np.column_stack([np.full(2, 2 * x[0]), _SLOPES])
        path.append(x - STEP_SIZE * counted(components(x)) @ jacobian)
    return np.array(path)
