"""Nothing stored comes back unless it still applies, however the model, the attack or the data changed."""

import importlib
import json
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tropbench.attacks import Facet, Victim, attack
from tropbench.data import Files, Mnist
from tropbench.errors import InputError
from tropbench.models import Blueprint, Custom, LeNet5, NoTop, Training, load_checkpoint, trained
from tropbench.store import code_digests
from tropbench.training import stored_checkpoint

FORMAT_1 = Path(__file__).parent / "fixtures" / "format1"
QUICK, BRIEF = Facet(effort=0.2), Training(epochs=1, images=300)
NETS = """
from pathlib import Path
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        from parts import ACTIVATION, DROPOUT
        hidden = nn.Linear(784, 16), ACTIVATION(), nn.Dropout(DROPOUT)
        self.layers = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, 10))
        self.gain = float(Path("gain.txt").read_text())

    def forward(self, x):
        import parts
        return self.layers(self.gain * (x - parts.MEAN))
"""
PARTS = "from torch import nn\nMEAN, ACTIVATION, DROPOUT, SIGN = 0.1, nn.ReLU, 0.0, -1\n"
OWN_OPTIONS = """
from dataclasses import dataclass
from tropbench.attacks import ConstantTau, Method
import parts

@dataclass(frozen=True)
class Walk(Method):
    name = "walk"

    def search(self, problem, points):
        for step in range(20):
            points = problem.clip(points + parts.SIGN * 0.02 * problem.evaluate(points).gradient.sign())
            yield (step + 1) / 20

@dataclass(frozen=True)
class Own(ConstantTau):
    name = "own"
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """A user's project. edit(file, old, new) changes it, as between two commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"nets.py": NETS, "parts.py": PARTS, "own.py": OWN_OPTIONS, "gain.txt": "1.0"}
    files |= {"conf/gd/walk.yaml": "module: own", "conf/tau/own.yaml": "module: own"}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    def forget():
        importlib.invalidate_caches()
        for name in ("nets", "parts", "own"):
            sys.modules.pop(name, None)

    def change(file, old, new):
        assert old in Path(file).read_text()
        Path(file).write_text(Path(file).read_text().replace(old, new))
        forget()

    yield change
    forget()


@pytest.fixture
def digits(small_mnist):
    return Files(small_mnist).load()


@pytest.fixture
def own(cli, edit, tiny, digits):
    """Runs a command on the user's network, with its weights in a file."""
    model = trained(Blueprint(Custom("nets:Net"), NoTop(), train=Training(epochs=2)), digits, "first").model
    torch.save(model.state_dict(), "w.pt")
    words = [*tiny[:2], "model=custom", "model.factory=nets:Net", "model.weights=w.pt", "n=6"]
    return lambda command, *more: cli(command, *words, *more)


@pytest.mark.parametrize("change", [("parts.py", "0.1,", "0.12,"), ("gain.txt", "1.0", "1.01")])
def test_an_attack_on_a_changed_model_is_that_of_an_empty_store(own, edit, change):
    first, again = (own("attack", "gd.effort=0.2").metrics for _ in range(2))
    edit(*change)
    after, fresh = (own("attack", "gd.effort=0.2", *more).metrics for more in ([], ["store=empty"]))
    assert (first["reused"], again["reused"], after["success_rate"]) == (0, 1, 1)
    assert after["mean_l2"] == pytest.approx(fresh["mean_l2"], rel=1e-3) and after["mean_l2"] != first["mean_l2"]


@pytest.mark.parametrize(
    "change", [("parts.py", "nn.ReLU", "nn.Tanh"), ("parts.py", "0.0,", "0.5,"), ("gain.txt", "1.0", "2.0")]
)
def test_a_changed_network_is_trained_anew_and_the_old_checkpoint_stays(edit, digits, change):
    blueprint = Blueprint(Custom("nets:Net"), NoTop(), train=BRIEF)
    first = trained(blueprint, digits, "store")
    content = first.path.read_bytes()
    edit(*change)
    second, fresh = trained(blueprint, digits, "store"), trained(blueprint, digits, "empty")
    assert second.history == fresh.history != first.history and first.path.read_bytes() == content
    assert stored_checkpoint(blueprint, digits, "store").path == second.path
    edit(change[0], change[2], change[1])
    assert stored_checkpoint(blueprint, digits, "store").path == first.path


def test_a_checkpoint_picked_by_hand_is_refused_once_its_code_answers_otherwise(edit, digits):
    path = trained(Blueprint(Custom("nets:Net"), NoTop(), train=BRIEF), digits, "store").path
    edit("parts.py", "nn.ReLU", "nn.Tanh")
    with pytest.raises(InputError, match="code has changed"):
        load_checkpoint(path, Custom("nets:Net"))


def test_an_interrupted_training_of_other_code_is_not_resumed(edit, digits):
    def stop(label, done, total):
        if done > 0.6 * total:
            raise KeyboardInterrupt

    blueprint = Blueprint(Custom("nets:Net"), NoTop(), train=replace(BRIEF, epochs=2))
    with pytest.raises(KeyboardInterrupt):
        trained(blueprint, digits, "store", progress=stop)
    edit("gain.txt", "1.0", "2.0")
    assert trained(blueprint, digits, "store").history == trained(blueprint, digits, "empty").history


def test_a_mended_helper_of_a_users_attack_takes_effect(own, edit):
    edit("parts.py", "-1", "+1")
    assert [own("attack", "gd=walk").metrics[key] for key in ("success_rate", "reused")] == [0, 1]
    edit("parts.py", "+1", "-1")
    assert own("attack", "gd=walk").metrics["success_rate"] == 1


def test_an_edited_tau_takes_effect(cli, tiny, edit):
    words = ["attack", *tiny, "gd=altered", "tau=own", "gd.rounds=1", "gd.steps=3", "n=2"]
    assert [cli(*words).metrics["reused"] for _ in range(2)] == [0, 1]
    edit("own.py", '"own"', '"own"\n    def updated(self, tau, offsets, step): return tau / 2')
    assert cli(*words).metrics["tau_shrinks"] == 6


def test_code_is_followed_through_packages_without_being_run(edit):
    Path("pack").mkdir()
    sources = {
        "__init__": "raise SystemExit",
        "first": "def f():\n  from . import second",
        "second": "import numpy, parts",
    }
    for name, text in (sources | {"unused": ""}).items():
        Path(f"pack/{name}.py").write_text(text)
    assert list(code_digests(["pack.first"])) == ["pack", "pack.first", "pack.second", "parts"]


class Scaled(nn.Module):
    """Neither its factor nor its derivative shows in its tensors."""

    def __init__(self, factor=1.0, detached=0):
        super().__init__()
        torch.manual_seed(0)
        self.dense, self.factor, self.detached = nn.Linear(12, 4), factor, detached
        self.register_buffer("shift", torch.full((), 0.5), persistent=False)

    def forward(self, x):
        x = torch.cat([x[:, : self.detached].detach(), x[:, self.detached :]], 1)
        return self.dense(self.factor * (x - self.shift))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.dense.weight.data.mul_(torch.linspace(0.9, 1.1, 12)),
        lambda model: model.shift.add_(0.01),
        lambda model: setattr(model, "factor", 1.2),
        lambda model: setattr(model, "detached", 6),
    ],
)
def test_one_store_in_python_serves_any_number_of_models(tmp_path, change):
    model, images = Scaled(), torch.rand(6, 12)
    labels = model(images).argmax(1)
    assert [attack(model, images, labels, gd=QUICK, store=str(tmp_path)).reused for _ in range(2)] == [0, 1]
    change(model)
    after = attack(model, images, labels, gd=QUICK, store=tmp_path)
    assert not after.reused and torch.equal(after.l2, attack(model, images, labels, gd=QUICK).l2)


def test_a_stored_search_that_is_damaged_or_no_longer_fools_is_done_again(tmp_path, monkeypatch):
    model, images = Scaled(), torch.rand(6, 12)
    victim = Victim(model, images)

    def run():
        return attack(victim, images, model(images).argmax(1), gd=QUICK, store=tmp_path)

    first, (path,) = run(), tmp_path.rglob("*.npz")
    np.savez(path, **dict(np.load(path)) | {"images": images.lerp(first.images, 0.9).numpy()})
    spoilt = run()
    path.write_bytes(path.read_bytes()[:100])
    damaged = run()
    monkeypatch.setattr("tropbench.attacks.search.release", lambda: "the next")
    assert first.success.all()
    assert all(not each.reused and torch.equal(each.l2, first.l2) for each in (spoilt, damaged, run()))


@pytest.mark.parametrize("sweep", [[], ["-m", "kappa=0,1"]])
def test_resume_names_what_changed(own, edit, sweep, monkeypatch):
    def resume():
        return own("attack", *sweep, "gd.effort=0.1", "out=run", "resume=true")

    assert resume().metrics == resume().metrics
    weights = Path("w.pt").read_bytes()
    torch.save({key: 2 * value for key, value in torch.load("w.pt").items()}, "w.pt")
    assert resume().refused("cannot resume", "model.weights")
    Path("w.pt").write_bytes(weights)
    for change, named in {("parts.py", "-1", "+1"): "parts", ("gain.txt", "1.0", "2.0"): "the model's answers"}.items():
        edit(*change)
        assert resume().refused(named)
        edit(change[0], change[2], change[1])
    assert resume().status == 0
    monkeypatch.setattr("tropbench.runner.execute.release", lambda: "the next")
    assert resume().refused("tropbench's code")


def test_resume_notices_other_test_images(cli, small_mnist):
    arrays = dict(np.load(small_mnist))
    words = ["train", "data=files", "data.path=d.npz", "train.epochs=1", "train.images=99", "out=run", "resume=true"]
    np.savez("d.npz", **arrays)
    assert cli(*words).status == 0
    np.savez("d.npz", **arrays | {"x_test": arrays["x_test"][::-1]})
    assert cli(*words).refused("the data")


@dataclass(frozen=True)
class WithRelus(LeNet5):
    def base(self, shape):
        return [nn.ReLU() if isinstance(layer, nn.Tanh) else layer for layer in super().base(shape)]


def test_a_subclass_without_a_name_of_its_own_comes_back_as_itself(digits, tmp_path):
    parent, child = (trained(Blueprint(base, train=BRIEF), digits, tmp_path) for base in (LeNet5(), WithRelus()))
    again = trained(Blueprint(WithRelus(), train=BRIEF), digits, tmp_path)
    assert again.path == child.path != parent.path and isinstance(again.model[2], nn.ReLU)
    with pytest.raises(InputError, match="code has changed"):
        load_checkpoint(child.path)


@pytest.fixture
def store_of_0_2_0(tmp_path):
    """The fixture under the name that release 0.2.0 gave it."""
    (tmp_path / "checkpoints").mkdir()
    path = shutil.copy(
        FORMAT_1 / "checkpoint.safetensors", tmp_path / "checkpoints" / "lenet5-tropical-9aee2a0c1520d084.safetensors"
    )
    return load_checkpoint(path).blueprint, Mnist().load(), tmp_path


def test_a_checkpoint_of_0_2_0_is_found_also_after_a_setting_is_added(store_of_0_2_0):
    @dataclass(frozen=True)
    class Later(Training):
        warm_up: int = 0

    blueprint, *where = store_of_0_2_0
    assert stored_checkpoint(blueprint, *where)
    assert stored_checkpoint(replace(blueprint, train=Later(**vars(blueprint.train))), *where)
    assert not stored_checkpoint(replace(blueprint, train=Later(**vars(blueprint.train), warm_up=1)), *where)


def test_a_release_that_changes_a_network_or_the_loop_finds_no_checkpoint(store_of_0_2_0, digits, monkeypatch):
    new = Blueprint(train=BRIEF), digits, store_of_0_2_0[2]
    trained(*new)
    with monkeypatch.context() as patch:
        patch.setattr(nn.Tanh, "forward", lambda self, x: x.sigmoid())
        assert not stored_checkpoint(*new) and not stored_checkpoint(*store_of_0_2_0)
    assert stored_checkpoint(*new)
    monkeypatch.setattr("tropbench.training.blueprint.REVISION", 2)
    assert not stored_checkpoint(*new) and not stored_checkpoint(*store_of_0_2_0)


def test_the_loop_trains_what_its_revision_promises(store_of_0_2_0, tmp_path):
    """If this fails, the same settings now train other weights: raise REVISION, and make the fixture anew."""
    blueprint, mnist, store = store_of_0_2_0
    released, now = stored_checkpoint(blueprint, mnist, store), trained(blueprint, mnist, tmp_path / "empty")
    assert [epoch.loss for epoch in now.history] == pytest.approx([epoch.loss for epoch in released.history], rel=0.01)


def test_a_damaged_checkpoint_in_the_store_is_trained_anew_beside_it(digits, tmp_path):
    first = trained(Blueprint(train=BRIEF), digits, tmp_path)
    first.path.write_bytes(cut := first.path.read_bytes()[:-9])
    assert trained(Blueprint(train=BRIEF), digits, tmp_path).history == first.history and first.path.read_bytes() == cut


def test_weights_edited_on_purpose_load_without_their_checksum(digits, tmp_path):
    path = trained(Blueprint(train=BRIEF), digits, tmp_path).path
    with safetensors.safe_open(path, "pt") as file:
        metadata = {key: value for key, value in file.metadata().items() if key != "sha256"}
    doubled = {key: 2 * value for key, value in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(doubled, tmp_path / "edited.safetensors", metadata)
    assert json.loads(metadata["evidence"])
    torch.testing.assert_close(load_checkpoint(tmp_path / "edited.safetensors").model.state_dict(), doubled)
