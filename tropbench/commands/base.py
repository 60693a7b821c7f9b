"""What every command shares with the runner. Nothing here imports torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tropbench.errors import require, require_range
from tropbench.progress import Progress
from tropbench.report.results import Headline, Part
from tropbench.report.tables import Table
from tropbench.store import Evidence


@dataclass(frozen=True)
class Experiment:
    seed: int = 0
    out: Path | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        require_range("seed", self.seed, 0, 2**32 - 1)
        require(self.out or not self.resume, "resume=true needs the out= of the run to finish")

    def resolved(self, given: Collection[str]) -> Self:
        """The settings as they will run, checked against files. `given` holds the keys that the user set."""
        return self

    def divided(self) -> Sequence[Self]:
        """Jobs that may run side by side first, and leave in the store what this one needs."""
        return ()

    def evidence(self) -> Evidence:
        """What a run's `Outcome.evidence` would be now. This trains nothing."""
        return {}


@dataclass(frozen=True)
class Context:
    """Where a command writes its own files, how it speaks to the user, and what its finished parts gave."""

    folder: Path
    say: Callable[[str], None]
    progress: Progress
    parts: Sequence[Part] = ()


@dataclass(frozen=True)
class Outcome:
    """What the runner saves in result.json and prints."""

    metrics: Mapping[str, Any]
    tables: Sequence[Table]
    figures: Mapping[str, str] = field(default_factory=dict)
    """From a PNG file's name to its caption."""
    summary: str = ""
    headlines: Sequence[Headline] = ()
    """The figures that stand for this run in a sweep's table."""
    evidence: Evidence = field(default_factory=dict)
    """Of the files, the code and the model, as they were when the run read them."""
