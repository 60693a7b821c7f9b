"""The number of pieces of bis(0, b) in closed form. docs/bisectors.md has the proofs."""

from collections import Counter
from math import comb, perm

from tropbench.geometry.coordinates import Coordinates, midrange, whole_point


def generic_count(dim: int, below: int) -> int:
    """The pieces of a generic b with `dim` coordinates, of which `below` lie under its midrange."""
    return 4 * comb(dim, 4) + 2 * comb(dim, 3) + perm(below, 2) + perm(dim - below, 2) + 1


def upper_bound(dim: int) -> int:
    """Theorem 3.8's bound for generic points. It is reached when one coordinate is alone on its side."""
    return generic_count(dim, below=1)


def count_pieces(b: Coordinates) -> int:
    """How many systems S(i, j, k, l) of bis(0, b) have a solution, for any b, at the cost of a sort."""
    values = whole_point(b)
    ties = Counter(values)
    total = below = 0
    for value in sorted(ties):
        total += _unbounded_pieces(below, ties[value], len(values) - below - ties[value])
        below += ties[value]

    middle, smallest, largest = midrange(values), ties[min(values)], ties[max(values)]
    total += largest * perm(sum(value <= middle for value in values), 2)  # i = l
    total += smallest * perm(sum(value >= middle for value in values), 2)  # j = k
    return total + smallest * largest  # both


def _unbounded_pieces(below: int, equal: int, above: int) -> int:
    """The systems with i ≠ l and j ≠ k in which max(b_j, b_k) is a value that `equal` coordinates share."""
    others = equal - 1
    four_indices = 2 * below * equal * perm(above + others, 2)
    if others:
        four_indices += perm(equal, 2) * perm(above + others - 1, 2)
    three_indices = 2 * equal * ((below + others) * (above + others) - others)  # i = k or j = l
    return four_indices + three_indices + perm(equal, 2)  # i = k and j = l
