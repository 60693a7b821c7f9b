import csv
import statistics
import subprocess
import sys

import numpy as np
import pytest
import yaml

from tropbench.report import load_rows

QUICK = ["gd=ddn", "gd.steps=10"]


def table(ran):
    with (ran.folder / "table.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_table_has_the_varied_keys_and_the_spread_over_seeds(cli, tiny):
    ran = cli("attack", "-m", *tiny, *QUICK, "train.images=400", "top=linear,tropical", "seed=0,1", "n=3")
    rows, means = table(ran), [job["metrics"]["mean_l2"] for job in ran.metrics["jobs"]]
    assert [(row["top"], row["Seeds"]) for row in rows] == [("linear", "2"), ("tropical", "2")]
    assert rows[1]["Mean L2"] == f"{statistics.mean(means[2:]):.3f} ± {statistics.stdev(means[2:]):.3f}"


def test_a_sweep_has_plain_numbers_and_one_picture_of_all_its_curves(cli, tiny):
    ran = cli("certify", "-m", *tiny, "top=linear,tropical", "effort=0", "n=3", "radii=[1/255,0.1]")
    with (ran.folder / "jobs.csv").open(encoding="utf-8") as file:
        saved = list(csv.DictReader(file))
    rows, metrics = load_rows(ran.folder), [job["metrics"] for job in ran.metrics["jobs"]]
    assert saved == [{key: str(value) for key, value in row.items()} for row in rows]
    assert [(row["top"], row["mean_radius"]) for row in rows] == [
        ("linear", metrics[0]["mean_radius"]),
        ("tropical", metrics[1]["mean_radius"]),
    ]
    assert rows[1]["certified_accuracy.0.1.broken"] == metrics[1]["certified_accuracy"][1]["broken"]
    assert all(isinstance(value, int | float) for value in list(rows[0].values())[2:])
    assert (
        list(ran.result["figures"]) == ["robustness.png"]
        and (ran.folder / "robustness.pdf").read_bytes()[:4] == b"%PDF"
    )
    fractions = cli("attack", "-m", *tiny, "norm=linf", "eps=1/2550,2/2550", "n=2", "gd=pgd", "gd.steps=1")
    assert [(row["eps"], row["median_distance"]) for row in load_rows(fractions.folder)] == [
        (1 / 2550, np.inf),
        (2 / 2550, np.inf),
    ]


def test_altered_descent_on_a_linear_top_is_a_dash(cli, tiny):
    ran = cli("attack", "-m", *tiny, "top=linear,tropical", "gd=altered", "gd.rounds=1", "gd.steps=2", "n=2")
    assert ran.status == 0 and [row["Success rate"] == "–" for row in table(ran)] == [True, False]


def test_a_failed_job_is_shown_with_its_cause_and_the_others_finish(cli, tiny):
    ran = cli("attack", "-m", *tiny, *QUICK, "kappa=100,0", "n=2")
    failed, finished = table(ran)
    assert ran.status == 2 and "1 of 2 jobs failed" in ran.stderr
    assert "out of reach" in failed["Failed"] and finished["Passes per image"] == "11"


def test_a_crashed_job_leaves_its_traceback(cli, monkeypatch):
    monkeypatch.setattr("tropbench.commands.bisector.run", lambda *args: 1 / 0)
    ran = cli("bisector", "-m", "dim=3,4")
    assert ran.status == 1 and "ZeroDivisionError" in table(ran)[1]["Failed"]
    assert "Traceback" in (ran.folder / "1" / "traceback.txt").read_text()


@pytest.mark.parametrize("command", ["train", "attack", "audit", "certify", "detect", "bisector", "reproduce"])
def test_cfg_job_prints_each_jobs_settings_and_runs_nothing(cli, tmp_path, command):
    jobs = list(yaml.safe_load_all(cli(command, "-m", "seed=3,4", "--cfg", "job").stdout))
    assert [job["seed"] for job in jobs] == [3, 4] and not list(tmp_path.iterdir())


def test_shards_on_a_launcher_merge_to_the_undivided_result(cli, tiny, tmp_path):
    settings = [f"checkpoint={cli('train', *tiny).metrics['checkpoint']}", *QUICK, "n=230", "msp=2"]
    whole = cli("attack", *settings, "store=one")
    words = ["attack", *settings, "store=two", "shards=4", "hydra/launcher=joblib", "out=é d"]
    subprocess.run([sys.executable, "-m", "tropbench", *words], check=True)
    merged = yaml.safe_load((tmp_path / "é d" / "result.json").read_text())
    assert merged["metrics"]["reused"] == 1 and merged["metrics"]["mean_l2"] == whole.metrics["mean_l2"]
    assert np.array_equal(
        *(np.load(folder / "adversarial.npz")["images"] for folder in (whole.folder, tmp_path / "é d"))
    )


def test_a_sweep_runs_through_submitit(tmp_path):
    words = ["bisector", "-m", "dim=3,4", "hydra/launcher=submitit_local", "out=run"]
    subprocess.run([sys.executable, "-m", "tropbench", *words], check=True, cwd=tmp_path)
    assert yaml.safe_load((tmp_path / "run" / "1" / "result.json").read_text())["metrics"]["bound"] == 19
