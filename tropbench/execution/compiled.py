"""numba, with its cache wherever there is a folder to keep one."""

from collections.abc import Callable
from typing import Any

import numba


def compiled[F: Callable[..., Any]](function: F, **options: Any) -> F:
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the home can be written to.
        return numba.njit(**options)(function)
