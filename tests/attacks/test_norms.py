"""Attacks in every norm, within a radius, and on a grid."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import nearest_linear, nearest_linear_by_lp
from torch import nn
from torch.nn import functional as F

from tropbench.attacks import Ddn, Facet, Pgd, Plain, Secant, Square, attack
from tropbench.threat.norms import NORMS, Box

every_norm = pytest.mark.parametrize("norm", NORMS)


def sizes(result, images, norm):
    return torch.linalg.vector_norm((result.images - images).flatten(1), NORMS[norm].order, dim=1)


@every_norm
@settings(max_examples=6)
@given(seed=st.integers(0, 10**6), pixels=st.sampled_from([5, 30, 150]), classes=st.integers(2, 10))
def test_a_linear_model_is_solved_within_one_percent_and_400_passes(norm, seed, pixels, classes):
    torch.manual_seed(seed)
    # Like real images, these have many black and white pixels.
    model, images = nn.Linear(pixels, classes).requires_grad_(False), (1.6 * torch.rand(5, pixels) - 0.4).clamp(0, 1)
    model.bias.copy_(-0.4 * model.weight.normal_().sum(1))
    labels, weight, bias = model(images).argmax(1), model.weight.double().numpy(), model.bias.double().numpy()
    order = NORMS[norm].order
    exact = np.array(
        [
            nearest_linear(weight, bias, x, y) if order == 2 else nearest_linear_by_lp(weight, bias, x, y, order)
            for x, y in zip(images.double().numpy(), labels.tolist(), strict=True)
        ]
    )
    result = attack(model, images, labels, norm=norm)
    assert (result.distance.numpy() >= exact - 1e-6).all() and (result.distance.numpy() <= 1.01 * exact + 1e-4).all()
    assert result.passes.max() <= 400


@every_norm
@given(seed=st.integers(0, 10**6), radius=st.floats(0.01, 3))
def test_a_projection_is_the_nearest_point_of_the_ball_within_the_box(norm, seed, radius):
    torch.manual_seed(seed)
    norm, box, change = NORMS[norm], Box.around(torch.rand(4, 9)), torch.randn(4, 9)
    projected = norm.project(change, radius, box)
    assert torch.equal(projected, box.clip(projected)) and (norm.size(projected) <= radius * (1 + 1e-6)).all()
    # The set is convex, so no other point of it lies at an acute angle to the way back.
    others = box.clip(radius * torch.rand(200, 4, 1) * norm.random(torch.randn(200, 4, 9)))
    assert (torch.linalg.vecdot(others - projected, change - projected) <= 1e-3).all()
    assert (
        torch.linalg.vecdot(others, change)
        <= radius * change.norm({"l1": torch.inf, "l2": 2, "linf": 1}[norm.name], 1) * (1 + 1e-5)
    ).all()


@every_norm
def test_targets_masks_and_starts_hold_in_every_norm(tropical, norm):
    model, images, labels = tropical
    targets, mask = (labels + 1) % 4, torch.arange(4) < 3
    one, two = (attack(model, images, labels, norm=norm, targets=targets, mask=mask, msp=msp) for msp in (1, 2))
    assert one.success.sum() >= 3 and (two.distance <= one.distance).all()
    assert torch.equal(model(two.images).argmax(1)[two.success], targets[two.success])
    assert torch.equal(two.images[..., 3], images[..., 3])
    torch.testing.assert_close(two.distance[two.success], sizes(two, images, norm)[two.success])
    torch.testing.assert_close(two.l2[two.success], sizes(two, images, "l2")[two.success])


@pytest.mark.parametrize(
    ("gd", "norm"),
    [(gd, norm) for gd in (Facet(), Pgd(), Square(steps=400), Secant()) for norm in NORMS]
    + [(Ddn(steps=200), "l2"), (Plain(c=0.1, rounds=4), "l2")],
    ids=lambda value: getattr(value, "name", value),
)
def test_within_eps_the_reachable_fall_and_stop_and_the_others_stand(linear, gd, norm):
    model, images, labels = linear
    exact = attack(model, images, labels, norm=norm).distance
    is_reachable = torch.arange(6) % 2 == 0
    eps = exact * torch.where(is_reachable, 1.005 if gd.name == "facet" else 1.6, 0.98)
    result = attack(model, images, labels, gd=gd, norm=norm, eps=eps, msp=2)
    assert torch.equal(result.success, is_reachable) and (sizes(result, images, norm) <= eps + 1e-7).all()
    assert torch.equal(model(result.images).argmax(1) != labels, is_reachable)
    assert result.passes[is_reachable].sum() < result.passes[~is_reachable].sum()


def test_facet_gives_up_on_images_far_out_of_reach(linear):
    exact = attack(*linear, norm="linf").distance
    near, far = (attack(*linear, norm="linf", eps=share * exact).passes for share in (0.99, 0.3))
    assert far.max() < 120 and near.min() > 3 * far.max()


def test_one_step_of_pgd_is_fgsm(tropical):
    model, images, labels = tropical
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images.requires_grad_()), labels), images)
    expected = (images + 0.1 * gradient.sign()).clamp(0, 1).detach()
    result = attack(model, images, labels, gd=Pgd(steps=1), norm="linf", eps=0.1)
    assert result.success.any() and torch.equal(result.success, model(expected).argmax(1) != labels)
    torch.testing.assert_close(result.images[result.success], expected[result.success])


def test_square_needs_no_gradient(linear):
    model, images, labels = linear
    model.register_forward_pre_hook(lambda _, inputs: torch.from_numpy(inputs[0].numpy()))
    assert attack(model, images, labels, gd="square", norm="linf", eps=0.3).success.all()


@every_norm
@pytest.mark.parametrize(("bits", "on_grid"), [(8, True), (8, False), (4, False)])
def test_results_lie_on_the_grid_and_fool_there(tropical, norm, bits, on_grid):
    model, images, _ = tropical
    images, levels = (255 * images).round() / 255 if on_grid else images, 2**bits - 1
    labels = model(images).argmax(1)
    free, result = (attack(model, images, labels, norm=norm, bits=each) for each in (None, bits))
    assert torch.equal(result.images, (levels * result.images).round() / levels)
    assert (model(result.images).argmax(1) != labels).all()
    torch.testing.assert_close(result.distance, sizes(result, images, norm))
    assert (result.distance <= 1.02 * free.distance + NORMS[norm].size(torch.full((16,), 1 / levels))).all()


def test_a_whole_number_of_levels_is_within_that_eps(linear):
    model, images, _ = linear
    images = (255 * images).round() / 255
    labels = model(images).argmax(1)
    levels = torch.tensor([math.ceil(255 * each) for each in attack(model, images, labels, norm="linf").distance])
    assert attack(model, images, labels, norm="linf", eps=levels / 255, bits=8).success.all()
    assert not attack(model, images, labels, norm="linf", eps=(levels - 0.01) / 255, bits=8).success.any()
