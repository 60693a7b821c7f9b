"""Whatever a user writes, in a recipe, in their own conf folder or on the command line, takes effect or is refused."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tropbench.attacks import ConstantTau
from tropbench.runner.compose import CONF
from tropbench.runner.launch import Launcher
from tropbench.runner.overrides import parse
from tropbench.runner.plan import plan

CHECKPOINT = f"checkpoint={Path(__file__).parents[1] / 'fixtures' / 'format1' / 'checkpoint.safetensors'}"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        path = Path("conf", f"{name}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    return write


def planned(command, *words):
    return plan(command, parse(word for word in words if word != "-m"), "-m" in words)


@pytest.mark.parametrize(
    ("name", "text", "words", "read", "expected"),
    [
        ("gd/ddn", "name: ddn\nsteps: 50", ["gd=ddn"], lambda s: s.gd.steps, 50),
        ("gd/ddn", "steps: 50", ["gd=ddn", "gd.steps=7"], lambda s: s.gd.steps, 7),
        ("gd/facet", "effort: 2", [], lambda s: s.gd.effort, 2),
        ("top/wide", "name: linear\nfeatures: 9", ["top=wide", "model=resnet18"], lambda s: s.top.features, 9),
        ("experiment/table2", "n: 3", ["experiment=table2"], lambda s: s.n, 3),
        ("attack", (CONF / "attack.yaml").read_text() + "n: 3", ["top=linear"], lambda s: s.n, 3),
        (
            "experiment/mine",
            "out: runs/${data.path}",
            ["experiment=mine", "data=files", "data.path=a"],
            lambda s: s.out.name,
            "a",
        ),
    ],
)
def test_a_users_file_wins_over_a_packaged_one(write, name, text, words, read, expected):
    write(name, text)
    assert read(planned("attack", *words).settings) == expected


def test_each_recipe_of_a_sweep_brings_its_own_sweep(write):
    jobs = planned("attack", "-m", "experiment=table2,table3", "model=lenet5").parts
    expected = [(msp, gd, top) for msp in (1, 10) for gd in ("plain", "altered") for top in ("linear", "tropical")]
    assert [(job.settings.msp, job.settings.gd.name, job.settings.top.name) for job in jobs] == expected


def test_recipes_that_vary_different_keys_share_one_table(cli, write):
    write("experiment/sizes", "hydra: {sweeper: {params: {dim: '3,4'}}}")
    write("experiment/single", "trials: 5")
    ran = cli("bisector", "-m", "experiment=sizes,single")
    assert [job["varied"]["dim"] for job in ran.metrics["jobs"]] == ["3", "4", ""]


@pytest.mark.parametrize("command", ["attack", "reproduce"])
def test_a_recipe_chooses_the_launcher_and_the_command_line_has_the_last_word(write, command):
    recipe = "command: attack\ndefaults: [{override /hydra/launcher: submitit_slurm}]\n"
    write("experiment/table2", recipe + "hydra: {launcher: {partition: short, mem_gb: 9, timeout_min: 5}}")
    chosen = "experiment=table2" if command == "attack" else "tables=2"
    launcher = Launcher(planned(command, chosen, "hydra.launcher.timeout_min=7").launcher)
    assert launcher.kind == "slurm"
    assert [launcher.config[key] for key in ("partition", "mem_gb", "timeout_min", "cpus_per_task")] == [
        "short",
        9,
        7,
        2,
    ]


def test_a_users_cluster_file_wins(write):
    write("cluster/submitit_slurm", "partition: long")
    assert planned("train", "hydra/launcher=submitit_slurm").launcher["partition"] == "long"


def test_a_recipe_beside_a_checkpoint_is_read_as_the_command_line_is(write):
    write("experiment/mine", "defaults: [{override /data: kmnist}, {override /top: tropical}]\ntrain: {epochs: 2}")
    assert planned("attack", "experiment=mine", CHECKPOINT).settings.data.name == "kmnist"


def test_a_recipe_sets_the_tau_of_its_descent(write):
    write("experiment/mine", "defaults: [{override /gd: altered}]\ngd: {tau: {name: constant, value: 0.5}}")
    settings = planned("attack", "experiment=mine").settings
    assert settings.gd.tau == settings.tau == ConstantTau(0.5)


@pytest.mark.parametrize(
    ("recipe", "line", "cause"),
    [
        ("defaults: [{override /top: linear}]", f"attack {CHECKPOINT}", "top=linear contradicts"),
        ("top: {features: 64}", f"attack {CHECKPOINT}", "top.features=64 contradicts"),
        ("gd: {tau: {name: constant}}", "attack gd=altered tau=decay", "tau and gd.tau"),
        ("top: {name: linear}", "attack top=tropical", "override /top"),
        ("gd.effort: 2", "attack", "indent each part"),
        ("hydra: {run: {dir: there}}", "attack", "hydra.run.dir in conf/experiment/mine.yaml"),
        ("defaults: [{override /hydra/job_logging: none}]", "attack", "hydra/job_logging"),
        ("hydra: {sweeper: {params: {out: 'a,b', n: 'range(5,3)'}}}", "attack", "gives no values"),
        ("n: 1", f"attack {CHECKPOINT} model=custom model.factory=a:b model.weights=w.pt", "drop one"),
        ("n: 1", "attack model=custom model.factory=a:b model.weights=w.pt objective=pgd", "has no effect"),
        ("n: 1", "attack model=custom model.factory=a:b top.features=8", "top=none has none"),
    ],
)
def test_what_cannot_take_effect_is_refused(cli, write, recipe, line, cause):
    write("experiment/mine", recipe)
    ran = cli(*line.split(), "experiment=mine")
    assert ran.refused(cause), ran.stderr


def test_scoring_images_takes_no_attack_settings(cli):
    assert cli("detect", "images=x.npy", "kappa=3").refused("kappa has no effect")


def test_local_workers_see_the_gpus_that_the_user_was_given(tmp_path, write):
    write("top/spy", "name: spy\nmodule: spy")
    (tmp_path / "spy.py").write_text(
        "import os\nfrom tropbench.models import LinearTop\nclass Spy(LinearTop):\n  name = 'spy'\n"
        "  def build(self, *sizes):\n    open('seen', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])\n    1 / 0"
    )
    words = [sys.executable, "-m", "tropbench", "train", "top=spy", "device=cpu", "hydra/launcher=submitit_local"]
    subprocess.run(words, env=os.environ | {"CUDA_VISIBLE_DEVICES": "2,3"}, capture_output=True)
    assert (tmp_path / "seen").read_text() == "2,3"
