import copy

import numpy as np
import pytest
import torch
from torch import nn

from tropbench.attacks import Ddn, Facet, attack
from tropbench.attacks.statistics import interval, summarise
from tropbench.errors import InputError
from tropbench.models import tropical_distance

QUICK = Facet(effort=0.2)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_the_seed_decides_the_result(tropical):
    first, again, other = (attack(*tropical, gd=Ddn(steps=20), msp=3, seed=seed).images for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_the_model_and_the_random_state_are_left_as_found():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))
    model[0].eval().bias.requires_grad_(False)
    images = torch.rand(4, 5)
    labels, before = copy.deepcopy(model).eval()(images).argmax(1), copy.deepcopy(model)
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    assert attack(model, images, labels, gd=QUICK).success.any()
    assert repr(model) == repr(before)
    assert [layer.training for layer in model.modules()] == [layer.training for layer in before.modules()]
    assert [(p.requires_grad, p.grad) for p in model.parameters()] == [
        (p.requires_grad, None) for p in before.parameters()
    ]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and torch.get_num_threads() == threads


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_the_caller_has_turned_gradients_off(tropical, mode):
    model, images, labels = tropical
    with mode():
        assert attack(model, images.clone(), labels.clone(), gd=QUICK).success.all()


def test_targets_kappa_and_mask_are_met(tropical):
    model, images, labels = tropical
    targets, mask = (labels + 1) % 4, torch.arange(4) < 3
    result = attack(model, images, labels, targets=targets, kappa=0.2, mask=mask)
    best = model(result.images[result.success]).topk(2)
    assert result.success.sum() >= 3 and torch.equal(best.indices[:, 0], targets[result.success])
    assert (best.values[:, 0] - best.values[:, 1] >= 0.2).all()
    assert torch.equal(result.images[..., 3], images[..., 3])


def test_a_kappa_beyond_the_tropical_cap_is_refused_by_name(tropical):
    model, images, labels = tropical
    cap = tropical_distance(model[-1].weight[labels[0]], model[-1].weight).max().item()
    with pytest.raises(InputError, match=f"cap is {cap:.3f}"):
        attack(model, images[:1], labels[:1], kappa=cap + 0.001)


def test_the_store_gives_back_the_same_result_without_searching(tropical, tmp_path):
    first, again = (attack(*tropical, gd=QUICK, store=tmp_path) for _ in range(2))
    more, changed = (
        attack(*tropical, gd=QUICK, msp=2, store=tmp_path),
        attack(*tropical, gd=QUICK, kappa=0.1, store=tmp_path),
    )
    assert [result.reused for result in (first, again, more, changed)] == [0, 1, 0.5, 0]
    assert torch.equal(first.images, again.images) and torch.equal(first.passes, again.passes)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (nn.Identity(), nn.Softmax(1), "probabilities"),
        (Applies(torch.detach), nn.Identity(), "no gradient"),
        (Applies(torch.round), nn.Identity(), "gradient is zero"),
        (nn.Linear(7, 12), nn.Identity(), "does not fit images"),
        (nn.Identity(), Applies(lambda x: (x, x)), "one tensor"),
        (nn.Identity(), Applies(lambda x: x * torch.nan), "not finite"),
    ],
)
def test_a_model_that_cannot_be_judged_is_refused(linear, before, after, message):
    model, images, labels = linear
    with pytest.raises(InputError, match=message):
        attack(nn.Sequential(before, model, after), images, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gd": "altered"}, "tropical layer"),
        ({"gd": "fgsm"}, "unknown method"),
        ({"msp": 0}, "msp"),
        ({"norm": "l0"}, "norm must be l2, linf, l1"),
        ({"gd": "ddn", "norm": "linf"}, "knows only norm=l2"),
        ({"gd": "pgd"}, "add eps="),
        ({"eps": 0}, "eps must be positive"),
        ({"eps": [1, 2]}, "one number or 6"),
        ({"bits": 0}, "bits must be"),
        ({"kappa": -1}, "kappa"),
        ({"targets": 4}, "0..3"),
        ({"targets": [0, 1]}, "shape"),
        ({"mask": torch.ones(5)}, "does not fit"),
    ],
)
def test_bad_options_are_refused(linear, options, message):
    with pytest.raises(InputError, match=message):
        attack(*linear, **options)


def test_a_failure_never_enters_the_mean_and_is_infinite_in_the_median():
    assert summarise(np.array([1, 3, np.inf])) == {"success_rate": 2 / 3, "mean_distance": 2, "median_distance": 3}
    assert summarise(np.array([1, np.inf, np.inf]))["median_distance"] == np.inf


def test_the_interval_of_no_hits_has_its_closed_form():
    assert interval(0, 20) == pytest.approx((0, 1 - 0.025 ** (1 / 20)))
