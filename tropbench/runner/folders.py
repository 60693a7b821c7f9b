"""Claiming a run folder: nothing is overwritten, and a run resumes only with the settings it began with."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tropbench.errors import InputError, reading, require
from tropbench.files import FORMAT, require_known_format, require_writable, write_json
from tropbench.runner.plan import Job
from tropbench.settings import flat

SETTINGS, _LOCK = "settings.json", ".lock"


@contextmanager
def claimed(job: Job) -> Iterator[Path]:
    """The job's folder, ours alone. If the job is then refused before it wrote anything, the folder goes again."""
    home = job.settings.out or Path("outputs", job.command).absolute()
    made = list(takewhile(lambda path: not _exists(path), [home, *home.parents]))
    if (folder := job.settings.out or _unused_folder(home)) != home:
        made.insert(0, folder)
    require_writable(folder, "out")
    record = {"format": FORMAT, "command": job.command, "config": job.config()}
    is_new = _check_usable(folder, record, job.settings.resume)
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"out {folder} is in use by a run that is still going") from None
    refused = False
    try:
        write_json(folder / SETTINGS, record)
        yield folder
    except InputError:
        refused = True
        raise
    finally:
        with suppress(PermissionError):  # On Windows, releasing the lock removes it.
            (folder / _LOCK).unlink(missing_ok=True)
        lock.release()
        if refused and is_new and _contents(folder) == [SETTINGS]:
            (folder / SETTINGS).unlink()
            with suppress(OSError):
                for path in made:
                    path.rmdir()


def _exists(path: Path) -> bool:
    with suppress(OSError):
        return path.exists()
    return False


def _unused_folder(parent: Path) -> Path:
    require_writable(parent, "out")
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count():
        with suppress(FileExistsError):
            folder = parent / (f"{stamp}_{attempt}" if attempt else stamp)
            folder.mkdir()
            return folder
    raise AssertionError


def _contents(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.name != _LOCK and path.suffix != ".partial"]


def _check_usable(folder: Path, record: Mapping[str, Any], resume: bool) -> bool:
    """Whether the folder is new. Otherwise it must hold a run with these very settings."""
    if not _contents(folder):
        return True
    path = folder / SETTINGS
    hint = ", or add resume=true to finish its run" if path.exists() else ""
    require(resume and path.exists(), f"out {folder} is already used: choose another{hint}")
    with reading(path, "the settings of the run in"):
        before = json.loads(path.read_bytes())
        require_known_format(before.get("format"), path)
    was, now = dict(flat(before)), dict(flat(record))
    for key in now | was:
        name = key.removeprefix("config.")
        require(was.get(key) == now.get(key), f"cannot resume {folder}: {name} was {was.get(key)}, not {now.get(key)}")
    return False
