"""One command line, from its words to its printed result."""

import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from omegaconf import OmegaConf

from tropbench.errors import InputError, Unfinished, require
from tropbench.execution.memory import prefer_huge_pages
from tropbench.report.results import FAILURE, RESULT, Failure, load_outcome, load_result, save_failure
from tropbench.runner import overrides
from tropbench.runner.console import Terminal, show
from tropbench.runner.execute import attempt, execute, require_still_true
from tropbench.runner.folders import claimed
from tropbench.runner.launch import Launcher, Task
from tropbench.runner.plan import Job, plan
from tropbench.settings import as_dict


def run_command(command: str, words: list[str], multirun: bool, cfg: str | None) -> None:
    require(cfg in (None, "job"), f"--cfg takes only job, got {cfg}")
    prefer_huge_pages()
    root = plan(command, overrides.parse(words), multirun)
    launcher = Launcher(root.launcher)
    if cfg:
        jobs = root.parts if root.is_sweep else [root]
        print("---\n".join(OmegaConf.to_yaml(as_dict(job.settings)) for job in jobs), end="")
        return
    invocation = shlex.join(["tropbench", command, *["-m"] * multirun, *words])
    with claimed(root) as folder, _stoppable(folder):
        launcher.require_usable(folder)
        for path, job in root.walk():
            require_still_true(job, folder / path)
        _run_parts(root, folder, invocation, launcher)
        if root.only_gathers or launcher.is_inline:
            execute(root, folder, invocation, Terminal())
        if not isinstance(load_outcome(folder), Failure):
            show(load_result(folder), folder)
        _require_no_failure(root, folder)


def _run_parts(root: Job, folder: Path, invocation: str, launcher: Launcher) -> None:
    """Undivided jobs first, then those that merge shards, then those that only gather results."""
    jobs = [(path, job) for path, job in root.walk() if path or not (launcher.is_inline or job.only_gathers)]

    def run(path: str, job: Job) -> None:
        terminal = Terminal(f"[{path}] " if path else "", shared=not launcher.is_inline)
        if path and not job.inapplicable:
            terminal.say(" ".join([job.command, *(f"{key}={value}" for key, value in job.varied.items())]))
        attempt(job, folder / path, invocation, terminal)

    def task(path: str, job: Job) -> Task:
        own = folder / path
        (own / FAILURE).unlink(missing_ok=True)
        return Task(
            partial(run, path, job),
            lambda: (own / RESULT).exists() or (own / FAILURE).exists(),
            lambda cause: save_failure(own, Failure("error", cause)),
        )

    for merging in (False, True):
        wave = [(path, job) for path, job in jobs if bool(job.parts) == merging and not job.only_gathers]
        launcher.run([task(path, job) for path, job in wave], folder)
    for path, job in jobs:
        if job.only_gathers:
            run(path, job)


def _require_no_failure(root: Job, folder: Path) -> None:
    outcomes = {path: load_outcome(folder / path) for path, job in root.walk() if not job.only_gathers}
    failures = {path: f for path, f in outcomes.items() if isinstance(f, Failure) and f.kind != "inapplicable"}
    if "" in outcomes:
        # The merging job redoes what a shard missed, so only its own outcome counts.
        own = outcomes[""]
        failures = {"": own} if isinstance(own, Failure) else {}
    if not failures:
        return
    path, first = next(iter(failures.items()))
    message = f"{len(failures)} of {len(outcomes)} jobs failed; job {path}: {first.cause}" if path else first.cause
    raise Unfinished(message) if any(f.kind == "error" for f in failures.values()) else InputError(message)


@contextmanager
def _stoppable(folder: Path) -> Iterator[None]:
    """A scheduler's SIGTERM unwinds as Ctrl-C does, which also stops the launcher's workers."""
    usual = {signal.SIGTERM: signal.signal(signal.SIGTERM, signal.default_int_handler)}
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        # A script's background job ignores SIGINT. Its workers would inherit that, and could not be stopped.
        usual[signal.SIGINT] = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    except KeyboardInterrupt:
        raise Unfinished(f"interrupted: to finish, add resume=true out={shlex.quote(str(folder))}") from None
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
