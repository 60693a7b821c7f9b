"""result.json, and the failure.json that a job leaves in its place."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from tropbench.errors import reading
from tropbench.files import FORMAT, require_known_format, write_json
from tropbench.report.tables import Table, write_tables

RESULT, FAILURE = "result.json", "failure.json"


@dataclass(frozen=True)
class Headline:
    label: str
    value: float | None
    """None, as saved, is infinite if `may_be_infinite`, and otherwise undefined."""
    kind: Literal["share", "number", "count"] = "number"
    may_be_infinite: bool = False


@dataclass(frozen=True)
class Result:
    command: str
    invocation: str
    config: Mapping[str, Any]
    environment: Mapping[str, Any]
    metrics: Mapping[str, Any]
    tables: Sequence[Table]
    figures: Mapping[str, str]
    summary: str
    headlines: Sequence[Headline]
    parts: Sequence[str]
    """The subfolders that hold the runs which this one gathers."""
    evidence: Mapping[str, Any] = field(default_factory=dict)
    """What the result rests on, which `resume=true` checks."""


@dataclass(frozen=True)
class Failure:
    kind: Literal["inapplicable", "bad input", "error"]
    cause: str


@dataclass(frozen=True)
class Part:
    """One job of a sweep or of a reproduction."""

    folder: str
    varied: Mapping[str, str]
    outcome: Result | Failure


def save_result(folder: Path, result: Result) -> None:
    """result.json comes last, so that a folder which has it is complete."""
    write_tables(folder, result.tables)
    write_json(folder / RESULT, {"format": FORMAT} | asdict(result))


def save_failure(folder: Path, failure: Failure) -> None:
    write_json(folder / FAILURE, asdict(failure))


def load_result(folder: Path) -> Result:
    path = folder / RESULT
    with reading(path, "result"):
        saved = json.loads(path.read_bytes())
        require_known_format(saved.pop("format", None), path)
        saved["tables"] = [Table(**table) for table in saved["tables"]]
        saved["headlines"] = [Headline(**headline) for headline in saved["headlines"]]
        return Result(**saved)


def load_outcome(folder: Path) -> Result | Failure:
    if (folder / RESULT).exists():
        return load_result(folder)
    if (folder / FAILURE).exists():
        with reading(folder / FAILURE, "failure record"):
            return Failure(**json.loads((folder / FAILURE).read_bytes()))
    return Failure("error", "stopped before it could save a result")
