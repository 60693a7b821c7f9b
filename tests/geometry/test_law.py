import math

import numpy as np
import pytest
from scipy import integrate, special, stats

from tropbench.geometry import count_pieces, exact_law, sample_counts, upper_bound
from tropbench.geometry.sampling import normal_points


@pytest.mark.parametrize("dim", [2, 3, 4, 7, 50, 1000])
def test_the_law_sums_to_one_and_ends_at_the_bound(dim):
    law = exact_law(dim)
    assert sum(law.values()) == pytest.approx(1, abs=1e-10)
    assert list(law) == sorted(law) and max(law) == upper_bound(dim) and min(law.values()) > 0


def test_the_law_agrees_with_adaptive_integration_over_the_extremes():
    def one_below_of_five(low, high):
        above = special.ndtr(high) - special.ndtr((low + high) / 2)
        return 5 * 4 * above**3 * math.exp(-(low**2 + high**2) / 2) / (2 * math.pi)

    probability, _ = integrate.dblquad(one_below_of_five, -9, 9, -9, lambda high: high)
    assert exact_law(5)[53] == pytest.approx(2 * probability, abs=1e-8)


@pytest.mark.parametrize("dim", [4, 11])
def test_sampling_follows_the_law(dim):
    trials = 200_000
    law, tally = exact_law(dim), sample_counts(dim, trials)
    assert list(tally) == list(law)
    assert stats.chisquare(list(tally.values()), [trials * share for share in law.values()]).pvalue > 0.01


def test_sampling_counts_each_point_as_exact_arithmetic_does():
    counts = [count_pieces(point) for (point,) in normal_points(9, 300, seed=3, rows=1)]
    assert sample_counts(9, 300, seed=3) == dict(zip(*np.unique(counts, return_counts=True), strict=True))
    assert sample_counts(9, 300, seed=3) != sample_counts(9, 300, seed=4)
