"""Tropical bisectors: their pieces, how many there are, and the law of that number. No torch."""

from tropbench.geometry.bisector import Bisector, Constraint, Piece
from tropbench.geometry.counting import count_pieces, generic_count, upper_bound
from tropbench.geometry.law import exact_law
from tropbench.geometry.sampling import sample_counts
from tropbench.geometry.systems import pieces

__all__ = [
    "Bisector",
    "Constraint",
    "Piece",
    "count_pieces",
    "exact_law",
    "generic_count",
    "pieces",
    "sample_counts",
    "upper_bound",
]
