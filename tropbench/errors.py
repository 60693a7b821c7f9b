"""Bad input: what the command line reports in one line, with exit status 2."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """The user's input cannot be used. The message names the cause."""


class Inapplicable(InputError):
    """Valid settings that make no sense together. A single run is refused; a sweep shows a dash."""


class Unfinished(Exception):
    """A run stopped early, or some of its jobs failed. The message says which, and what to do."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    """Refuse a value outside [low, high], and one that is not finite."""
    expected = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
    require(low <= value <= high and value != math.inf, f"{name} must be {expected}, got {value}")


def require_positive(name: str, value: float) -> None:
    require(0 < value < math.inf, f"{name} must be positive and finite, got {value}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Report whatever goes wrong while a user's file is parsed as bad input that names the file."""
    require(path.exists(), f"{kind} {path} does not exist")
    try:
        yield
    except InputError, MemoryError:
        raise
    except KeyError as error:
        raise InputError(f"cannot read {kind} {path}: it lacks {first_line(error)}") from error
    except Exception as error:  # Each format's parser has its own family of exceptions.
        raise InputError(f"cannot read {kind} {path}: {first_line(error)}") from error


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise InputError(f"there is no home folder for {path.parts[0]} in {path}") from None
