"""Each piece's point, dimension and inequalities, against the definition of the bisector."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tropbench.errors import InputError
from tropbench.geometry import Bisector, count_pieces, pieces
from tropbench.geometry.chart import corners, from_chart
from tropbench.geometry.coordinates import as_text, parse_point


@st.composite
def bisectors(draw, largest=5):
    b = draw(st.lists(st.integers(-3, 3), min_size=3, max_size=largest).filter(lambda b: len(set(b)) > 1))
    origin = draw(st.lists(st.fractions(-2, 2, max_denominator=7), min_size=len(b), max_size=len(b)))
    return Bisector([start + Fraction(step, 3) for start, step in zip(origin, b, strict=True)], origin)


def slack(constraint, x):
    return sum(factor * x[index] for index, factor in constraint.terms.items()) - constraint.constant


@given(bisectors())
def test_each_point_solves_its_system_exactly(bisector):
    for piece in bisector.pieces():
        i, j, k, m = piece.indices
        first, second = (np.subtract(piece.point, centre) for centre in (bisector.origin, bisector.point))
        assert first[i] - first[j] == np.ptp(first) == np.ptp(second) == second[k] - second[m]
        assert slack(bisector.equation(piece.indices), piece.point) == 0
        assert min(slack(each, piece.point) for each in bisector.inequalities(piece.indices)) >= 0


@given(bisectors(largest=4))
def test_dimension_and_maximality_agree_with_the_vertices(bisector):
    found = bisector.pieces()
    shapes = [from_chart(corners(bisector, piece.indices, reach=3)) for piece in found]
    for piece, vertices in zip(found, shapes, strict=True):
        assert np.linalg.matrix_rank(vertices - vertices[0], tol=1e-7) == piece.dimension
        first, second = (vertices - np.array(centre, float) for centre in (bisector.origin, bisector.point))
        radius = np.ptp(first, axis=1)
        assert radius == pytest.approx(np.ptp(second, axis=1))
        containing = [
            (i, j, k, m)
            for i, j, k, m in (other.indices for other in found)
            if np.abs([first[:, i] - first[:, j] - radius, second[:, k] - second[:, m] - radius]).max() < 1e-7
        ]
        assert piece.maximal == (containing == [piece.indices])


@given(bisectors())
def test_reflection_in_the_midpoint_pairs_the_pieces(bisector):
    for piece in bisector.pieces():
        image, partner = np.add(bisector.origin, bisector.point) - piece.point, piece.indices[::-1]
        assert slack(bisector.equation(partner), image) == 0
        assert min(slack(each, image) for each in bisector.inequalities(partner)) >= 0


def test_example_3_2_is_a_line_of_three_pieces():
    bisector = Bisector([1, 2, 0])
    found = bisector.pieces()
    assert sorted((piece.dimension, piece.maximal) for piece in found) == [(0, False)] * 4 + [(1, True)] * 3
    assert {piece.point[1:] for piece in found} == {(1, 0)}
    assert bisector.degeneracies() == ["coordinate 0 is halfway between the smallest and the largest"]


def test_typed_decimals_are_exact_and_floats_are_what_they_hold():
    assert count_pieces(parse_point("0.1, 0.2, 0.3")) == 7
    assert count_pieces([0.1, 0.2, 0.3]) == 5
    assert count_pieces(parse_point("(0,1e-999,1e999)")) == 5


@given(st.lists(st.fractions(-(10**20), 10**20, max_denominator=10**9), min_size=2, max_size=4))
def test_written_numbers_read_back(numbers):
    assert list(parse_point(",".join(map(as_text, numbers)))) == numbers


@pytest.mark.parametrize("b", [[1], [2, 2, 2], [0, np.nan], [0, np.inf], [[0, 1], [2, 3]], 5])
def test_bad_points_are_refused_before_anything_is_yielded(b):
    with pytest.raises(InputError, match="point"):
        pieces(b)
