import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tropbench.execution.kernels import _spreader
from tropbench.execution.rewrites import with_kernels
from tropbench.models import Blueprint, LeNet5, ModifiedLeNet5


def assert_same_function(model, images):
    fast = with_kernels(model, images)
    assert "pool2d" not in fast.code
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


class Handwritten(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.conv, self.block = nn.Conv2d(1, 4, 3), block

    def forward(self, x):
        return self.block(self.conv(x)).view(x.size(0), -1)


def relu_for_its_effect(x):
    x.relu_()
    return F.max_pool2d(x, 2)


@pytest.mark.parametrize(
    "block",
    [
        lambda x: F.relu(F.max_pool2d(x, 2)),
        lambda x: F.max_pool2d(F.relu(x, inplace=True), (2, 2), 2),
        lambda x: F.avg_pool2d(torch.tanh(x), 2),
        relu_for_its_effect,
    ],
)
def test_a_block_is_found_however_it_is_written(block):
    torch.manual_seed(0)
    assert_same_function(Handwritten(block), torch.rand(3, 1, 8, 8))


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (4 * x).round() / 4 + 0.1 * x)
    backward = staticmethod(lambda ctx, gradient: gradient)


def test_a_block_that_the_kernel_would_change_is_left_alone():
    hooked = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2))
    hooked[1].register_forward_hook(lambda layer, inputs, output: 2 * output)
    strided = nn.Sequential(nn.Conv2d(1, 2, 3, stride=2), nn.Tanh(), nn.AvgPool2d(2))
    skipped = Handwritten(lambda x: F.max_pool2d(x.relu(), 2) + x[:, :, :3, :3])
    own_derivative = Handwritten(lambda x: StraightThrough.apply(F.max_pool2d(x.relu(), 2)))
    images = torch.rand(3, 1, 8, 8)
    assert with_kernels(own_derivative, images) is None
    for model in (hooked, strided, skipped):
        fast = with_kernels(model, images)
        assert "kernels" not in fast.code
        torch.testing.assert_close(fast(images), model(images))


@given(
    channels=st.integers(1, 3),
    kernel=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
)
def test_any_first_convolution(channels, kernel, stride, padding):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(channels, 5, kernel, stride, padding), nn.Flatten())
    assert_same_function(model, torch.randn(2, channels, 9, 10))


def test_batch_normalisation_is_folded_into_a_frozen_copy():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    model(3 * (images := torch.rand(3, 4, 6, 6)) + 1)
    fast = with_kernels(model.eval(), images, is_frozen=True)
    assert not any(node.op == "call_module" for node in fast.graph.nodes)
    torch.testing.assert_close(fast(images), model(images))


@pytest.mark.parametrize("base", [LeNet5, ModifiedLeNet5])
def test_a_double_backward_is_that_of_the_model(base):
    torch.manual_seed(0)
    model, images = Blueprint(base()).build((1, 28, 28), 10), torch.rand(2, 1, 28, 28, requires_grad=True)
    found = []
    for module in (model, with_kernels(model, images.detach())):
        (slope,) = torch.autograd.grad(module(images).logsumexp(1).sum(), images, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [images, model[1].weight, model[4].weight]))
    assert all(each.any() for each in found[0])
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-5)


def test_each_variant_of_a_compiled_kernel_has_a_cache_index_of_its_own():
    variants = [
        (3, 3, True, False),
        (3, 3, True, True),
        (3, 3, False, True),
        (3, 192, True, False),
        (5, 3, True, False),
    ]
    assert len({_spreader(*variant)._cache._cache_file._index_path for variant in variants}) == len(variants)
