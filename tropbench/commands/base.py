"""What every command shares with the runner. Nothing here imports torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tropbench.errors import require_range
from tropbench.progress import Progress
from tropbench.report.tables import Table


@dataclass(frozen=True)
class Experiment:
    seed: int = 0
    out: Path | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        require_range("seed", self.seed, 0, 2**32 - 1)


@dataclass(frozen=True)
class Job:
    """One run of a command. `folder` is relative to the run that it is a part of."""

    command: str
    settings: Experiment
    folder: str = ""


@dataclass(frozen=True)
class Context:
    """Where a command writes its own files, and how it speaks to the user."""

    folder: Path
    say: Callable[[str], None]
    progress: Progress


@dataclass(frozen=True)
class Outcome:
    """What the runner saves in result.json and prints. `figures` maps a PNG file's name to its caption."""

    metrics: Mapping[str, Any]
    tables: Sequence[Table]
    figures: Mapping[str, str] = field(default_factory=dict)
    summary: str = ""
