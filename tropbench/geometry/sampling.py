"""Count the pieces of bis(0, b) for random b with standard normal coordinates."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import numpy as np

from tropbench.geometry.counting import generic_count
from tropbench.geometry.linear_programs import pieces_by_lp
from tropbench.progress import Progress, silent

Counting = Literal["formula", "lp"]

_NUMBERS_PER_BATCH = 2**17  # A megabyte stays in the processor's cache.


def sample_counts(
    dim: int, trials: int, *, seed: int = 0, method: Counting = "formula", progress: Progress = silent
) -> dict[int, int]:
    """How many trials gave each number of pieces. For one seed, both methods see the same points."""
    count, rows = {
        "formula": (_count_by_formula, max(1, _NUMBERS_PER_BATCH // dim)),
        "lp": (_count_by_lp, 1),
    }[method]
    tally: Counter[int] = Counter()
    done = 0
    for points in normal_points(dim, trials, seed, rows):
        tally.update(count(points))
        done += len(points)
        progress(f"Trials with {dim} coordinates", done, trials)
    return dict(sorted(tally.items()))


def normal_points(dim: int, trials: int, seed: int, rows: int) -> Iterator[np.ndarray]:
    """Batches of shape (at most `rows`, dim). The points do not depend on `rows`."""
    generator = np.random.default_rng([seed, dim])
    for start in range(0, trials, rows):
        yield generator.standard_normal((min(rows, trials - start), dim))


def _count_by_formula(points: np.ndarray) -> Counter[int]:
    """Ties have probability 0, so every point counts as generic."""
    # Numpy reduces slowly along a short last axis.
    columns = np.ascontiguousarray(points.T)
    dim = len(columns)
    below = (2 * columns < columns.min(axis=0) + columns.max(axis=0)).sum(axis=0)
    smaller_side = np.bincount(np.minimum(below, dim - below))
    return Counter({generic_count(dim, side): int(smaller_side[side]) for side in smaller_side.nonzero()[0].tolist()})


def _count_by_lp(points: np.ndarray) -> Counter[int]:
    return Counter(len(list(pieces_by_lp(point))) for point in points)
