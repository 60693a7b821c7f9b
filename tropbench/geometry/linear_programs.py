"""Decide every system S(i, j, k, l) by linear programming, from its definition alone."""

from collections.abc import Iterator
from itertools import pairwise, permutations

import numpy as np

from tropbench.errors import require
from tropbench.geometry.coordinates import Coordinates, midrange, whole_point
from tropbench.geometry.systems import System, all_systems
from tropbench.progress import Progress, silent

MAX_PROGRAMS = 1_000_000
_TOLERANCE = 1e-10
_SOLVED, _INFEASIBLE = 0, 2


def program_count(dim: int) -> int:
    return (dim * (dim - 1)) ** 2


def require_few_programs(count: int) -> None:
    require(
        count <= MAX_PROGRAMS,
        f"method lp would solve {count:,} linear programs, and the limit is {MAX_PROGRAMS:,}: "
        "ask for fewer trials or coordinates, or leave the method out",
    )


def require_clear_ties(b: Coordinates) -> None:
    """Refuse a point so near a tie that the solver's tolerance would take it for one."""
    values = whole_point(b)
    gap = min(high - low for low, high in pairwise(sorted({*values, midrange(values)})))
    require(
        gap / (max(values) - min(values)) > 100 * _TOLERANCE,
        f"method lp cannot resolve a gap below {100 * _TOLERANCE:g} of the point's range: leave the method out",
    )


def pieces_by_lp(b: Coordinates, progress: Progress = silent) -> Iterator[System]:
    """What `pieces` yields, found with one feasibility problem for each system."""
    from scipy.optimize import linprog

    values = whole_point(b)
    dim, low, spread = len(values), min(values), max(values) - min(values)
    # The solver's tolerance is absolute, so b is given a range of 1.
    point = np.array([(value - low) / spread for value in values])
    unit = np.eye(dim)
    between = {
        (top, bottom): np.vstack([unit - unit[top], unit[bottom] - unit]) for top, bottom in permutations(range(dim), 2)
    }
    for done, (i, j, k, l) in enumerate(all_systems(dim), start=1):  # noqa: E741
        result = linprog(
            np.zeros(dim),
            A_ub=np.vstack([between[i, j], between[k, l]]),
            b_ub=np.concatenate([np.zeros(2 * dim), between[k, l] @ point]),
            A_eq=[unit[i] - unit[j] - unit[k] + unit[l]],
            b_eq=[point[l] - point[k]],
            bounds=(None, None),
            options={"primal_feasibility_tolerance": _TOLERANCE},
        )
        if result.status not in (_SOLVED, _INFEASIBLE):
            raise RuntimeError(f"the solver could not decide system {i, j, k, l}: {result.message}")
        progress("Linear programs", done, program_count(dim))
        if result.status == _SOLVED:
            yield i, j, k, l
