"""A run, or a folder of runs, as one HTML page that needs no other file."""

import base64
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from tropbench.errors import reading, require
from tropbench.files import require_writable, write_atomically
from tropbench.report.results import Failure, Part, Result
from tropbench.report.rows import differences, finished, inside, jobs_of
from tropbench.report.sweep_table import headline_cell
from tropbench.report.tables import DASH, Table

MAX_PICTURE_BYTES = 200 * 2**20
_WHERE = ("out=", "store=", "resume=", "hydra")


@dataclass(frozen=True)
class _Section:
    name: str
    folder: str
    outcome: Result | Failure
    pictures: list[tuple[str, str]]
    """Base64 of each PNG, and its caption."""
    parts: list[_Section]


def overview(runs: Sequence[Part]) -> Table:
    rows = []
    for run, differing in zip(runs, _in_words(runs), strict=True):
        if isinstance(result := run.outcome, Failure):
            rows.append([DASH, run.folder, DASH, differing, result.cause])
        else:
            headline = ", ".join(f"{each.label} {headline_cell([each])}" for each in result.headlines[:2])
            time = finished(run)[:16].replace("T", " ")
            rows.append(
                [time, run.folder, result.command, differing, f"{len(result.parts)} jobs" if result.parts else headline]
            )
    return Table("runs", "Runs", ["Finished", "Folder", "Command", "What differs", "Headline"], rows)


def _in_words(runs: Sequence[Part]) -> list[str]:
    """What sets each run apart from the others of its command. For a sweep, that is what it varied."""
    words = {}
    for command in {getattr(run.outcome, "command", "") for run in runs}:
        alike = [run for run in runs if getattr(run.outcome, "command", "") == command]
        for run, own in zip(alike, differences(alike), strict=True):
            words[run.folder] = " ".join(
                f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
                for key, value in own.items()
                if value is not None
            )
            if isinstance(run.outcome, Result) and run.outcome.parts:
                words[run.folder] = " ".join(
                    word for word in shlex.split(run.outcome.invocation)[2:] if not word.startswith(_WHERE)
                )
    return [words[run.folder] for run in runs]


def write_page(folder: Path, runs: Sequence[Part]) -> Path:
    """Write report.html into the folder of a run or of many, from what is saved there."""
    require_writable(folder, "report")
    size = sum(
        picture.stat().st_size for picture in folder.rglob("*.png") if picture.parent.parent.name != "adversarial"
    )
    require(
        size <= MAX_PICTURE_BYTES, f"the pictures in {folder} are over {MAX_PICTURE_BYTES >> 20} MiB: report a part"
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["indented"] = lambda value: json.dumps(value, indent=2, ensure_ascii=False)
    with reading(folder, "the results in"):
        sections = _sections(folder, runs)
        is_one = runs[0].folder == "."
        options = {"run": sections[0]} if is_one else {"overview": overview(runs), "runs": sections}
        page = environment.get_template("page.html").render(options, name=folder.resolve().name)
    write_atomically(folder / "report.html", page)
    return folder / "report.html"


def _sections(folder: Path, runs: Sequence[Part]) -> list[_Section]:
    sections = []
    for run, differing in zip(runs, _in_words(runs), strict=True):
        figures = run.outcome.figures if isinstance(run.outcome, Result) else {}
        pictures = [(_encoded(inside(folder / run.folder, file)), caption) for file, caption in figures.items()]
        jobs = [job for job in jobs_of(folder, run) if job is not run]
        sections.append(_Section(differing, run.folder, run.outcome, pictures, _sections(folder, jobs)))
    return sections


def _encoded(path: Path) -> str:
    with reading(path, "picture"):
        return base64.b64encode(path.read_bytes()).decode()
