"""How long work reports its progress without printing."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with what is being done, the units done so far, and the units in all."""


def silent(label: str, done: int, total: int) -> None:
    """Report nowhere."""
