"""Which systems S(i, j, k, l) of bis(0, b) have a solution. docs/bisectors.md derives the rule.

On S(i, j, k, l), x is largest at i and smallest at j, x - b is largest at k and smallest at l, and both
have the same range. With x_j = 0, the shift s is b_l - x_l. A system has a solution when it admits a shift.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations

from tropbench.geometry.coordinates import Coordinates, midrange, whole_point

System = tuple[int, int, int, int]


def all_systems(dim: int) -> Iterator[System]:
    return (first + second for first in permutations(range(dim), 2) for second in permutations(range(dim), 2))


def pieces(b: Coordinates) -> Iterator[System]:
    """The (i, j, k, l), counted from 0 and in lexicographic order, whose systems have a solution."""
    values = whole_point(b)
    return (system for system in all_systems(len(values)) if admitted_shifts(values, system))


def admitted_shifts(b: Sequence[int], system: System) -> tuple[int, int] | None:
    """The ends of the interval of shifts, or None if it is empty. b holds even integers."""
    i, j, k, l = system  # noqa: E741
    low, high = max(b[j], b[k]), min(b[i], b[l])
    # i = k and j = l need no case of their own: that coordinate already bounds the shift from both sides.
    if i == l:
        if b[i] < max(b):
            return None
        high = min(high, midrange(b))
    if j == k:
        if b[j] > min(b):
            return None
        low = max(low, midrange(b))
    return (low, high) if low <= high else None
