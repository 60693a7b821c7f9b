import csv

import numpy as np
import pytest
import torch

from tropbench.commands.detect import is_the_papers_setting
from tropbench.data import Mnist
from tropbench.detectors import DenoisedMargin, Denoising
from tropbench.detectors.sets import CleanCounts
from tropbench.models import load_checkpoint
from tropbench.runner.plan import plan
from tropbench.topology import diagrams, longest_bars

CLEAN = ["clean.fit=100", "clean.threshold=100", "clean.test=40"]
SHORT = ["detector.views=200", "detector.steps=40"]
QUICK = [*CLEAN, "n=2", "gd=ddn", "gd.steps=30"]


def samples(ran):
    with (ran.folder / "samples.csv").open() as file:
        return list(csv.DictReader(file))


def test_an_evaluation_reports_what_its_samples_show(cli, tiny):
    ran = cli("detect", *tiny, *QUICK, "kappa=[0,1]", *SHORT, "evasion.queries=42")
    rules, rows = ran.metrics["rules"], samples(ran)
    assert len(rules) == 12 and all({"accuracy", "f1", "auc", "false_positive_rate"} <= set(r) for r in rules.values())
    by_set = {kind: [row for row in rows if row["set"] == kind] for kind in ("clean", "attack", "ink", "noise")}
    for name, found in rules.items():
        clean, attacks = (np.array([float(row[name]) for row in by_set[kind]]) for kind in ("clean", "attack"))
        threshold = ran.metrics["thresholds"][name]
        assert found["accuracy"] == pytest.approx(np.mean([*(clean <= threshold), *(attacks > threshold)]))
        assert found["auc"] == pytest.approx(np.mean(np.sign(attacks[:, None] - clean)) / 2 + 0.5)

    indices = {kind: {int(row["index"]) for row in found} for kind, found in by_set.items()}
    assert len(indices["clean"]) == 40 and len(indices["attack"]) == 2 and not indices["clean"] & indices["attack"]
    ink = (Mnist().load().test.images(slice(600)) > 0).sum((1, 2, 3))
    assert by_set["ink"] and all(float(row["nonzero_pixels"]) <= ink[int(row["index"])] for row in by_set["ink"])
    for level in ran.metrics["by_kappa"]:
        assert 0 < level["attack"]["count"] <= level["attack"]["tried"] == 18
        assert level["noise"]["mean_l2"] == pytest.approx(level["attack"]["mean_l2"], rel=0.15)
    evasion = ran.metrics["evasion"]
    for index, fools, evades in zip(
        sorted(indices["attack"]), evasion["fools"]["l2"], evasion["evades"]["l2"], strict=True
    ):
        own = [row for row in rows if row["set"] in ("attack", "rounded", "ink") and int(row["index"]) == index]
        assert 0 < fools <= min(float(row["l2"]) for row in own)
        assert (evades or np.inf) <= min([float(row["l2"]) for row in own if row["flagged"] == "False"], default=np.inf)
    found = np.array([each or np.inf for each in evasion["evades"]["l2"]])
    assert np.isfinite(found).any() and evasion["evades"]["shares"] == [np.mean(found <= r) for r in evasion["radii"]]
    assert len(ran.result["figures"]) == 6 and all((ran.folder / name).exists() for name in ran.result["figures"])
    assert "Published" not in ran.stdout


def test_by_default_a_range_of_attacks_is_tried_and_nothing_is_fitted_twice(cli, tiny, monkeypatch):
    words = [
        "detect",
        *tiny,
        *CLEAN,
        "n=12",
        "gd.effort=0.1",
        "detector=denoising",
        "detector.steps=40",
        "evasion.queries=0",
    ]
    ran = cli(*words, "attacks.large=0.2")
    rows, sets, own = samples(ran), ran.metrics["by_attack"], ran.metrics["rules"]["denoising"]
    names = [each["name"] for each in sets]
    assert names[:6] == ["FGSM 0.0314", "FGSM 0.2", "PGD 0.0314", "PGD 0.2", "L2 PGD 1", "facet κ=0"]
    assert len(names) == 10 and names[-2:] == ["noise 0.05", "noise 0.2"]
    flags = [[row["flagged"] == "True" for row in rows if row["name"] == name] for name in names]
    assert [len(each) for each in flags] == [each["count"] for each in sets] and sets[1]["count"] <= sets[3]["count"]
    caught = [np.mean(each) for each in flags[:-2] if each]
    assert (own["mean_caught"], own["worst_caught"]) == pytest.approx((np.mean(caught), min(caught)))
    assert sets[5]["mean_l2"] < sets[7]["mean_l2"] and sets[4]["mean_l2"] == pytest.approx(1, abs=0.05)

    monkeypatch.setattr(Denoising, "fit", None)
    assert cli(*words).metrics["thresholds"] == ran.metrics["thresholds"]
    with pytest.raises(TypeError):
        cli(*words, "false_positive_rate=0.1")


def test_another_tools_attacks_are_scored_on_their_successes(cli, tiny, tmp_path):
    run = cli("attack", *tiny, "n=6", "bits=8", "gd.effort=0.1").folder
    with np.load(run / "adversarial.npz") as arrays:
        images, originals, labels = (arrays[name] for name in ("images", "originals", "labels"))
    images[:2] = originals[:2]
    np.savez("labelled.npz", images=images, labels=labels)
    np.savez("paired.npz", images=images, originals=originals)
    np.savez("dataset.npz", x_test=(255 * images).round().astype(np.uint8), y_test=labels)
    first = cli("detect", *tiny, *CLEAN, "detector=logit_margin", "images=labelled.npz")
    assert (first.metrics["successful"], first.metrics["caught"], first.metrics["images"]) == (4, 4, 6)
    for path, successes in {"paired.npz": 4, "dataset.npz": 4, run / "adversarial": 6}.items():
        metrics = cli("detect", *tiny, f"fitted={first.folder}", f"images={path}").metrics
        assert (metrics["successful"], metrics["caught_rate"]) == (successes, 1)
    np.savez("foreign.npz", images=images, labels=labels + 10)
    assert cli("detect", *tiny, "images=foreign.npz").refused("none of the model's classes")


def test_one_rule_comes_with_the_baselines_even_if_no_attack_succeeds(cli, tiny, monkeypatch):
    monkeypatch.setattr(DenoisedMargin, "steps", 2)
    weak = ["gd=plain", "gd.steps=1", "gd.rounds=1"]
    ran = cli("detect", *tiny, *CLEAN, *weak, "n=1", "detector=edge_count", "kappa=1", "evasion.queries=0")
    assert list(ran.metrics["rules"]) == [
        "edge_count",
        "denoised_margin",
        "mahalanobis",
        "logit_margin",
        "feature_squeezing",
        "nonzero_pixels",
    ]
    assert ran.metrics["rules"]["edge_count"]["accuracy"] is None
    assert {row["set"] for row in samples(ran)} == {"clean"}


def test_a_users_images_get_the_same_verdicts_however_they_are_saved(cli, tiny, tmp_path):
    run = cli("attack", *tiny, "n=5", "gd=ddn", "gd.steps=100").folder
    first = cli("detect", *tiny, *CLEAN, *SHORT, "false_positive_rate=0.1", f"images={run}")
    assert first.metrics["detector"] == "denoising"
    assert [row["verdict"] for row in samples(first)] == ["adversarial"] * 5

    with np.load(run / "adversarial.npz") as arrays:
        originals = arrays["originals"]
    np.save("floats.npy", originals)
    np.savez("bytes.npz", (255 * originals).round().astype(np.uint8).transpose(0, 2, 3, 1))
    floats, as_bytes = (
        samples(cli("detect", *tiny, f"images={name}", f"fitted={first.folder}"))
        for name in ("floats.npy", "bytes.npz")
    )
    assert floats == as_bytes and sum(row["verdict"] == "clean" for row in floats) >= 3
    assert cli("detect", *tiny, "top=linear", "images=floats.npy", f"fitted={first.folder}").status == 2


def test_clean_images_are_disjoint_from_each_other_and_from_attacked_ones():
    parts = CleanCounts(4000, 4000, 1950).draw(10_000, 0, torch.arange(50), avoided=range(1000))
    assert sorted(torch.cat(parts).tolist()) == list(range(50, 10_000))
    assert min(parts[0].min(), parts[1].min()) >= 1000


@pytest.mark.parametrize("name", ["images", "originals"])
def test_a_detector_is_not_fitted_on_the_images_that_it_scores_or_on_their_originals(cli, tiny, name):
    test = Mnist().load().test.images(slice(600))
    np.savez("own.npz", **{"images": test[:300] / 2} | {name: test[:300]})
    ran = cli("detect", *tiny, *CLEAN, "images=own.npz", "detector=wasserstein", "detector.references=1")
    with np.load(ran.folder / "detector.npz") as arrays:
        references = arrays["state.diagrams"]
    model = load_checkpoint(cli("train", *tiny).metrics["checkpoint"]).model
    bars = np.stack([longest_bars(each, 20) for each in diagrams(model, test)])
    sources = np.abs(references[:, None] - bars).sum((2, 3)).argmin(1)
    assert sources.min() >= 300


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["rho=1"], "rho must be at least 0 and below 1"),
        (["detector=edge_count", "detector.lifetime=-1"], "detector.lifetime must be at least 0"),
        (["kappa=[0,-1]"], "kappa must be at least 0"),
        (["false_positive_rate=0.0001"], "cannot be set from only 2000 clean images"),
        (["kappa=1", "attacks.small=0.01"], "no effect beside kappa"),
        (["fitted=x"], "fitted needs images"),
        (["fitted=x", "images=wide.npy", "rho=0.5"], "rho cannot change a detector that is already fitted"),
        (["images=missing.npy"], "does not exist"),
        (["images=."], "no adversarial.npz"),
        (["images=bright.npy"], "must lie in [0, 1]"),
        (["images=two.npz"], "must hold one array"),
        (["images=wide.npy"], "have shape (1, 28, 32), but the model takes (1, 28, 28)"),
        ([], "too few clean images: clean.fit, clean.threshold and clean.test ask for 3,000"),
        (["clean.fit=10", "clean.threshold=100", "clean.test=10"], "too few clean images to fit: class"),
        ([*QUICK, "rho=[0.5,0.5]"], "rho must have 1 value or 8"),
        ([*QUICK, "kappa=[0,100]"], "out of reach"),
    ],
)
def test_bad_input(cli, tiny, words, cause):
    np.save("bright.npy", np.full((2, 28, 28), 255.0))
    np.save("wide.npy", np.zeros((2, 28, 32)))
    np.savez("two.npz", a=np.zeros((2, 28, 28)), b=np.zeros(2))
    ran = cli("detect", *tiny, *words)
    assert ran.status == 2 and cause in ran.stderr.splitlines()[-1]


def test_the_papers_recipe_follows_its_protocol():
    settings = plan("detect", {"experiment": "homology_paper"}, multirun=False).settings
    assert is_the_papers_setting(settings) and settings.top.features == 1024
    assert (settings.n, settings.kappa, settings.clean.fit, settings.clean.test) == (50, (0, 20), 550, 450)
