"""Handing jobs to one of Hydra's launchers."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from unittest.mock import patch

import hydra
from omegaconf import DictConfig

from tropbench.errors import Unfinished, first_line, require
from tropbench.runner.compose import CONF, compose, options, quoted, search_path


class Launcher:
    """Runs jobs in this process, one after another, unless `hydra/launcher=` names another way."""

    def __init__(self, overrides: Mapping[str, str]) -> None:
        for key in overrides:
            known = key.lstrip("+").startswith(("hydra/launcher", "hydra.launcher."))
            require(known, f"unknown key {key}: of Hydra's own, only hydra/launcher is used; out= sets the folder")
        self.name = overrides.get("hydra/launcher", "basic")
        self.words = [f"{key}={value}" for key, value in overrides.items()]
        if self.name in options("cluster"):
            self.words.append(f"+cluster={self.name}")
        self.config = compose("launch", self.words).hydra.launcher if overrides else None

    @property
    def is_inline(self) -> bool:
        return self.name == "basic"

    def run(self, jobs: Sequence[Callable[[], None]], folder: Path) -> None:
        if self.is_inline or not jobs:
            for job in jobs:
                job()
            return

        def run_job(config: DictConfig) -> None:
            jobs[config.job]()

        words, environment = self._share_machine(len(jobs))
        words += [*search_path(), f"hydra.sweep.dir={quoted(folder / '.launcher')}", f"job=range({len(jobs)})"]
        # The Compose API cannot sweep, so Hydra's own entry point gets a command line of our making.
        with patch.object(sys, "argv", ["tropbench", "-m", *self.words, *words]), patch.dict(os.environ, environment):
            try:
                hydra.main(str(CONF), "launch", version_base="1.3")(run_job)()
            except Exception as error:
                raise Unfinished(f"the {self.name} launcher failed: {first_line(error)}") from error

    def _share_machine(self, jobs: int) -> tuple[list[str], dict[str, str]]:
        """Overrides and an environment under which local workers together use each core once."""
        import joblib

        assert self.config
        words, environment = [], {"HYDRA_FULL_ERROR": "1"}
        cores, workers = joblib.cpu_count(), jobs
        if self.name == "joblib":
            workers = min(jobs, joblib.effective_n_jobs(self.config.n_jobs))
            words = [f"hydra.launcher.n_jobs={workers}"]
        elif self.name != "submitit_local":
            cores, workers = self.config.get("cpus_per_task") or 1, 1
        elif self.config.gpus_per_node is None and (torch := sys.modules.get("torch")):
            # This launcher hides the GPUs unless it is told their number.
            words = [f"hydra.launcher.gpus_per_node={torch.cuda.device_count()}"]
        threads = str(max(1, cores // workers))
        return words, environment | {f"{pool}_NUM_THREADS": threads for pool in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
