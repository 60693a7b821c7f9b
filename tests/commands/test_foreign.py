"""Models, weights and data as people really have them, through the command line."""

import argparse
import csv
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from tropbench.data import Files, Mnist
from tropbench.models import Custom, TropicalLayer, load_checkpoint

QUICK = ["gd.effort=0.05", "n=4"]
NETS = """
import types
import torch
from torch import nn
from tropbench.models import TropicalLayer

class Net(nn.Module):
    def __init__(self, num_classes=10, after=lambda logits, x: logits):
        super().__init__()
        self.dense, self.after = nn.Linear(784, num_classes), after

    def forward(self, x):
        return self.after(self.dense(x.flatten(1)), x)

def pretrained(after=lambda logits, x: logits):
    net = Net(after=after)
    net.load_state_dict(torch.load("w.pt"))
    return net

def seeded(): torch.manual_seed(3); return Net()
def seeded_pretrained(): torch.manual_seed(3); return pretrained()
def named(): return pretrained(lambda logits, x: types.SimpleNamespace(logits=logits, hidden=x.flatten(1)))
def pair(): return pretrained(lambda logits, x: (x.flatten(1), logits))
def twice(): return pretrained(lambda logits, x: (-logits, logits))
def squeezed(): return pretrained(lambda logits, x: logits.squeeze())
def half(): return pretrained().bfloat16()
def compiled(): return torch.compile(pretrained())
def function(): net = pretrained(); return lambda x: net(x)
def sized(width): return nn.Sequential(nn.Flatten(), nn.Linear(784, width), TropicalLayer(width, 10))
def tropical(): return sized(6)

def base(frozen=False):
    return nn.Sequential(nn.Conv2d(1, 4, 7, 7), nn.BatchNorm2d(4), nn.Dropout()).requires_grad_(not frozen)
"""


@pytest.fixture(scope="module")
def digits():
    return Mnist().load().test.subset(slice(600))


@pytest.fixture
def state(digits):
    """A nearest-mean classifier."""
    means = torch.stack([digits.images()[digits.labels == label].mean(0).flatten() for label in range(10)])
    return {"dense.weight": means, "dense.bias": -means.square().sum(1) / 2}


@pytest.fixture
def run(cli, tmp_path, monkeypatch, state, small_mnist):
    Path("nets.py").write_text(NETS)
    torch.save(state, "w.pt")
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(command, factory, *more, data=small_mnist):
        return cli(command, "model=custom", f"model.factory=nets:{factory}", "data=files", f"data.path={data}", *more)

    yield run
    sys.modules.pop("nets", None)


def samples(ran):
    with (ran.folder / "samples.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def save_folders(root, split, names=tuple("0123456789")):
    for index, (pixels, label) in enumerate(zip(split.pixels, split.labels.tolist(), strict=True)):
        Path(root, names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[0].numpy()).save(Path(root, names[label], f"{index}.png"))
    return root


@pytest.mark.parametrize(
    "factory", ["pretrained", "seeded_pretrained", "named", "pair", "squeezed", "half", "compiled", "function"]
)
def test_a_factorys_trained_network_is_attacked_as_it_is_whatever_it_returns(run, factory):
    ran, usual = run("attack", factory, *QUICK), run("attack", "Net", "model.weights=w.pt", *QUICK)
    assert "training" not in ran.stderr and not ran.metrics["evaluated"]["trained_by_tropbench"]
    assert ran.metrics["mean_l2"] == pytest.approx(usual.metrics["mean_l2"], rel=0.02)
    assert f"Evaluated nets:{factory}, with the weights that it came with" in ran.stdout


def test_what_is_unclear_about_a_model_is_settled_by_a_key(run):
    assert run("attack", "twice", *QUICK).refused("model.output")
    assert run("attack", "twice", "model.output=1", *QUICK).metrics["success_rate"] == 1
    assert run("attack", "sized", *QUICK).refused("model.args")
    for words in (["seeded"], ["pretrained", "model.trained=false"], ["sized", "model.args.width=5"]):
        assert run("attack", *words, "train.epochs=1", *QUICK).metrics["evaluated"]["trained_by_tropbench"]


def test_a_torchscript_file_is_named_as_one(run):
    with zipfile.ZipFile("net.pt", "w") as archive:  # torch can no longer write or run one.
        archive.writestr("net/constants.pkl", b"")
    assert run("attack", "Net", "model.weights=net.pt").refused("TorchScript", "state_dict")


def test_mean_and_std_are_inside_the_model_and_in_the_result(run, state):
    weight = state["dense.weight"]
    torch.save({"dense.weight": 0.25 * weight, "dense.bias": state["dense.bias"] + 0.5 * weight.sum(1)}, "scaled.pt")
    ran = run("attack", "Net", "model.weights=scaled.pt", "model.mean=0.5", "model.std=1/4", *QUICK)
    assert ran.metrics["mean_l2"] == pytest.approx(run("attack", "pretrained", *QUICK).metrics["mean_l2"], rel=0.01)
    assert ran.metrics["evaluated"]["input_scaling"] == "pixels in [0, 1], less (0.5), over (0.25)"
    assert run("attack", "Net", "model.mean=[0.5,0.5,0.5]").refused("model.mean has 3 numbers")
    assert run("attack", "Net", "model.mean=123.7").refused("pixels in [0, 1]")


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(3)}, "path": Path("x")},
        lambda state: {"net": state, "accuracy": np.float64(0.9), "history": np.arange(3)},
        lambda state: prefixed("module._orig_mod.backbone.", state),
        lambda state: {"model": state, "ema": {key: 0 * value for key, value in state.items()}},
        lambda state: {"weights": state, "args": argparse.Namespace(rate=0.1)},
    ],
)
def test_weights_are_found_however_a_training_script_packed_them(run, state, pack):
    torch.save(pack(state), "last.ckpt")
    run("attack", "Net", "--cfg", "job")
    torch.testing.assert_close(Custom("nets:Net", Path("last.ckpt")).made((1, 28, 28), 10).state_dict(), state)


def test_safetensors_may_have_a_prefix_and_tied_weights(monkeypatch, tmp_path):
    def tied():
        network = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        network[1].weight = network[0].weight
        return network

    saved = nn.ModuleDict({"model": tied()})
    safetensors.torch.save_model(saved, tmp_path / "w.safetensors")
    monkeypatch.setattr(Custom, "_factory", lambda self: tied)
    found = Custom("a:b", tmp_path / "w.safetensors").made((4,), 4)
    torch.testing.assert_close(found.state_dict(), saved["model"].state_dict())


def test_several_sets_of_weights_or_the_wrong_ones_are_refused_with_their_keys(run, state):
    torch.save({"student": {key: 0 * value for key, value in state.items()}, "teacher": state}, "two.pt")
    assert run("attack", "Net", "model.weights=two.pt").refused("model.key=student or teacher")
    assert run("attack", "Net", "model.weights=two.pt", "model.key=teacher", *QUICK).metrics["clean_accuracy"] > 0.5
    torch.save({"classifier." + "long" * 60: torch.ones(1)}, "other.pt")
    assert run("attack", "Net", "model.weights=other.pt").refused("dense.bias, dense.weight", "long" * 60)


@pytest.mark.parametrize("words", [["model.frozen=true"], ["model.args.frozen=true"]])
def test_a_frozen_base_keeps_its_statistics_and_is_run_once(run, words, monkeypatch):
    seen, forward = [], nn.BatchNorm2d.forward
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda self, x: seen.append(len(x)) or forward(self, x))
    ran = run("train", "base", "top=linear", "train.epochs=5", "train.rate=0.01", *words)
    assert 2000 <= sum(seen) < 2 * 2000 and ran.metrics["test_accuracy"] > 0.5
    custom = Custom("nets:base", args={"frozen": True})
    checkpoint = load_checkpoint(ran.metrics["checkpoint"], custom)
    before = checkpoint.blueprint.build(checkpoint.shape, 10)
    torch.testing.assert_close(checkpoint.model[0].state_dict(), before[0].state_dict(), rtol=0, atol=0)


def test_a_tropical_top_on_a_frozen_base_learns_from_few_images(run):
    words = ["model.frozen=true", "top=tropical", "train.epochs=2", "train.images=300"]
    assert run("train", "base", *words).metrics["test_accuracy"] > 0.3


def test_a_frozen_base_keeps_its_statistics_in_adversarial_training_too(run):
    words = ["model.frozen=true", "top=linear", "train.epochs=1", "train.images=200", "objective=pgd"]
    tensors = safetensors.torch.load_file(run("train", "base", *words).metrics["checkpoint"])
    assert not tensors["0.1.running_mean"].any() and not tensors["0.1.num_batches_tracked"]


def test_a_model_that_needs_no_training_gets_every_picture_and_its_classes_by_name(run, digits):
    names = tuple(f"{letter}é" for letter in "abcdefghij")
    ran = run(
        "attack", "pretrained", "gd.effort=0.05", "n=8", data=save_folders("pics", digits.subset(slice(150)), names)
    )
    rows = samples(ran)
    assert ran.metrics["evaluated"]["test_images"] == 150 and len({row["label"] for row in rows}) >= 6
    assert all(Path(row["source"]).parent.name == row["label_name"] == names[int(row["label"])] for row in rows)


def test_classes_in_another_order_are_refused_with_the_order_that_fits(run, digits):
    names = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
    folder = save_folders("pics", digits.subset(slice(200)), names)
    ran = run("attack", "pretrained", *QUICK, data=folder)
    assert ran.refused("another order", "zero:0", "nine:9")
    Path("names.txt").write_bytes(("\ufeff" + "\r\n".join(names) + "\r\n").encode())
    for given in (ran.stderr.split("'")[1], f"data.classes=[{','.join(names)}]", "data.classes=names.txt"):
        rows = samples(run("attack", "pretrained", *QUICK, given, data=folder))
        assert all(names[int(row["label"])] == Path(row["source"]).parent.name for row in rows)


def test_numbered_folders_that_the_model_learnt_in_the_order_of_text_are_refused(run):
    places = np.eye(784, dtype=np.uint8)[:12].reshape(12, 28, 28) * 255
    for output, name in enumerate(sorted(map(str, range(12)))):
        Path("pics", name).mkdir(parents=True)
        for copy in range(4):
            Image.fromarray(places[output] // (copy + 1)).save(f"pics/{name}/{copy}.png")
    torch.save({"dense.weight": torch.eye(784)[:12], "dense.bias": torch.zeros(12)}, "twelve.pt")
    ran = run("attack", "Net", "model.args.num_classes=12", "model.weights=twelve.pt", data="pics")
    assert ran.refused("another order", "10:2")


def test_data_may_have_fewer_classes_than_the_model_or_none(run, digits):
    few = digits.subset(torch.isin(digits.labels, torch.tensor([3, 7])))
    assert {row["label"] for row in samples(run("attack", "pretrained", *QUICK, data=save_folders("few", few)))} == {
        "3",
        "7",
    }
    folder = save_folders("named", few, "abcxefgyij")
    assert run("attack", "pretrained", data=folder).refused("data.classes")
    assert run("attack", "pretrained", *QUICK, "data.classes={x:3,y:7}", data=folder).metrics["clean_accuracy"] > 0.5
    loose = run("audit", "pretrained", "n=5", "eps=50", data="few/3")
    assert loose.metrics["clean_accuracy"] is None and loose.metrics["attacked"] == 5
    assert "labelled by the model itself" in loose.stdout and run("train", "Net", data="few/3").refused(
        "no class's folder"
    )


def test_a_test_set_alone_with_labels_from_1_and_sorted_by_class(run, digits):
    order = digits.labels.argsort()
    np.savez("test.npz", x_test=digits.pixels[order], y_test=digits.labels[order] + 1)
    rows = samples(run("attack", "pretrained", "gd.effort=0.05", "n=12", "target=all", data="test.npz"))
    assert len(rows) == 12 * 9 and len({row["label"] for row in rows}) >= 7
    assert all(digits.labels[order[int(row["source"])]] + 1 == int(row["label_name"]) for row in rows)
    assert run("attack", "Net", data="test.npz").refused("only a test set")


def test_a_checkpoint_is_never_tested_on_its_training_pictures_after_files_are_added(cli, digits):
    folder = save_folders("pics", digits.subset(slice(200)))
    path = cli("train", "data=files", f"data.path={folder}", "train.epochs=1").metrics["checkpoint"]
    trained_on = set(Files(Path("pics").absolute()).load().train.sources)
    for index in range(3):
        Image.fromarray(digits.pixels[300 + index, 0].numpy()).save(f"pics/0/!{index}.png")
    tested = {
        row["source"] for row in samples(cli("audit", f"checkpoint={path}", "eps=1e-4", "n=200", "data.channels=1"))
    }
    assert 20 < len(tested) < 60 and not tested & trained_on


def test_a_checkpoint_of_0_2_0_keeps_the_split_that_it_was_trained_with(cli, digits):
    np.savez("own.npz", images=digits.pixels, labels=digits.labels)
    fixture = Path(__file__).parents[1] / "fixtures" / "format1" / "checkpoint.safetensors"
    with safetensors.safe_open(fixture, "pt") as file:
        header = file.metadata()["tropbench"].replace('{"name": "mnist"}', '{"name": "files", "path": "own.npz"}')
    safetensors.torch.save_file(safetensors.torch.load_file(fixture), "old.safetensors", {"tropbench": header})
    tested = [int(row["source"]) for row in samples(cli("audit", "checkpoint=old.safetensors", "eps=1e-4", "n=600"))]
    assert tested == torch.randperm(600, generator=torch.Generator().manual_seed(0))[:120].tolist()


def test_results_are_the_same_when_they_are_written_in_parts(run, monkeypatch):
    words = ["audit", "pretrained", "n=230", "norm=linf", "eps=0.05", "effort=0.05"]
    whole = run(*words)
    monkeypatch.setattr("tropbench.attacks.selection._LEAST_BATCHES", 1)
    monkeypatch.setattr("tropbench.attacks.selection._PIXELS_AT_ONCE", 1)
    parts = run(*words)
    assert parts.metrics["robust_accuracy"] == whole.metrics["robust_accuracy"]
    saved, expected = (np.load(ran.folder / "adversarial.npz") for ran in (parts, whole))
    assert all(np.array_equal(saved[name], expected[name]) for name in ("originals", "labels", "success"))


def test_detect_scores_a_folder_of_pictures(cli, tiny, digits):
    Path(save_folders("pics", digits.subset(slice(5))), "notes.txt").write_text("x")
    ran = cli(
        "detect", *tiny, "images=pics", "detector=logit_margin", "clean.fit=100", "clean.threshold=100", "clean.test=9"
    )
    assert len({row["source"] for row in samples(ran)}) == 5 and "notes.txt" in ran.stdout


def test_bisector_reads_a_users_own_weights(run, cli):
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 6), TropicalLayer(6, 10))
    torch.save({"net": network.state_dict()}, "mine.pt")
    assert cli("bisector", "checkpoint=mine.pt").refused("factory=")
    closest = cli("bisector", "checkpoint=mine.pt", "factory=nets:tropical").metrics["pairs"][0]
    difference = network[2].weight[closest["classes"]].diff(dim=0).detach()
    assert closest["distance"] == pytest.approx(float(difference.max() - difference.min()))


def test_timm_gives_the_preprocessing_and_imagenets_folders_the_labels(cli, monkeypatch):
    import timm

    name, create = "test_resnet.r160_in1k", timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name, zero_init_last=False))
    for synset, size in {"n01443537": (200, 300), "n02123045": (333, 170)}.items():
        Path("val", synset).mkdir(parents=True)
        Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50).convert("RGB").save(f"val/{synset}/a.jpg")
    words = ["model=timm", "data=files", "data.path=val", "norm=linf", "eps=4/255"]
    ran = cli("audit", f"model.id={name}", *words)
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict()), normalize=False
    )
    expected = torch.stack([transform(Image.open(row["source"])) for row in samples(ran)]) / 255
    assert np.array_equal(np.load(ran.folder / "adversarial.npz")["originals"], expected)
    assert [(row["label"], row["label_name"]) for row in samples(ran)] == [("1", "goldfish"), ("281", "tabby")]
    assert cli("audit", "model.id=resnet18.a1_in1", *words).refused("did you mean resnet18.a1_in1k")
