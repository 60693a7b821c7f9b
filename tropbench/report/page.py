"""A run, sweep or reproduction as one HTML page that needs no other file."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

import jinja2

from tropbench.errors import reading, require
from tropbench.files import require_writable, write_atomically
from tropbench.report.results import RESULT, Failure, Result, load_outcome, load_result

MAX_PICTURE_BYTES = 200 * 2**20


@dataclass(frozen=True)
class _Section:
    name: str
    outcome: Result | Failure
    pictures: list[tuple[str, str]]
    """Base64 of each PNG, and its caption."""
    parts: list["_Section"]


def write_page(folder: Path) -> Path:
    """Write report.html into a run folder, from what is saved there."""
    require(folder.is_dir(), f"{folder} is not a folder")
    require((folder / RESULT).exists(), f"{folder} holds no {RESULT}: it is not the folder of a finished run")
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
    with reading(folder / RESULT, "result"):
        page = environment.get_template("page.html").render(
            run=_section(folder, folder.resolve().name, load_result(folder))
        )
    write_atomically(folder / "report.html", page)
    return folder / "report.html"


def _section(folder: Path, name: str, outcome: Result | Failure) -> _Section:
    if isinstance(outcome, Failure):
        return _Section(name, outcome, [], [])
    pictures = [(_encoded(_inside(folder, file)), caption) for file, caption in outcome.figures.items()]
    parts = [_section(folder / part, part, load_outcome(_inside(folder, part))) for part in outcome.parts]
    return _Section(name, outcome, pictures, parts)


def _inside(folder: Path, name: str) -> Path:
    """A result from someone else must not pull other files of this machine into the page."""
    path = (folder / name).resolve()
    require(folder.resolve() in path.parents, f"{folder / RESULT} names {name}, which lies outside its folder")
    return path


def _encoded(path: Path) -> str:
    with reading(path, "picture"):
        return base64.b64encode(path.read_bytes()).decode()
