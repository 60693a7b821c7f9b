import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from tropbench.models import TropicalLayer

NETS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, outputs=10, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.dense, self.before, self.after = nn.Linear(784, outputs), before, after

    def forward(self, x):
        return self.after(self.dense(self.before(x).view(len(x), -1)))

def build(classes): return Net(classes)
def base(): return Net(20)
def softmax(): return Net(after=nn.Softmax(1))
def rounding(): return Net(before=torch.round)
def detached(): return Net(before=torch.detach)
def colour(): return nn.Conv2d(3, 4, 3)
"""


@pytest.fixture
def custom(cli, tiny, tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(NETS)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield lambda command, factory, *more: cli(command, *tiny, "model=custom", f"model.factory=my_nets:{factory}", *more)
    sys.modules.pop("my_nets", None)


@pytest.fixture
def weights(small_mnist, tmp_path):
    """A nearest-mean classifier."""
    data = np.load(small_mnist)
    means = torch.tensor(
        np.stack([data["x_train"][data["y_train"] == n].mean(0).ravel() / 255 for n in range(10)])
    ).float()
    state = {"dense.weight": means, "dense.bias": -means.square().sum(1) / 2}
    safetensors.torch.save_file(state, tmp_path / "w.safetensors")
    torch.save(state, tmp_path / "w.pt")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "nested.pt"
    )


def test_given_weights_are_attacked_as_they_are_in_any_format(custom, weights):
    files = ("w.safetensors", "w.pt", "nested.pt")
    runs = [custom("attack", "build", f"model.weights={file}", "n=4", "gd.effort=0.1") for file in files]
    assert len({ran.metrics["mean_l2"] for ran in runs}) == 1 and runs[0].metrics["success_rate"] == 1
    assert not any("training" in ran.stderr for ran in runs)


def test_a_base_gets_our_top_and_its_checkpoint_needs_the_factory(custom, cli):
    path = custom("train", "base", "top=tropical").metrics["checkpoint"]
    assert safetensors.torch.load_file(path)["2.weight"].shape == TropicalLayer(20, 10).weight.shape
    assert custom("attack", "base", f"checkpoint={path}", "gd=altered", "gd.rounds=1", "n=2").status == 0
    assert cli("attack", f"checkpoint={path}").refused("model.factory=my_nets:base")


def test_editing_the_factory_trains_anew(custom, tmp_path):
    before = custom("train", "build").metrics["checkpoint"]
    (tmp_path / "my_nets.py").write_text(NETS + "# edited")
    assert custom("train", "build").metrics["checkpoint"] != before


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        ("softmax", "probabilities"),
        ("base", "choose a top"),
        ("colour", "does not fit images"),
        ("absent", "no function"),
    ],
)
def test_an_unfit_model_is_refused_before_training(custom, factory, words):
    assert custom("attack", factory).refused(words)


def test_a_model_without_gradients_never_looks_robust(custom, weights):
    given = "model.weights=w.pt", "n=5"
    assert custom("attack", "detached", *given).refused("no gradient")
    assert custom("attack", "rounding", *given).refused("gradient is zero")
    verdict = custom("audit", "rounding", *given).metrics["verdict"]
    assert "gradient is zero at 100%" in verdict and "less robust" in verdict


class RunsCode:
    def __reduce__(self):
        return open, ("ran", "w")


def test_loading_weights_runs_no_code(custom, weights, tmp_path):
    torch.save(RunsCode(), tmp_path / "whole.pt")
    assert custom("attack", "build", "model.weights=whole.pt").refused("state_dict()")
    assert not (tmp_path / "ran").exists()
    assert custom("attack", "base", "model.weights=w.pt").refused("size mismatch")
