import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, one_hot

from tropbench.models import AsymmetricTropicalLayer, Maxout, TropicalLayer, tropical_distance

cases = given(seed=st.integers(0, 10**6), width=st.integers(2, 9), classes=st.integers(2, 5))


def layer_and_point(kind, seed, width, classes):
    torch.manual_seed(seed)
    return kind(width, classes).double(), torch.randn(width, dtype=torch.double, requires_grad=True)


def sector_indicators(u):
    return (one_hot(u.argmax(-1), u.shape[-1]) - one_hot(u.argmin(-1), u.shape[-1])).double()


@cases
def test_logits_are_negated_tropical_distances(seed, width, classes):
    layer, x = layer_and_point(TropicalLayer, seed, width, classes)
    assert layer.weight.shape == (classes, width)
    expected = -np.ptp((x - layer.weight).detach().numpy(), axis=1)
    np.testing.assert_allclose(layer(x[None] + 3)[0].detach(), expected, atol=1e-12)


@cases
def test_the_gradient_of_the_distance_is_lemma_2_8(seed, width, classes):
    layer, x = layer_and_point(TropicalLayer, seed, width, classes)
    (gradient,) = torch.autograd.grad(-layer(x)[0], x)
    assert torch.equal(gradient, sector_indicators(x - layer.weight[0]))


@cases
def test_the_gradient_of_the_log_probability_is_theorem_2_10(seed, width, classes):
    # Equation 12 is printed for p_k; its right-hand side is the gradient of log p_k.
    layer, x = layer_and_point(TropicalLayer, seed, width, classes)
    label = torch.tensor(seed % classes)
    (gradient,) = torch.autograd.grad(-cross_entropy(layer(x), label), layer.weight)
    expected = -(one_hot(label, classes) - layer(x).softmax(0))[:, None] * sector_indicators(layer.weight - x)
    torch.testing.assert_close(gradient, expected)


@cases
def test_a_margin_never_exceeds_the_distance_between_the_weights(seed, width, classes):
    layer, x = layer_and_point(TropicalLayer, seed, width, classes)
    cap = tropical_distance(layer.weight[0], layer.weight[1])
    assert (layer(x)[0] - layer(x)[1]).abs() <= cap + 1e-12
    assert layer(layer.weight[0])[1].item() == pytest.approx(-cap.item())


@cases
def test_the_asymmetric_distances_both_ways_sum_to_width_times_the_symmetric(seed, width, classes):
    layer, _ = layer_and_point(AsymmetricTropicalLayer, seed, width, classes)
    both = -layer(layer.weight[0])[1] - layer(layer.weight[1])[0]
    torch.testing.assert_close(both, width * tropical_distance(layer.weight[0], layer.weight[1]))


def test_maxout_takes_the_largest_piece_of_each_class():
    layer = Maxout(1, 2, pieces=2)
    layer.linear.weight.data, layer.linear.bias.data = torch.tensor([[1.0], [-1], [2], [0]]), torch.zeros(4)
    assert layer(torch.tensor([[-3.0], [3]])).tolist() == [[3, 0], [3, 6]]
