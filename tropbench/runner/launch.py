"""Handing jobs to one of Hydra's launchers."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from tropbench.errors import Unfinished, first_line
from tropbench.runner.compose import CONF, quoted

_GPUS = "CUDA_VISIBLE_DEVICES"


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

    def run(self, jobs: Sequence[Callable[[], None]], folder: Path) -> None:
        if self.is_inline or not jobs:
            for job in jobs:
                job()
            return
        config, threads = self._share_machine(len(jobs))
        pools = {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
        gpus = self._inherited_gpus()

        def run_job(job: DictConfig) -> None:
            with _environment(gpus):
                jobs[job.number]()

        words = [f"hydra.sweep.dir={quoted(folder / '.launcher')}", f"number=range({len(jobs)})"]
        ConfigStore.instance().store("planned", config, group="hydra/launcher")
        with _environment(pools), hydra.initialize_config_dir(str(CONF), "tropbench", version_base="1.3"):
            sweeper = GlobalHydra.instance().hydra
            assert sweeper
            try:
                sweeper.multirun("launch", run_job, words, with_log_configuration=False)
            except Exception as error:
                raise Unfinished(f"the {self.kind} launcher failed: {first_line(error)}") from error

    def _share_machine(self, jobs: int) -> tuple[dict[str, Any], int]:
        """A config and a number of threads under which local workers together use each core once."""
        import joblib

        config = dict(self.config)
        if self.kind == "joblib":
            jobs = config["n_jobs"] = min(jobs, joblib.effective_n_jobs(config["n_jobs"]))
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
