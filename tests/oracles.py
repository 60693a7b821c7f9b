"""Exact nearest adversarial points, from linear and quadratic programs that share no code with the attacks."""

import itertools

import numpy as np
from scipy.optimize import linprog, nnls


def distance_to_polytope(point, normals, bounds):
    """From `point` to {x in [0, 1]^n : normals @ x <= bounds}, by Lawson and Hanson's least-distance programming."""
    eye = np.eye(len(point))
    normals, bounds = (
        np.vstack([normals, eye, -eye]),
        np.concatenate([bounds, np.ones(len(point)), np.zeros(len(point))]),
    )
    system = np.vstack([-normals.T, normals @ point - bounds])
    last = np.eye(len(system))[-1]
    residual = system @ nnls(system, last, maxiter=10_000)[0] - last
    return np.linalg.norm(residual[:-1] / residual[-1]) if np.linalg.norm(residual) > 1e-7 else np.inf


def nearest_linear(weight, bias, point, label, target=None):
    if target is not None:
        others = np.arange(len(bias)) != target
        return distance_to_polytope(point, weight[others] - weight[target], bias[target] - bias[others])
    rivals = [rival for rival in range(len(bias)) if rival != label]
    return min(
        distance_to_polytope(point, weight[[label]] - weight[rival], bias[rival] - bias[[label]]) for rival in rivals
    )


def nearest_tropical(centres, point, label, kappa=0.0):
    """One program for each rival class and each pair of coordinates that may attain the distance to `label`."""
    eye = np.eye(len(point))
    differences = np.array([eye[i] - eye[j] for i, j in itertools.permutations(range(len(point)), 2)])
    return min(
        distance_to_polytope(point, differences - facet, differences @ centres[rival] - facet @ centres[label] - kappa)
        for rival in range(len(centres))
        if rival != label
        for facet in differences
    )


def nearest_linear_by_lp(weight, bias, point, label, order):
    """In L1 or L∞. The variables are the change, and a bound on each pixel's size: one for all in L∞."""
    eye = np.eye(len(point))
    bounded = eye if order == 1 else np.ones((len(point), 1))
    costs, limits = np.r_[0 * point, np.ones(bounded.shape[1])], [*zip(-point, 1 - point, strict=True)]
    best = np.inf
    for rival in set(range(len(bias))) - {label}:
        normal = weight[label] - weight[rival]
        rows = np.block([[eye, -bounded], [-eye, -bounded], [normal, np.zeros(bounded.shape[1])]])
        ends = np.r_[np.zeros(2 * len(point)), bias[rival] - bias[label] - normal @ point]
        found = linprog(costs, rows, ends, bounds=limits + [(0, None)] * bounded.shape[1])
        best = min(best, found.fun if found.success else np.inf)
    return best
