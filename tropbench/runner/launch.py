"""Handing jobs to one of Hydra's launchers."""

import os
import signal
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from tropbench.errors import Unfinished, first_line, require
from tropbench.runner.compose import CONF, quoted

_GPUS = "CUDA_VISIBLE_DEVICES"
_SUBMITIT = ("local", "slurm")


@dataclass(frozen=True)
class Task:
    run: Callable[[], None]
    has_ended: Callable[[], bool]
    """With a result or with a failure of its own."""
    give_up: Callable[[str], None]


@dataclass(frozen=True)
class Launcher:
    """Runs jobs in this process, one after another, unless `hydra/launcher` names another way."""

    config: Mapping[str, Any]

    @property
    def kind(self) -> str:
        return self.config["_target_"].rpartition(".")[2].removesuffix("Launcher").lower()

    @property
    def is_inline(self) -> bool:
        return self.kind == "basic"

    def require_usable(self, folder: Path) -> None:
        require(
            self.config.get("n_jobs") != 0, "hydra.launcher.n_jobs must not be 0: give a number, or -1 for all cores"
        )
        require(self.kind not in _SUBMITIT or "%" not in str(folder), f"submitit takes the % in {folder} for a pattern")

    def run(self, tasks: Sequence[Task], folder: Path) -> None:
        if self.is_inline or not tasks:
            for task in tasks:
                task.run()
            return
        own = folder / ".launcher" / uuid.uuid4().hex[:8]
        try:
            self._launch(tasks, own)
        except KeyboardInterrupt:
            self._settle(own, cancel=True)
            raise
        except BrokenProcessPool:
            # A worker that dies takes joblib's others with it. Those that were running run again, each alone.
            left, workers = (
                [task for task in tasks if not task.has_ended()],
                self._share_machine(len(tasks))[0]["n_jobs"],
            )
            for part in [*([task] for task in left[:workers]), left[workers:]] if len(tasks) > 1 else ():
                self.run(part, folder)
        except Exception as error:
            # submitit gives up at the first job that dies, while the others run on.
            if not self._settle(own, cancel=False):
                raise Unfinished(f"the {self.kind} launcher failed: {first_line(error)}") from error
        for task in tasks:
            if not task.has_ended():
                task.give_up(f"its process ended early, perhaps killed for lack of memory or time: see {own}")

    def _launch(self, tasks: Sequence[Task], folder: Path) -> None:
        config, threads = self._share_machine(len(tasks))
        pools = {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
        gpus = self._inherited_gpus()

        def run_job(job: DictConfig) -> None:
            with _environment(gpus):
                tasks[job.number].run()

        words = [f"hydra.sweep.dir={quoted(folder)}", f"number=range({len(tasks)})"]
        ConfigStore.instance().store("planned", config, group="hydra/launcher")
        with _environment(pools), hydra.initialize_config_dir(str(CONF), "tropbench", version_base="1.3"):
            sweeper = GlobalHydra.instance().hydra
            assert sweeper
            sweeper.multirun("launch", run_job, words, with_log_configuration=False)

    def _settle(self, folder: Path, cancel: bool) -> bool:
        """Wait for submitit's jobs, which Hydra keeps no handle on. Returns whether there were any."""
        names = [path.parent.name for path in folder.glob(".submitit/*/*_submitted.pkl")]
        try:
            if self.kind == "slurm":
                import submitit

                for job in [submitit.SlurmJob[None](folder / ".submitit" / "%j", name) for name in names]:
                    job.cancel(check=False) if cancel else job.wait()
            else:  # A local job is named after its process, a child of this one.
                for name in names:
                    with suppress(ChildProcessError):
                        if os.waitpid(int(name), os.WNOHANG)[0] == 0:
                            os.kill(int(name), signal.SIGINT if cancel else 0)
                            os.waitpid(int(name), 0)
        except KeyboardInterrupt:
            if not cancel:
                self._settle(folder, cancel=True)
            raise
        return bool(names)

    def _share_machine(self, jobs: int) -> tuple[dict[str, Any], int]:
        """A config and a number of threads under which local workers together use each core once."""
        import joblib

        config = dict(self.config)
        if self.kind == "joblib":
            wanted = joblib.effective_n_jobs(config["n_jobs"])
            # With one worker joblib would run the job in this process, and die with it.
            jobs, config["n_jobs"] = min(jobs, wanted), min(max(jobs, 2), wanted)
        elif self.kind != "local":
            return config, config.get("cpus_per_task") or 1
        return config, max(1, joblib.cpu_count() // jobs)

    def _inherited_gpus(self) -> dict[str, str | None]:
        """submitit's local workers would get no GPUs, or the machine's first ones, whichever the user was given."""
        own, count = os.environ.get(_GPUS), self.config.get("gpus_per_node")
        if self.kind != "local" or (own is None and count is not None):
            return {}
        return {_GPUS: own and ",".join(own.split(",")[:count])}


@contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    def put(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    usual = {name: os.environ.get(name) for name in variables}
    put(variables)
    try:
        yield
    finally:
        put(usual)
