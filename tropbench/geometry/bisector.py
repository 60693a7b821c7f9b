"""The bisector of two given points, piece by piece and in exact arithmetic."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal

from tropbench.errors import InputError, require
from tropbench.geometry.coordinates import (
    Coordinates,
    Point,
    as_text,
    clear_denominators,
    exact_point,
    midrange,
)
from tropbench.geometry.counting import count_pieces
from tropbench.geometry.systems import System, admitted_shifts, pieces


@dataclass(frozen=True)
class Constraint:
    """Compares the sum of `terms[m] * x[m]` with a constant."""

    terms: Mapping[int, int]
    relation: Literal["=", ">="]
    constant: Fraction

    @cached_property
    def text(self) -> str:
        left = " ".join(
            f"{'+' if factor > 0 else '-'} {'' if abs(factor) == 1 else f'{abs(factor)}*'}x{index}"
            for index, factor in self.terms.items()
        )
        return f"{left.removeprefix('+ ') or 0} {self.relation} {as_text(self.constant)}"


@dataclass(frozen=True)
class Piece:
    """A non-empty system. `point` lies in its relative interior, and a maximal piece lies in no other."""

    indices: System
    dimension: int
    maximal: bool
    point: Point


class Bisector:
    """The points as far from `origin` as from `point`. Below, b is their difference."""

    def __init__(self, point: Coordinates, origin: Coordinates | None = None) -> None:
        self.point = exact_point(point)
        self.dim = len(self.point)
        self.origin = exact_point([0] * self.dim if origin is None else origin, "origin")
        require(
            len(self.origin) == self.dim,
            f"origin has {len(self.origin)} coordinates, but point has {self.dim}: the lengths must match",
        )
        self.difference = tuple(to - start for to, start in zip(self.point, self.origin, strict=True))
        self.distance = max(self.difference) - min(self.difference)
        self.count = count_pieces(self.difference)
        # Integers are far quicker than fractions, and finding a piece's point halves them three times.
        whole, self._scale = clear_denominators(self.difference + self.origin, spare=8)
        self._b, self._origin = whole[: self.dim], whole[self.dim :]

    def degeneracies(self) -> list[str]:
        """Why b is not generic, in words. Empty if it is."""
        places: dict[int, list[str]] = {}
        for index, value in enumerate(self._b):
            places.setdefault(value, []).append(str(index))
        ties = [f"coordinates {' and '.join(tied)} are equal" for tied in places.values() if len(tied) > 1]
        return ties + [
            f"coordinate {index} is halfway between the smallest and the largest"
            for index in places.get(midrange(self._b), [])
        ]

    def pieces(self) -> list[Piece]:
        return [self.piece(system) for system in pieces(self._b)]

    def piece(self, system: System) -> Piece:
        shifts = admitted_shifts(self._b, system)
        if shifts is None:
            raise InputError(f"system {system} has no solution")
        i, j, k, l = system  # noqa: E741
        offsets = [value - sum(shifts) // 2 for value in self._b]
        # The common distance may be anything from the largest offset up, unless i = l or j = k pins it there.
        unbounded = i != l and j != k
        radius = max(map(abs, offsets)) * (2 if unbounded else 1)

        x = [(radius + offset) // 2 for offset in offsets]
        x[i], x[j], x[k], x[l] = radius, 0, radius + offsets[k], offsets[l]
        free = sum(abs(offset) < radius for index, offset in enumerate(offsets) if index not in system)
        from_point = [value - offset for value, offset in zip(x, offsets, strict=True)]
        moved = [value + start for value, start in zip(x, self._origin, strict=True)]
        return Piece(
            indices=system,
            dimension=(shifts[0] < shifts[1]) + unbounded + free,
            maximal=all(side.count(extreme) == 1 for side in (x, from_point) for extreme in (0, radius)),
            point=tuple(Fraction(value - moved[-1], self._scale) for value in moved),
        )

    def equation(self, system: System) -> Constraint:
        """That the two distances agree."""
        i, j, k, l = system  # noqa: E741
        terms = Counter([i, l])
        terms.subtract([j, k])
        constant = self.origin[i] - self.origin[j] - self.point[k] + self.point[l]
        return Constraint({index: factor for index, factor in terms.items() if factor}, "=", constant)

    def inequalities(self, system: System) -> list[Constraint]:
        """That x - origin has its extremes at i and j, and x - point at k and l."""
        return [
            orders[pair]
            for orders, (top, bottom) in zip(self._orders, (system[:2], system[2:]), strict=True)
            for pair in _extremes_at(self.dim, top, bottom)
        ]

    @cached_property
    def _orders(self) -> list[dict[tuple[int, int], Constraint]]:
        """For each centre, that x - centre is no smaller at m than at n. All pieces share these."""
        indices = range(self.dim)
        return [
            {(m, n): Constraint({m: 1, n: -1}, ">=", centre[m] - centre[n]) for m in indices for n in indices}
            for centre in (self.origin, self.point)
        ]


def _extremes_at(dim: int, top: int, bottom: int) -> list[tuple[int, int]]:
    """The pairs (m, n) for which y_m ≥ y_n says that y is largest at `top` and smallest at `bottom`."""
    between = [index for index in range(dim) if index not in (top, bottom)]
    return [(top, bottom), *((top, index) for index in between), *((index, bottom) for index in between)]
