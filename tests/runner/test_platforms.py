"""Launchers, shells and terminals, with real processes."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from scipy.stats import binomtest

from tropbench.attacks.statistics import interval
from tropbench.execution.devices import device_named
from tropbench.report import load_rows
from tropbench.runner.plan import plan

COMMAND = [sys.executable, "-m", "tropbench"]
SABOTAGE = """
import os, signal, time
from pathlib import Path
from tropbench.commands import bisector

def run(settings, context, usual=bisector.run):
    if settings.dim == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if settings.dim == 9:
        Path(f"{settings.seed}.pid").write_text(str(os.getpid()))
        time.sleep(60)
    time.sleep(0.5)
    return usual(settings, context)

bisector.run = run
"""


@pytest.fixture
def sabotaged(tmp_path):
    """Options for a command whose job dim=3 is killed, and whose job dim=9 hangs."""
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths}, "text": True, "stderr": subprocess.PIPE}


@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]
)
def test_a_killed_worker_takes_no_other_job_with_it(sabotaged, tmp_path, launcher):
    ran = subprocess.run([*COMMAND, "bisector", "-m", "dim=3,4,5", "trials=5", "out=run", *launcher], **sabotaged)
    killed, *others = load_rows(tmp_path / "run")
    assert ran.returncode == 1 and "1 of 3 jobs failed" in ran.stderr and "killed" in killed["failure"]
    assert [row["dim"] for row in others] == [4, 5]


def test_a_stopped_sweep_stops_its_workers(sabotaged, tmp_path):
    in_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    sweep = subprocess.Popen(
        [*in_background, *COMMAND, "bisector", "-m", "dim=9", "seed=0,1", "hydra/launcher=submitit_local"], **sabotaged
    )
    while sum(file.stat().st_size > 0 for file in tmp_path.glob("*.pid")) < 2 and sweep.poll() is None:
        time.sleep(0.1)
    sweep.terminate()
    assert "interrupted" in sweep.communicate(timeout=30)[1]
    for file in tmp_path.glob("*.pid"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(file.read_text()), signal.SIGKILL)
            pytest.fail("a worker ran on")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=0"], "n_jobs must not be 0"),
        (["hydra/launcher=submitit_local", "out=a%jb"], "takes the %"),
        (["out=~nouser/x"], "no home folder for ~nouser"),
    ],
)
def test_odd_values_get_one_line(cli, tmp_path, words, cause):
    assert cli("bisector", "-m", "dim=3,4", *words).refused(cause) and not list(tmp_path.iterdir())


def test_slurm_gets_only_the_users_own_memory_request():
    words = {"hydra/launcher": "submitit_slurm"}
    usual, own = (plan("bisector", words | more, False).launcher for more in ({}, {"hydra.launcher.mem_per_cpu": "2G"}))
    assert (usual["mem_gb"], own["mem_gb"], own["mem_per_cpu"]) == (4, None, "2G")


def test_a_narrow_encoding_and_a_closed_output_still_give_the_result(tmp_path):
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    ran = subprocess.run([*COMMAND, "bisector", "out=κ"], cwd=tmp_path, env=narrow, capture_output=True)
    assert ran.returncode == 0 and b"Results" in ran.stdout
    subprocess.run([*COMMAND, "bisector", "out=closed"], cwd=tmp_path, preexec_fn=lambda: os.close(1), check=True)
    assert (tmp_path / "closed" / "result.json").exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [("attack to", "top=tropical"), ("attack n=3 top = tr", "tropical"), ("detect experiment =", "homology_paper")],
)
def test_bash_completes_groups_and_options(words, expected):
    variables = {
        "_TROPBENCH_COMPLETE": "complete_bash",
        "COMP_WORDS": f"tropbench {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    offered = subprocess.run(COMMAND, env=os.environ | variables, capture_output=True, text=True).stdout.split()
    assert expected in offered and len(offered) <= 5


def test_kernels_compile_where_no_cache_can_be_written():
    from tropbench.execution.compiled import compiled

    assert compiled(eval("lambda x: x + 1"))(1) == 2  # Code without a file has no folder for a cache either.


def test_auto_passes_over_apples_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps"))
    assert device_named("auto").type == "cpu"


@pytest.mark.parametrize(("hits", "trials"), [(0, 1), (0, 50), (7, 50), (50, 50), (9_123, 10_000)])
def test_intervals_are_scipys(hits, trials):
    assert interval(hits, trials) == pytest.approx(tuple(binomtest(hits, trials).proportion_ci()))
