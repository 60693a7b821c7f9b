"""Running one job in this process and saving what it gives."""

import atexit
import gc
import os
import platform
import sys
import time
import traceback
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tropbench import __version__
from tropbench.commands.base import Context, Outcome
from tropbench.errors import Inapplicable, InputError, first_line, require
from tropbench.files import write_atomically
from tropbench.report.curves import draw_curves
from tropbench.report.results import (
    FAILURE,
    RESULT,
    Failure,
    Part,
    Result,
    load_outcome,
    load_result,
    save_failure,
    save_result,
)
from tropbench.report.rows import write_jobs
from tropbench.report.sweep_table import sweep_table
from tropbench.runner.compose import command_module
from tropbench.runner.console import Terminal
from tropbench.runner.plan import Job
from tropbench.store import Evidence, changed, release

_LIBRARIES = ("torch", "torchvision", "numpy", "scipy", "numba", "gudhi")


@atexit.register
def _skip_last_collection() -> None:
    """Collecting torch's objects would add half a second to every command and every worker."""
    if "triton" not in sys.modules:  # It would report its own as leaks.
        gc.freeze()


def execute(job: Job, folder: Path, invocation: str, terminal: Terminal) -> None:
    """A job that has its result already is left alone."""
    if (folder / RESULT).exists() and not job.only_gathers:
        return
    if job.inapplicable:
        raise Inapplicable(job.inapplicable)
    parts = [Part(part.folder, part.varied, load_outcome(folder / part.folder)) for part in job.parts]
    with terminal.progress() as progress:
        context = Context(folder, terminal.say, progress, parts)
        outcome = (
            _gather(job, folder, parts) if job.is_sweep else command_module(job.command).run(job.settings, context)
        )
    if job.only_gathers:
        write_jobs(folder, parts)
    shown = [part.folder for part in parts if job.only_gathers]
    outcome = replace(outcome, evidence=_with_release(outcome.evidence))
    save_result(folder, Result(job.command, invocation, job.config(), _environment(), **vars(outcome), parts=shown))


def require_still_true(job: Job, folder: Path) -> None:
    """A finished job is kept only while the code, the model and the data are those that gave its result."""
    if (folder / RESULT).exists() and not job.only_gathers:
        changes = changed(load_result(folder).evidence, _with_release(job.settings.evidence()))
        require(not changes, f"cannot resume {folder}: changed since it ran: {', '.join(changes)}")


def _with_release(evidence: Evidence) -> Evidence:
    return {"tropbench's code": release(), **evidence}


def attempt(job: Job, folder: Path, invocation: str, terminal: Terminal) -> None:
    """Execute a part of a larger run. Its failure is saved, so that the other parts go on."""
    (folder / FAILURE).unlink(missing_ok=True)
    try:
        execute(job, folder, invocation, terminal)
    except Inapplicable as error:
        save_failure(folder, Failure("inapplicable", str(error)))
    except InputError as error:
        save_failure(folder, Failure("bad input", str(error)))
    except Exception as error:
        save_failure(folder, Failure("error", f"{type(error).__name__}: {first_line(error)}"))
        write_atomically(folder / "traceback.txt", traceback.format_exc())


def _gather(job: Job, folder: Path, parts: list[Part]) -> Outcome:
    jobs = [
        {"folder": part.folder, "varied": part.varied}
        | ({"metrics": part.outcome.metrics} if isinstance(part.outcome, Result) else {"failure": asdict(part.outcome)})
        for part in parts
    ]
    return Outcome({"jobs": jobs}, [sweep_table(job.command, parts)], draw_curves(folder, parts))


def _environment() -> dict[str, Any]:
    environment: dict[str, Any] = {"tropbench": __version__, "python": platform.python_version()}
    environment |= {name: version(name) for name in _LIBRARIES if name in sys.modules}
    environment |= {"system": f"{platform.system()} {platform.machine()}", "cores": os.cpu_count()}
    if torch := sys.modules.get("torch"):
        environment["threads"] = torch.get_num_threads()
        if torch.cuda.is_initialized():
            environment["gpu"] = torch.cuda.get_device_name()
    return environment | {"finished": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
