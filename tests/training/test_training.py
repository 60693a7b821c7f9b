import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn

from tropbench.attacks import attack
from tropbench.data import Dataset, Files, Split
from tropbench.errors import InputError
from tropbench.models import (
    Blueprint,
    LeNet5,
    LinearTop,
    ModifiedLeNet5,
    ResNet18,
    SmallCnn,
    Training,
    TropicalTop,
    WideCnn,
    accuracy,
    load_checkpoint,
    trained,
)
from tropbench.training import PgdTraining, Standard, Trades
from tropbench.training.loop import Epoch

BRIEF = Blueprint(LeNet5(dropout=0.1), train=Training(epochs=3, images=300))


@pytest.fixture(scope="module")
def digits(small_mnist):
    return Files(small_mnist).load()


def weight_shapes(model):
    return [tuple(layer.weight.shape) for layer in model if hasattr(layer, "weight")]


def test_the_networks_are_those_of_the_papers():
    literal = TropicalTop(features=10)
    assert weight_shapes(LeNet5().build((1, 28, 28), 10, literal)) == [
        (6, 1, 5, 5), (16, 6, 5, 5), (120, 400), (84, 120), (10, 84), (10, 10)
    ]  # fmt: skip
    assert weight_shapes(ModifiedLeNet5().build((1, 28, 28), 10, literal)) == [
        (64, 1, 3, 3), (64, 64, 3, 3), (64, 64, 3, 3), (64, 576), (10, 64), (10, 10)
    ]  # fmt: skip
    wide = WideCnn().build((1, 28, 28), 10, LinearTop(features=8))
    assert weight_shapes(wide) == [(32, 1, 5, 5), (8, 25088), (10, 8)]
    assert isinstance(wide[-2], nn.Dropout) and 0.19 < wide[3].weight.abs().max() <= 0.2


def test_resnet18_takes_small_images_of_any_channels():
    model = ResNet18().build((3, 8, 8), 5, TropicalTop(features=None))
    assert model[-1].weight.shape == (5, 512) and model(torch.rand(2, 3, 8, 8)).shape == (2, 5)


def test_the_schedule_cuts_after_five_stale_epochs_and_stops_after_three_cuts():
    settings, history = Training(epochs=99), []
    while (rate := settings.next_rate(history)) is not None:
        history.append(Epoch(rate, 0.0, min(len(history), 2) / 10))
    assert [epoch.rate for epoch in history] == pytest.approx([1e-3] * 8 + [1e-4] * 5 + [1e-5] * 5 + [1e-6] * 5)
    assert Training().next_rate([Epoch(1e-3, 0.0, n / 100) for n in range(32)]) is None


def test_validation_images_are_training_images_that_are_not_trained_on():
    train, validation = Training().divide(Split(torch.zeros(120, 1, 1, 1), torch.arange(120)))
    assert len(validation) == 10 and sorted([*train.labels, *validation.labels]) == list(range(120))


def test_it_learns_and_the_test_set_chooses_nothing(digits, tmp_path):
    blueprint = replace(BRIEF, train=Training(epochs=2, shift=0))
    model = trained(blueprint, digits, tmp_path / "a").model
    other_tests = Dataset(digits.train, digits.test.subset(slice(3)), digits.class_names)
    assert accuracy(model, digits.test) > 0.7
    same = trained(blueprint, other_tests, tmp_path / "b").model
    torch.testing.assert_close(same.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_interrupted_training_resumes_to_the_same_weights(digits, tmp_path):
    def stop_in_last_epoch(label, done, total):
        if done > 0.8 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(BRIEF, digits, tmp_path / "broken", progress=stop_in_last_epoch)
    shares = []
    resumed = trained(BRIEF, digits, tmp_path / "broken", progress=lambda _, done, total: shares.append(done / total))
    unbroken = trained(BRIEF, digits, tmp_path / "whole")
    assert shares[0] > 2 / 3 and resumed.history == unbroken.history
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_two_jobs_that_need_one_checkpoint_train_it_once(digits, tmp_path):
    first_steps = []

    def job(_):
        return trained(BRIEF, digits, tmp_path, progress=lambda _, done, total: first_steps.append(done == 1)).path

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(job, range(2)))) == 1
    assert sum(first_steps) == 1


def test_whatever_determines_a_model_changes_its_checkpoint(digits):
    changes = [
        {},
        {"seed": 1},
        {"top": LinearTop()},
        {"top": TropicalTop(10)},
        {"model": LeNet5()},
        {"train": Training()},
    ]
    names = {replace(BRIEF, **change).file_name(digits) for change in changes}
    names.add(BRIEF.file_name(Dataset(digits.train.subset(slice(-1)), digits.test, digits.class_names)))
    assert len(names) == len(changes) + 1


def test_a_checkpoint_never_imports_the_code_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    blueprint = {"model": {"name": "custom", "factory": "planted:build"}}
    header = {"format": 1, "blueprint": blueprint, "shape": [1, 2, 2], "classes": 2, "history": []}
    safetensors.torch.save_file({}, "theirs.safetensors", {"tropbench": json.dumps(header)})
    with pytest.raises(InputError, match="holds a custom model"):
        load_checkpoint("theirs.safetensors")
    assert not (tmp_path / "ran").exists()


def test_the_cosine_schedule_falls_to_nothing_and_sgd_learns(digits, tmp_path):
    settings = Training(epochs=4, optimiser="sgd", schedule="cosine", shift=0)
    history = trained(Blueprint(SmallCnn(), LinearTop(), train=settings), digits, tmp_path).history
    assert [epoch.rate / 0.02 for epoch in history] == pytest.approx([1, 0.85355, 0.5, 0.14645], rel=1e-4)
    assert history[-1].validation_accuracy > 0.8


@pytest.mark.parametrize(
    "objective", [PgdTraining(eps=0.15, steps=3), Trades(eps=0.15, steps=3)], ids=["pgd", "trades"]
)
def test_adversarial_training_leaves_more_images_standing(digits, tmp_path, objective):
    test, settings = digits.test.subset(slice(60)), Training(epochs=4, rate=0.003, schedule="cosine", shift=0)
    usual, robust = (
        trained(Blueprint(SmallCnn(), train=settings, objective=own), digits, tmp_path)
        for own in (Standard(), objective)
    )
    fallen = [
        attack(each.model, test.images(), test.labels, norm="linf", eps=0.15).success.sum() for each in (usual, robust)
    ]
    assert fallen[1] < 0.7 * fallen[0] and load_checkpoint(robust.path).blueprint.objective == objective


def test_the_radius_ramps_up_and_robust_accuracy_chooses_the_epoch(monkeypatch):
    radii, model = [], nn.Linear(4, 2)
    monkeypatch.setattr(
        "tropbench.training.objectives.worst_case", lambda _, x, norm, eps, steps: radii.append(eps) or x
    )
    for done in (0.1, 0.25, 0.5, 1):
        PgdTraining(eps=0.2, ramp=0.5).loss(lambda _: model, torch.rand(2, 4), torch.arange(2), done)
    assert radii == pytest.approx([0.04, 0.1, 0.2, 0.2])
    history = [Epoch(1, 0, 0.99, 0.1), Epoch(1, 0, 0.9, 0.6), Epoch(1, 0, 0.95, 0.5)]
    assert Training().kept(history) is history[1]
    # No plateau is counted while the radius still grows.
    assert Training(epochs=20).next_rate([Epoch(1, 0, 0.9, 0)] * 9, PgdTraining(ramp=0.5)) == 0.001
