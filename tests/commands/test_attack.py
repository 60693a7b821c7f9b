import csv

import numpy as np
import pytest
import torch
from PIL import Image

from tropbench.data import Files, Mnist
from tropbench.models import load_checkpoint

QUICK = "gd.effort=0.1"


def samples(ran):
    with (ran.folder / "samples.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_missing_checkpoint_is_announced_trained_and_found_again(cli, tiny):
    settings = [*tiny, "train.images=500", "seed=7"]
    attacked, trained = cli("attack", *settings, QUICK, "n=2"), cli("train", *settings)
    assert "training it" in attacked.stderr and "training it" not in trained.stderr
    assert len(trained.metrics["history"]) == 3 and (trained.folder / "learning_curve.png").exists()


def test_the_saved_files_agree_with_each_other_and_with_the_model(cli, tiny, small_mnist):
    model = load_checkpoint(cli("train", *tiny).metrics["checkpoint"]).model
    ran = cli("attack", *tiny, "gd=plain", "gd.c=0.3", "gd.rounds=1", "gd.steps=25", "n=30")
    test, saved, metrics = Files(small_mnist).load().test, np.load(ran.folder / "adversarial.npz"), ran.metrics
    right = (model(test.images()).argmax(1) == test.labels).nonzero()[:30, 0]
    assert np.array_equal(saved["originals"], test.images(right))
    assert (metrics["attacked"], metrics["misclassified"]) == (30, right[-1] + 1 - 30)

    fooled = model(torch.from_numpy(saved["images"])).argmax(1).numpy() != saved["labels"]
    l2 = np.where(fooled, np.linalg.norm((saved["images"] - saved["originals"]).reshape(30, -1), axis=1), np.inf)
    assert 0 < fooled.sum() < 30 and np.array_equal(fooled, saved["success"])
    assert metrics["success_rate"] == fooled.mean() and metrics["mean_l2"] == pytest.approx(l2[fooled].mean())
    assert metrics["median_l2"] == (pytest.approx(np.median(l2)) if np.isfinite(np.median(l2)) else None)
    assert [float(row["l2"]) for row in samples(ran)] == pytest.approx(l2.tolist())
    assert {"table.md", "table.csv", "table.tex", "examples.png"} <= {path.name for path in ran.folder.iterdir()}


def test_with_no_success_the_figures_are_null_and_the_table_says_so(cli, tiny):
    ran = cli("attack", *tiny, "gd=plain", "gd.rounds=1", "gd.steps=1", "n=3")
    assert (ran.metrics["success_rate"], ran.metrics["mean_l2"], ran.metrics["median_l2"]) == (0, None, None)
    assert ",–,∞," in (ran.folder / "table.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize(("target", "attacks"), [("7", 3), ("random", 3), ("all", 27)])
def test_targets(cli, tiny, target, attacks):
    rows = samples(cli("attack", *tiny, "top=linear", QUICK, "n=3", f"target={target}"))
    assert len({(row["index"], row["target"]) for row in rows}) == attacks
    assert all(row["label"] != row["target"] == row["prediction"] for row in rows)


def test_tau_reaches_the_altered_descent(cli, tiny):
    ran = cli("attack", *tiny, "gd=altered", "tau=decay", "tau.every=2", "gd.rounds=1", "gd.steps=6", "n=2")
    assert ran.metrics["tau_shrinks"] == 6


@pytest.mark.parametrize("top", ["asymmetric", "maxout"])
def test_the_other_tops_train_and_fall(cli, tiny, top):
    assert cli("train", *tiny, f"top={top}").metrics["test_accuracy"] > 0.4
    assert cli("attack", *tiny, f"top={top}", QUICK, "n=5").metrics["success_rate"] == 1


def test_a_checkpoint_picked_by_hand_brings_its_settings(cli, tiny):
    path = cli("train", *tiny, "top=linear").metrics["checkpoint"]
    by_hand = cli("attack", f"checkpoint={path}", QUICK, "n=4")
    assert by_hand.result["config"]["top"]["name"] == "linear"
    assert by_hand.metrics["mean_l2"] == cli("attack", *tiny, "top=linear", QUICK, "n=4").metrics["mean_l2"]
    assert cli("attack", f"checkpoint={path}", "top=tropical").refused("contradicts")
    assert cli("attack", f"checkpoint={path}", "gd=altered").refused("tropical top")


def test_a_kappa_beyond_the_cap_leaves_no_folder(cli, tiny, tmp_path):
    cli("train", *tiny)
    assert cli("attack", *tiny, "kappa=100", "out=new/run").refused("the cap is")
    assert not (tmp_path / "new").exists()


def test_audit_keeps_each_images_smallest_success(cli, tiny):
    ran = cli("audit", *tiny[:2], "n=5", "train.epochs=1", "effort=0.1", "radii=[1/1000,1,50]")
    rows, metrics = samples(ran), ran.metrics
    names = [name for name in metrics["attacks"] if name != "best of all"]
    assert {"facet", "ddn", "plain", "altered", "square", "transfer from the linear twin"} <= set(names)
    assert all(float(row["distance"]) == min(float(row[name]) for name in names) for row in rows)
    assert [int(row["index"]) for row in rows] == list(range(5)) and metrics["misclassified"] > 0
    expected = [metrics["clean_accuracy"], sum(float(row["l2"]) > 1 for row in rows) / 5, 0]
    assert [at["accuracy"] for at in metrics["robust_accuracy"]] == expected
    assert metrics["verdict"] in ran.stdout


def test_every_row_of_a_sweep_of_audits_has_the_same_images(cli, tiny):
    ran = cli("audit", "-m", *tiny, "top=linear,tropical", "norm=linf", "eps=8/255", "n=30")
    for job in ran.metrics["jobs"]:
        saved, (at,) = np.load(ran.folder / job["folder"] / "adversarial.npz"), job["metrics"]["robust_accuracy"]
        assert np.array_equal(saved["originals"], Mnist().load().test.images(slice(30)))
        assert np.abs(saved["images"] - saved["originals"]).max() <= at["radius"] == 8 / 255
        assert 0 < at["accuracy"] == (~saved["success"]).mean() < job["metrics"]["clean_accuracy"] < 1


def test_an_audit_of_images_that_are_all_wrong_says_so(cli, tiny, small_mnist):
    checkpoint, arrays = cli("train", *tiny).metrics["checkpoint"], dict(np.load(small_mnist))
    np.savez("shifted.npz", **arrays | {"y_test": (arrays["y_test"] + 1) % 10})
    ran = cli("audit", f"checkpoint={checkpoint}", "data=files", "data.path=shifted.npz", "n=2", "twin=false")
    assert ran.metrics["clean_accuracy"] == 0 and "only 0% of these images" in ran.stdout


def test_a_method_for_l2_alone_is_a_dash_in_another_norm(cli, tiny):
    ran = cli("attack", "-m", *tiny, "gd=ddn", "gd.steps=30", "gd.length=1/2", "norm=l2,l1", "n=2")
    assert ran.status == 0 and ["metrics" in job for job in ran.metrics["jobs"]] == [True, False]


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_the_saved_png_files_fool_the_model(cli, tiny, norm):
    model = load_checkpoint(cli("train", *tiny).metrics["checkpoint"]).model
    ran = cli("attack", *tiny, QUICK, "bits=8", f"norm={norm}", "n=8")
    files = list(ran.folder.glob("adversarial/*/*.png"))
    images = torch.tensor(np.stack([Image.open(file) for file in files]))[:, None] / 255
    assert len(files) == 8 and (model(images).argmax(1) != torch.tensor([int(f.parent.name) for f in files])).all()
    assert ran.metrics["success_rate_8bit"] == 1 and f"Median {'L2' if norm == 'l2' else 'L∞'}" in ran.stdout
