"""Fermat-Weber points, the attack's gradient field, and descent on equation 41."""

from itertools import permutations

import numpy as np
import pytest
from scipy.optimize import linprog

from tropbench.geometry.descent import altered_descent, attack_gradient, components, plain_descent, turns
from tropbench.geometry.fermat_weber import fermat_weber_point, summed_distance


def optimum_over_all_pairs(points):
    """The textbook program: one distance for each point, above every difference of two coordinates."""
    count, dim = points.shape
    unit = np.eye(dim + count)
    triples = [(point, m, n) for point in range(count) for m, n in permutations(range(dim), 2)]
    matrix = [unit[n] - unit[m] - unit[dim + point] for point, m, n in triples]
    limits = [points[point, n] - points[point, m] for point, m, n in triples]
    return linprog(unit[dim:].sum(axis=0), matrix, limits, bounds=(None, None)).fun


@pytest.mark.parametrize(("count", "dim"), [(1, 3), (7, 2), (9, 4), (15, 20)])
@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_fermat_weber_points_reach_the_optimum_of_the_full_program(count, dim, scale):
    generator = np.random.default_rng(dim)
    points = np.maximum(generator.standard_normal((count, dim)), 0) ** 3 + 50 * generator.random((count, 1))
    reached = summed_distance(scale * points, fermat_weber_point(scale * points)) / scale
    assert reached == pytest.approx(optimum_over_all_pairs(points), rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("penalty", ["L2", "tropical"])
def test_the_field_is_the_gradient_of_the_attacks_objective(penalty):
    source, target, start = np.array([0.0, 0.0]), np.array([1.0, -1.5]), np.array([-0.8, 0.3])

    def length(step):
        return np.ptp([*step, 0])

    def objective(x):
        cost = np.linalg.norm(x - start) if penalty == "L2" else length(x - start)
        return cost + max(0, length(x - target) - length(x - source))

    points = np.random.default_rng(0).uniform(-3, 3, (200, 2))
    slopes = [[(objective(x + step) - objective(x - step)) / 2e-7 for step in 1e-7 * np.eye(2)] for x in points]
    assert attack_gradient(points, start, (target, source), penalty) == pytest.approx(np.array(slopes), abs=1e-5)


def test_a_threshold_below_the_minimum_calms_the_oscillation():
    plain, altered = plain_descent(), altered_descent(tau=-0.1)
    assert turns(plain) > 80 and turns(altered) < 25
    assert components(altered[-20:]).max() < components(plain[-20:]).max()
