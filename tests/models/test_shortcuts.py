import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tropbench.models import Blueprint, LeNet5, ModifiedLeNet5
from tropbench.models.shortcuts import with_shortcuts


def assert_same_function(model, images):
    fast = with_shortcuts(model)
    assert not any(isinstance(layer, nn.AvgPool2d | nn.MaxPool2d) for layer in fast.modules())
    inputs = [images.requires_grad_(), *model.parameters()]
    usual, quick = model(images), fast(images)
    torch.testing.assert_close(quick, usual, rtol=1e-4, atol=1e-5)
    upstream = torch.randn_like(usual)
    expected, found = (torch.autograd.grad(output, inputs, upstream) for output in (usual, quick))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("base", [LeNet5, ModifiedLeNet5])
def test_the_lenets_keep_their_outputs_and_gradients(base):
    torch.manual_seed(0)
    assert_same_function(Blueprint(base()).build((1, 28, 28), 10), torch.rand(3, 1, 28, 28))


@given(
    block=st.sampled_from([(nn.Tanh, nn.AvgPool2d), (nn.ReLU, nn.MaxPool2d)]),
    size=st.tuples(st.integers(6, 11), st.integers(6, 11)),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
)
def test_any_image_size_and_padding(block, size, padding):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, (5, 3), padding=padding), block[0](), block[1](2))
    assert_same_function(model, torch.randn(2, 2, *size))


def test_a_hooked_or_unusual_block_is_left_alone():
    hooked = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2))
    hooked[1].register_forward_hook(lambda layer, inputs, output: 2 * output)
    strided = nn.Sequential(nn.Conv2d(1, 2, 3, stride=2), nn.Tanh(), nn.AvgPool2d(2))
    for model in (hooked, strided):
        assert list(with_shortcuts(model)) == list(model)
