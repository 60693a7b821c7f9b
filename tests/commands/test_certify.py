import csv
from dataclasses import replace

import numpy as np
import pytest

from tropbench.commands import certify as command


def columns(ran, *names):
    with (ran.folder / "samples.csv").open() as file:
        rows = list(csv.DictReader(file))
    return (np.array([float(row[name]) for row in rows]) for name in names)


def test_the_curves_are_those_of_the_samples(cli, tiny):
    ran = cli("certify", *tiny, "n=4", "norm=l2", "effort=0.2", "radii=[0.01,0.3,20]")
    radius, distance = columns(ran, "radius", "distance")
    assert (radius[distance > 0] > 0).all() and (radius <= distance).all() and (ran.folder / "robustness.png").exists()
    for at in ran.metrics["certified_accuracy"]:
        assert (at["proved"], at["broken"]) == (np.mean(radius >= at["radius"]), np.mean(distance <= at["radius"]))
    assert ran.metrics["mean_radius"] == pytest.approx(radius[distance > 0].mean())


@pytest.mark.parametrize(
    "top, training",
    {
        "tropical": ["train.rate=0.01"],
        "linear": [],
        "maxout": ["train.rate=0.01"],
        "asymmetric": ["train.rate=0.005", "train.epochs=6", "top.features=16"],
    }.items(),
)
def test_training_for_intervals_proves_what_ordinary_training_does_not(cli, tiny, top, training):
    words = ["certify", *tiny, "model=normed_cnn", f"top={top}", "eps=0.05", "n=30", "effort=0", "train.batch_size=32"]
    words = [word for word in words if word != "train.epochs=3" or top != "asymmetric"] + training
    metrics = cli(*words, "objective=interval", "objective.eps=0.05", "objective.ramp=0.5").metrics
    assert metrics["proved"] > 0.5 and metrics["proved"] + metrics["broken"] + metrics["open"] == pytest.approx(1)
    if top == "linear":
        assert cli(*words).metrics["proved"] == 0


def test_a_radius_beyond_an_attack_stops_the_run(cli, tiny, monkeypatch):
    def inflated(*args, whole=command.certify, **options):
        found = whole(*args, **options)
        return replace(found, radius=found.radius + 0.5)

    monkeypatch.setattr(command, "certify", inflated)
    ran = cli("certify", *tiny, "n=2", "effort=0")
    assert ran.status == 1 and "THE PROOF IS WRONG: test image 0" in ran.stderr and not ran.folder


def test_a_layer_without_bounds_is_refused_before_training(cli, tiny, tmp_path):
    source = "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.GELU())"
    (tmp_path / "smooth.py").write_text(source)
    ran = cli("certify", *tiny, "model=custom", "model.factory=smooth:build")
    assert ran.refused("no bounds for gelu", "GELU")
    assert cli("train", "objective=interval", "objective.norm=l2").refused("objective.norm must be linf")
