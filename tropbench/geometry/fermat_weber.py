"""Tropical Fermat-Weber points: where the summed distance to a set of points is least."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from tropbench.geometry.distance import tropical_distance


def summed_distance(points: np.ndarray, centre: np.ndarray) -> float:
    return float(tropical_distance(points, centre).sum())


def fermat_weber_point(points: np.ndarray) -> np.ndarray:
    """One optimum, of what may be many, for points of shape (count, dim).

    The linear program's variables are w, and for each point x a top and a bottom with
    bottom ≤ x - w ≤ top in every coordinate. It minimises the sum of top - bottom.
    """
    count, dim = points.shape
    mean = points.mean(axis=0)
    # The solver's tolerances are absolute, so the points are moved into the unit ball around 0.
    scale = float(tropical_distance(points, mean).max()) or 1.0
    moved = (points - mean).ravel() / scale
    of_coordinate = sparse.kron(np.ones((count, 1)), sparse.eye_array(dim), format="csr")
    of_point = sparse.kron(sparse.eye_array(count), np.ones((dim, 1)), format="csr")
    result = linprog(
        np.repeat([0, 1, -1], [dim, count, count]),
        A_ub=sparse.block_array([[-of_coordinate, -of_point, None], [of_coordinate, None, of_point]]),
        b_ub=np.concatenate([-moved, moved]),
        # Adding a constant to w changes no distance, so its first coordinate is fixed.
        bounds=[(0, 0)] + [(None, None)] * (dim - 1 + 2 * count),
        method="highs-ipm",
    )
    if not result.success:
        raise RuntimeError(f"the solver found no Fermat-Weber point: {result.message}")
    return mean + scale * result.x[:dim]
