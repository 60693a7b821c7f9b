"""The closed form against linear programming, and against what the paper proves and tabulates."""

from itertools import product
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tropbench.geometry import count_pieces, generic_count, pieces, upper_bound
from tropbench.geometry.linear_programs import pieces_by_lp

any_points = st.lists(st.integers(-4, 4), min_size=2, max_size=7).filter(lambda b: len(set(b)) > 1)
generic_points = st.lists(st.integers(-999, 999), min_size=2, max_size=7, unique=True).filter(
    lambda b: (min(b) + max(b)) / 2 not in b
)


@pytest.mark.parametrize("dim", [2, 3, 4, 5])
def test_linear_programs_find_the_same_pieces_of_a_normal_point(dim):
    b = np.random.default_rng(dim).standard_normal(dim)
    assert list(pieces_by_lp(b)) == list(pieces(b))


@pytest.mark.parametrize(
    "b",
    [
        (1, 2, 0),
        (1, 1, 0),
        (0, 1, 0),
        (0, 0, 1, 1),
        (0, 1, 1, 2),
        (3, 0, 3, 1),
        (4, 1, 2, 0),
        (0, 3, 2, 4, 3),
    ],
)
def test_linear_programs_find_the_same_pieces_despite_ties(b):
    assert list(pieces_by_lp(b)) == list(pieces(b))


@given(any_points)
def test_the_count_is_the_length_of_the_listing(b):
    assert count_pieces(b) == len(list(pieces(b)))


@given(generic_points)
def test_a_generic_count_is_odd_bounded_and_given_by_the_formula(b):
    count = len(list(pieces(b)))
    assert count == generic_count(len(b), sum(2 * value < min(b) + max(b) for value in b))
    assert count % 2 == 1  # Corollary 3.9
    assert count <= upper_bound(len(b))  # Theorem 3.8


@pytest.mark.parametrize("d", [1, 2, 3, 10, 999])
def test_the_papers_bound_is_reached_in_every_dimension(d):
    bound = 4 * comb(d + 1, 4) + 2 * comb(d + 1, 3) + 2 * comb(d, 2) + 1
    assert 6 * bound == d**4 + 5 * d**2 - 6 * d + 6
    assert count_pieces([*range(d), 3 * d]) == upper_bound(d + 1) == bound


@given(any_points)
def test_theorem_3_7_and_the_pairing_of_lemma_3_5(b):
    found = set(pieces(b))
    for i, j, k, m in found:
        assert b[j] <= b[i] and b[k] <= b[m] and b[k] <= b[i] and b[j] <= b[m]
        assert j != k or (b[j] == min(b) and b[j] <= 2 * b[m] - b[i])
        assert i != m or (b[i] == max(b) and b[j] >= 2 * b[k] - b[i])
        assert (m, k, j, i) in found


@given(generic_points)
def test_theorem_3_7_excludes_one_of_two_systems(b):
    found, low, high = set(pieces(b)), b.index(min(b)), b.index(max(b))
    for m, n in product(range(len(b)), repeat=2):
        assert not {(m, low, low, n), (high, m, n, high)} <= found


ALWAYS = "2123 2124 3124 3134 3212 3214 3234 4123 4114 4212 4213 4313 4323"


@pytest.mark.parametrize(
    ("b", "starred"),
    [
        ((0, 1, 5), "2123 3113 3123 3212 3213"),
        ((0, 4, 5), "2113 2123 3112 3113 3212"),
        ((0, 1, 8, 9), f"{ALWAYS} 3114 4113 4124 4214"),
        ((0, 7, 8, 9), f"{ALWAYS} 2113 2114 3112 3114 4112 4113"),
        ((0, 1, 2, 9), f"{ALWAYS} 4124 4134 4214 4234 4314 4324"),
    ],
)
def test_the_patterns_of_examples_3_10_and_3_11(b, starred):
    assert {"".join(str(index + 1) for index in system) for system in pieces(b)} == set(starred.split())


def test_distinct_coordinates_are_not_enough_for_the_bound():
    assert count_pieces([1, 2, 0]) == 7 > upper_bound(3)
