import copy
import math

import gudhi
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tropbench.errors import InputError
from tropbench.models import (
    AsymmetricTop,
    Blueprint,
    LeNet5,
    LinearTop,
    Maxout,
    MaxoutTop,
    ModifiedLeNet5,
    ResNet18,
    Standardise,
    TropicalLayer,
    TropicalTop,
    WideCnn,
)
from tropbench.topology import Network, Persistence, diagrams

seeded = settings(derandomize=True, deadline=None, max_examples=40)
pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def sparse_image(*shape):
    return torch.rand(1, *shape) * (torch.rand(shape) > 0.3)


def graph_of(model, image, rho=0.0):
    return next(Network(model, image.shape[1:]).graphs(image, rho))


def as_matrix(graph, level=0):
    edges, bounds = graph.layer(level), graph.bounds
    matrix = np.zeros(np.diff(bounds[level : level + 3]), np.float32)
    np.add.at(matrix, (edges.sources - bounds[level], edges.targets - bounds[level + 1]), edges.signals)
    return matrix


def assert_edges_match_the_jacobian(layer, image):
    model = nn.Sequential(layer, nn.Flatten())
    jacobian = torch.func.jacrev(model)(image).detach().reshape(-1, image.numel())
    np.testing.assert_allclose(as_matrix(graph_of(model, image)), (jacobian * image.flatten()).T, rtol=1e-5)


@seeded
@given(pairs(1, 3), pairs(1, 3), pairs(0, 3) | st.sampled_from(["same", "valid"]), pairs(1, 3), st.integers(1, 2))
def test_convolution_edges(kernel, stride, padding, dilation, groups):
    layer = nn.Conv2d(4, 6, kernel, 1 if padding == "same" else stride, padding, dilation, groups)
    assert_edges_match_the_jacobian(layer, sparse_image(4, 7, 8))


@pytest.mark.parametrize(
    "layer",
    [
        nn.AvgPool2d(2),
        nn.AvgPool2d((3, 2), stride=(2, 1), padding=1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveAvgPool2d((3, 5)),
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, stride=2, padding=1, dilation=2, ceil_mode=True),
        nn.AdaptiveMaxPool2d(3),
        nn.Linear(8, 3),
    ],
    ids=str,
)
def test_pooling_and_dense_edges(layer):
    assert_edges_match_the_jacobian(layer, sparse_image(2, 7, 8))


@pytest.mark.parametrize(
    ("model", "top"),
    [
        (LeNet5(), TropicalTop()),
        (LeNet5(), AsymmetricTop()),
        (ModifiedLeNet5(), MaxoutTop()),
        (WideCnn(), LinearTop(8)),
    ],
)
def test_incoming_edges_sum_to_the_preactivation_less_the_bias(model, top):
    values = image = sparse_image(1, 18, 18)
    chain = Blueprint(model, top).build((1, 18, 18), 5).eval().requires_grad_(False)
    for name, tensor in chain.state_dict().items():
        if name.endswith(("bias", "mean", "std")):
            tensor.uniform_(0.1, 0.5)
    graph, level = graph_of(chain, image), 0
    for index, layer in enumerate(chain):
        before, values = values, layer(values)
        if isinstance(layer, Standardise | nn.Tanh | nn.ReLU | nn.Flatten | nn.Dropout):
            continue
        bias = 0
        if isinstance(layer, nn.Conv2d | nn.Linear):
            bias = layer(torch.zeros_like(before)) if level else chain[: index + 1](torch.zeros_like(image))
        elif isinstance(layer, Maxout):
            bias = layer.linear.bias.view(5, -1)[range(5), layer.linear(before).view(5, -1).argmax(1)]
        incoming = np.bincount(graph.targets, graph.signals, graph.bounds[-1])
        level += 1
        expected = (values - bias).flatten()
        np.testing.assert_allclose(incoming[slice(*graph.bounds[level : level + 2])], expected, atol=2e-4)
    assert level == len(graph.bounds) - 2
    assert set(graph.layer(0).sources) == set(np.flatnonzero(image))


def test_a_tropical_neuron_has_two_equal_edges():
    layer = TropicalLayer(3, 2)
    layer.weight.data = torch.tensor([[0.0, 0, 0], [1, 0, -2]])
    graph = graph_of(layer, torch.tensor([[0.5, 1, 0]]))
    assert as_matrix(graph).T.tolist() == [[0, -0.5, -0.5], [-1.25, 0, -1.25]]


@seeded
@given(st.integers(0, 99), st.sampled_from([1, 3, 1000]), st.sampled_from(["dense", "convolution", "max"]))
def test_rho_keeps_the_heaviest_edges_with_ties(percent, levels, kind):
    layer = {"dense": nn.Linear(10, 9), "convolution": nn.Conv2d(1, 3, 3), "max": nn.MaxPool2d(2)}[kind]
    for parameter in layer.parameters():
        parameter.data = torch.randint(-levels, levels + 1, parameter.shape) / levels
    model, image = nn.Sequential(layer, nn.Flatten()), torch.randint(levels + 1, (1, 1, 10, 10)) / levels
    everything = as_matrix(graph_of(model, image))
    weights = np.sort(np.abs(everything[everything != 0]))[::-1]
    floor = weights[math.ceil((100 - percent) * len(weights) / 100) - 1]
    assert np.array_equal(as_matrix(graph_of(model, image, percent / 100)), everything * (abs(everything) >= floor))


def test_rho_by_layer():
    model = nn.Sequential(nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 10))
    graph = graph_of(model, torch.rand(1, 10), rho=(0.9, 0.5))
    assert [len(graph.layer(level)) for level in (0, 1)] == [10, 50]


class Handwritten(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.conv, self.norm, self.dense = nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Linear(18, 3)
        self.steps = forward

    def forward(self, x):
        return self.steps(self, x)


def test_a_handwritten_forward_is_read_like_its_sequential_and_left_alone():
    def forward(net, x):
        x = F.max_pool2d(F.relu(net.norm(net.conv((x - 0.5) / 0.25)), inplace=True), 2)
        x = F.dropout(x.view(x.size(0), -1), training=net.training)
        return F.log_softmax(net.dense(x * torch.sigmoid(x)), dim=1)

    net, standardise, image = Handwritten(forward), Standardise(1), sparse_image(1, 6, 6)
    standardise.mean[:], standardise.std[:] = 0.5, 0.25
    layers = [standardise, net.conv, net.norm, nn.ReLU(), nn.MaxPool2d(2), nn.SiLU(), nn.Flatten(), net.dense]
    before = copy.deepcopy(net.state_dict())
    graph, expected = graph_of(net, image), graph_of(nn.Sequential(*layers), image)
    for level in range(3):
        np.testing.assert_allclose(as_matrix(graph, level), as_matrix(expected, level), rtol=1e-5)
    assert net.training and all(parameter.requires_grad for parameter in net.parameters())
    torch.testing.assert_close(net.state_dict(), before)


def test_hooks_are_read_by_what_they_do():
    model, image = nn.Sequential(nn.Linear(4, 3)), torch.rand(1, 4)
    plain = as_matrix(graph_of(model, image))
    model.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])
    np.testing.assert_allclose(as_matrix(graph_of(model, image)), 2 * plain)
    model[0].register_forward_hook(lambda module, inputs, output: output.flip(1))
    with pytest.raises(InputError, match=r"layer 0 \(Linear\): no edges are defined for its flip"):
        graph_of(model, image)


def flat(*layers):
    return nn.Sequential(*layers, nn.Flatten())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (flat(nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect")), r"layer 0 \(Conv2d\).*its pad"),
        (flat(nn.Conv2d(1, 2, 3), nn.LayerNorm(4)), r"layer 1 \(LayerNorm\)"),
        (flat(nn.ConvTranspose2d(1, 2, 3)), r"layer 0 \(ConvTranspose2d\)"),
        (flat(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2, track_running_stats=False)), "layer 1.*training mode"),
        (flat(nn.Conv2d(1, 2, 3), nn.Softmax(1), nn.Conv2d(2, 2, 1)), r"layer 1 \(Softmax\)"),
        (flat(nn.Sigmoid(), nn.Conv2d(1, 2, 3)), "layer 1.*only be shifted and scaled"),
        (flat(nn.ReLU()), "has no convolution, pooling, dense or tropical layer"),
        (flat(nn.Conv2d(3, 2, 3)), r"does not take images of shape \(1, 6, 6\)"),
        (Handwritten(lambda net, x: (net.conv(x) * x).flatten(1)), "Handwritten: no edges are defined for its mul"),
        (Handwritten(lambda net, x: torch.cat([net.conv(x), x], 1).flatten(1)), "neurons of its last layer"),
        (Handwritten(lambda net, x: net.conv(x.transpose(2, 3)).flatten(1)), "its transpose"),
        (Handwritten(lambda net, x: F.dropout(net.conv(x)).flatten(1)), "dropout stays in training mode"),
        (
            Handwritten(lambda net, x: net.conv(x if x.sum() > 1 else -x).flatten(1)),
            "Handwritten: .*control flow",
        ),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(model, message):
    with pytest.raises(InputError, match=message):
        Network(model, (1, 6, 6))


def test_a_sum_has_an_edge_from_each_summand_and_a_concatenation_none():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.last = nn.Linear(2, 2, bias=False), nn.Linear(4, 2, bias=False)
            self.inner.weight.data, self.last.weight.data = torch.tensor([[2.0, 0], [0, 3]]), torch.eye(4)[[0, 3]]

        def forward(self, x):
            return self.last(torch.cat([x - self.inner(x), x], dim=1))

    graph = graph_of(Branches(), torch.tensor([[0.5, 1]]))
    by_layer = [
        sorted(zip(each.sources, each.targets, each.signals, strict=True)) for each in map(graph.layer, range(3))
    ]
    assert by_layer == [
        [(0, 2, 1), (1, 3, 3)],
        [(0, 4, 0.5), (1, 5, 1), (2, 4, -1), (3, 5, -3)],
        [(1, 7, 1), (4, 6, -0.5)],
    ]


def test_a_mean_is_an_average_pooling():
    image, layer = sparse_image(3, 4, 5), Handwritten(lambda net, x: x.mean((2, -1)))
    np.testing.assert_allclose(
        *(as_matrix(graph_of(each, image)) for each in (layer, flat(nn.AdaptiveAvgPool2d(1)))), rtol=1e-6
    )


def test_resnet18_has_the_sums_of_its_blocks_and_gudhis_diagram():
    model, image = Blueprint(ResNet18(), TropicalTop(None)).build((1, 8, 8), 3).eval(), sparse_image(1, 8, 8)
    network, blocks = Network(model, (1, 8, 8)), []
    model[1].layer1[0].register_forward_hook(lambda block, inputs, output: blocks.append(output.detach()))
    model(image)
    graph = next(network.graphs(image, [0.99, 0.99, 0.99, 0, *[0.99] * 26]))
    incoming = np.bincount(graph.targets, graph.signals)[slice(*graph.bounds[4:6])]
    np.testing.assert_allclose(incoming.clip(min=0), blocks[0].flatten(), atol=1e-5)
    tree = gudhi.SimplexTree()
    tree.insert_batch(np.stack([graph.sources, graph.targets]), -graph.weights.astype(np.float64))
    tree.compute_persistence()
    bars = np.maximum(-tree.persistence_intervals_in_dimension(0), graph.lightest)
    assert sorted(Persistence.of(graph).diagram.tolist()) == sorted(bars[bars[:, 0] > bars[:, 1]].tolist())


@pytest.mark.parametrize(
    ("images", "rho", "message"),
    [
        (torch.rand(2, 4), 1.0, "rho must be at least 0 and below 1, got 1.0"),
        (torch.rand(2, 4), math.nan, "rho must be"),
        (torch.rand(2, 4), (0.5, 0.5), "rho must have 1 value or 1"),
        (torch.full((2, 4), 255.0), 0.5, r"images must lie in \[0, 1\]"),
        (torch.full((2, 4), math.nan), 0.5, r"images must lie in \[0, 1\]"),
    ],
)
def test_bad_input(images, rho, message):
    with pytest.raises(InputError, match=message):
        diagrams(nn.Linear(4, 3), images, rho=rho)


def test_diagrams_of_blank_and_ordinary_images():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8, bias=False), nn.Tanh(), nn.Linear(8, 3))
    images = torch.cat([torch.zeros(1, 1, 4, 4), torch.rand(1, 1, 4, 4)])
    for dimension in (0, 1):
        blank, ordinary = diagrams(model, images, rho=0.5, dimension=dimension)
        assert blank.shape == (0, 2)
        assert len(ordinary) > 1 and (ordinary[:, 0] > ordinary[:, 1]).all()
    assert diagrams(model, images[:0]) == []
