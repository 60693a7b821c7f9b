"""Floating-point shapes for pictures, in the chart that sets a point's last coordinate to 0."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations

import numpy as np

from tropbench.geometry.bisector import Bisector, Constraint
from tropbench.geometry.systems import System

_SLACK = 1e-9


def to_chart(point: Sequence[Fraction] | Sequence[float]) -> np.ndarray:
    return np.array([float(value - point[-1]) for value in point[:-1]])


def from_chart(points: np.ndarray) -> np.ndarray:
    return np.concatenate([points, np.zeros_like(points[..., :1])], axis=-1)


def fits_floats(bisector: Bisector) -> bool:
    """Whether floats hold the two points well enough to draw them where they are."""
    offset = max(bisector.origin) - min(bisector.origin)
    return 1e-30 < bisector.distance < 1e30 and offset < 10_000 * bisector.distance


def normalised(bisector: Bisector) -> Bisector:
    """The same shape, with its origin at 0 and its points at distance 1."""
    return Bisector([value / bisector.distance for value in bisector.difference])


def corners(bisector: Bisector, system: System, reach: float) -> np.ndarray:
    """The (vertices, dim - 1) corners of a piece, cut off at `reach` times the distance of the two points.

    It tries every choice of tight constraints, which is quick in the three or four coordinates of a picture.
    """
    i, j, *_ = system
    near = bisector.origin[j] - bisector.origin[i] - Fraction(reach) * bisector.distance
    equation = bisector.equation(system)
    opposite = Constraint({index: -factor for index, factor in equation.terms.items()}, "=", -equation.constant)
    # Read as ≥, the equation and its opposite are two inequalities like the others.
    constraints = [*bisector.inequalities(system), Constraint({j: 1, i: -1}, ">=", near), equation, opposite]
    matrix = np.array([[each.terms.get(index, 0) for index in range(bisector.dim - 1)] for each in constraints])
    constants = np.array([float(each.constant / bisector.distance) for each in constraints])

    tight = np.array(list(combinations(range(len(constraints)), bisector.dim - 1)))
    tight = tight[np.abs(np.linalg.det(matrix[tight])) > 0.5]
    crossings = np.linalg.solve(matrix[tight], constants[tight][..., None])[..., 0]
    vertices = crossings[(crossings @ matrix.T >= constants - _SLACK).all(axis=1)]
    _, distinct = np.unique(np.round(vertices / _SLACK), axis=0, return_index=True)
    return _in_order(vertices[distinct]) * float(bisector.distance)


def _in_order(vertices: np.ndarray) -> np.ndarray:
    """Sorted around their centre, so that those of a flat convex shape trace its outline."""
    centred = vertices - vertices.mean(axis=0)
    across, along, *_ = np.linalg.svd(centred)[2]
    return vertices[np.argsort(np.arctan2(centred @ along, centred @ across))]
