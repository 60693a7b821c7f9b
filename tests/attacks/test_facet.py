import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import nearest_linear, nearest_tropical
from torch import nn

from tropbench.attacks import attack
from tropbench.models import TropicalLayer


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), width=st.integers(3, 6), classes=st.integers(2, 4))
def test_a_bare_tropical_layer_is_solved_within_one_percent(seed, width, classes):
    torch.manual_seed(seed)
    layer, points = TropicalLayer(width, classes), torch.rand(8, width)
    nn.init.uniform_(layer.weight)
    labels, centres = layer(points).argmax(1), layer.weight.detach().double().numpy()
    exact = np.array(
        [nearest_tropical(centres, x.double().numpy(), int(y)) for x, y in zip(points, labels, strict=True)]
    )
    found = attack(layer, points, labels).l2.numpy()
    # A success must clear the boundary by a rounding allowance, which shows only at the tiniest distances.
    assert (found >= exact - 1e-6).all() and (found <= 1.01 * exact + 2e-5).all()


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_scale_of_features_and_logits_plays_no_part(tropical, scale):
    model, images, labels = tropical
    usual = attack(model, images, labels).l2
    for parameter in (*model[3].parameters(), model[4].weight):
        parameter *= scale
    assert usual.isfinite().all()
    torch.testing.assert_close(attack(model, images, labels).l2, usual, rtol=0.02, atol=0)


def test_it_leaves_a_region_where_the_real_gradient_is_zero():
    # The same two coordinates attain both distances, so the margin is constant around the point.
    layer, point = TropicalLayer(3, 2), torch.tensor([[0.9, 0.5, 0.1]], requires_grad=True)
    layer.weight.data = torch.tensor([[0.55, 0.5, 0.45], [0.5, 0.5, 0.5]])
    assert not torch.autograd.grad(layer(point).diff().sum(), point)[0].any()
    exact = nearest_tropical(layer.weight.detach().double().numpy(), point.detach().double().numpy()[0], 0)
    assert attack(layer, point, [0]).l2.item() == pytest.approx(exact, rel=0.01)


def test_the_nearest_of_many_classes_is_found_though_its_logit_is_low():
    torch.manual_seed(0)
    model, images = nn.Linear(30, 60).requires_grad_(False), 0.3 + 0.4 * torch.rand(6, 30)
    model.weight *= torch.logspace(-1, 1.5, 60)[:, None]
    model.bias.copy_(-model.weight.sum(1) / 2 - model.weight.norm(dim=1) * 0.4)
    labels, weight, bias = model(images).argmax(1), model.weight.double().numpy(), model.bias.double().numpy()
    exact = [nearest_linear(weight, bias, x.double().numpy(), int(y)) for x, y in zip(images, labels, strict=True)]
    np.testing.assert_allclose(attack(model, images, labels).l2, exact, rtol=0.01, atol=1e-4)
