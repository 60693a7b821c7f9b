"""Runs as rows of plain numbers: what `jobs.csv` holds, and what `load_rows` gives."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tropbench.errors import require
from tropbench.report.results import RESULT, Failure, Part, Result, load_outcome
from tropbench.report.tables import write_csv
from tropbench.settings import flat

Row = dict[str, Any]

_PLACES = ("out", "store", "resume")
_ENTRY_NAMES = ("radius", "name", "kappa")


def load_rows(folder: Path | str) -> list[Row]:
    """A row for each job of a run, a sweep or a folder of them, ready for `pandas.DataFrame`.

    It has the job's `folder`, the settings that differ between the jobs, and every metric that is a number.
    """
    folder = Path(folder).expanduser()
    return rows_of([job for run in runs_in(folder) for job in jobs_of(folder, run)])


def runs_in(folder: Path) -> list[Part]:
    """The folder's own run or else those below it, oldest first. A sweep is one run."""
    require(folder.is_dir(), f"{folder} is not a folder")
    runs, waiting = [], [folder]
    while waiting:
        if ((inner := waiting.pop()) / RESULT).exists() or (inner / "settings.json").exists():
            runs.append(Part(inner.relative_to(folder).as_posix(), {}, load_outcome(inner)))
        else:
            waiting += (each for each in inner.iterdir() if each.is_dir() and not each.is_symlink())
    require(any(isinstance(run.outcome, Result) for run in runs), f"{folder} holds no {RESULT} of a finished run")
    return sorted(runs, key=lambda run: (finished(run), run.folder))


def finished(run: Part) -> str:
    return run.outcome.environment.get("finished", "") if isinstance(run.outcome, Result) else ""


def jobs_of(folder: Path, run: Part) -> Iterator[Part]:
    """The run itself, or the jobs that it gathers."""
    if isinstance(run.outcome, Failure) or not run.outcome.parts:
        yield run
        return
    varied = {job["folder"]: job["varied"] for job in run.outcome.metrics["jobs"] if isinstance(job, Mapping)}
    for name in run.outcome.parts:
        path = inside(folder / run.folder, name)
        yield from jobs_of(folder, Part(Path(run.folder, name).as_posix(), varied.get(name, {}), load_outcome(path)))


def inside(folder: Path, name: str) -> Path:
    """A result from someone else must not pull in other files of this machine."""
    path = (folder / name).resolve()
    require(folder.resolve() in path.parents, f"{folder / RESULT} names {name}, which lies outside its folder")
    return path


def differences(jobs: Sequence[Part]) -> list[Row]:
    """For each job: the keys that its sweep varied, or else the settings in which the jobs differ."""
    settings = [_settings(job) for job in jobs]
    if all(job.varied for job in jobs) and len({(Path(job.folder).parent) for job in jobs}) == 1:
        return [
            {key: own.get(key, value) for key, value in job.varied.items()}
            for job, own in zip(jobs, settings, strict=True)
        ]
    # A key that only some options of a group have would only repeat that the options differ.
    keys = [
        key
        for key in {key: None for own in settings for key in own}
        if len({repr(own[key]) for own in settings if key in own}) > 1
    ]
    return [
        dict(job.varied) | {key: own[key] for key in keys if key in own}
        for job, own in zip(jobs, settings, strict=True)
    ]


def rows_of(jobs: Sequence[Part]) -> list[Row]:
    rows = []
    for job, differing in zip(jobs, differences(jobs), strict=True):
        own = dict(_numbers(job.outcome.metrics)) if isinstance(job.outcome, Result) else {"failure": job.outcome.cause}
        rows.append(
            {"folder": job.folder} | differing | {key: value for key, value in own.items() if key not in differing}
        )
    return rows


def write_jobs(folder: Path, jobs: Sequence[Part]) -> None:
    rows = rows_of(jobs)
    header = list({key: None for row in rows for key in row})
    write_csv(folder / "jobs.csv", header, ([row.get(key) for key in header] for row in rows))


def _settings(job: Part) -> Row:
    if isinstance(job.outcome, Failure) or job.outcome.parts:
        return {}
    return {key.removesuffix(".name"): value for key, value in flat(job.outcome.config) if key not in _PLACES}


def _numbers(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in metrics.items():
        if value is None and key.startswith("median_") and metrics.get("success_rate") is not None:
            value = math.inf  # JSON has no infinity.
        if isinstance(value, int | float) and not isinstance(value, bool):
            yield prefix + key, value
        elif isinstance(value, Mapping) and key != "evaluated":
            yield from _numbers(value, f"{prefix}{key}.")
        elif key.endswith("interval") and value:
            yield from _numbers(dict(zip(("low", "high"), value, strict=True)), f"{prefix}{key}.")
        elif isinstance(value, list):
            for entry in value:
                if (
                    isinstance(entry, Mapping)
                    and (name := next((entry[each] for each in _ENTRY_NAMES if each in entry), None)) is not None
                ):
                    label = "" if len(value) == 1 else f"{name:.4g}." if isinstance(name, float) else f"{name}."
                    yield from _numbers(
                        {each: own for each, own in entry.items() if each not in _ENTRY_NAMES}, f"{prefix}{key}.{label}"
                    )
