"""Proved radii against things that know nothing of the proofs: samples, exact optima and attacks."""

from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds as Range
from scipy.optimize import LinearConstraint, linprog, milp
from torch import nn
from torch.nn import functional as F

from tropbench.attacks import attack
from tropbench.certify import certify
from tropbench.certify.layers import Interval, Layer
from tropbench.certify.linear import Bounds, Survey
from tropbench.certify.network import Network
from tropbench.certify.prover import Prover
from tropbench.certify.region import GAINS
from tropbench.certify.relaxations import RELU, SIGMOID, TANH, Activation
from tropbench.certify.rows import Rows
from tropbench.errors import InputError
from tropbench.models import AsymmetricTropicalLayer, Maxout, Model, Top, TropicalLayer
from tropbench.models.graph import trace
from tropbench.threat import norm_named
from tropbench.threat.norms import Box

NORMS = ["linf", "l2", "l1"]
SEEDS = st.integers(0, 10**6)
TOPS = {
    "linear": nn.Linear,
    "tropical": TropicalLayer,
    "asymmetric": AsymmetricTropicalLayer,
    "maxout": lambda width, classes: Maxout(width, classes, 2),
}


class Branches(nn.Module):
    """Most ways to write a network, at once."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.inner = nn.Conv2d(4, 4, (2, 3), padding="same", groups=2)
        self.strided, self.short = nn.Conv2d(4, 4, 3, 2, 2, dilation=2), nn.Conv2d(4, 2, 1, 2, bias=False)
        self.dense, self.top = nn.Linear(26, 6), TropicalLayer(6, 3)
        for values in (self.norm.weight.data, self.norm.bias.data, self.norm.running_mean):
            values.normal_()

    def forward(self, x):
        x = F.relu(self.norm(self.first((x - 0.4) / 0.3)), inplace=True)
        x = (x - self.inner(x).sigmoid()).relu_()
        x = torch.cat([self.strided(x), 1 - self.short(x)], 1).tanh()
        x = F.max_pool2d(x, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(x, 3, 2, 1, True, False)
        pooled = F.adaptive_avg_pool2d(x, 2)
        x = torch.cat([pooled.view(pooled.size(0), -1), x[:, :2].mean((2, 3))], 1)
        return F.log_softmax(self.top(F.dropout(self.dense(x), 0.5, self.training)) / 0.5, 1)


def chain(activation, pooling, top):
    convolutions = [nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1), activation(), pooling(2)]
    convolutions += [nn.Conv2d(3, 4, 2), pooling(2, 1), activation(), nn.Flatten()]
    return nn.Sequential(*convolutions, nn.Linear(36, 5), nn.BatchNorm1d(5), activation(), TOPS[top](5, 3))


MODELS = {
    "branches": Branches,
    "relu": lambda: chain(nn.ReLU, nn.MaxPool2d, "maxout"),
    "tanh": lambda: chain(nn.Tanh, nn.AvgPool2d, "asymmetric"),
    "sigmoid": lambda: chain(nn.Sigmoid, nn.MaxPool2d, "linear"),
}


def seeded(make, seed=0, gain=1):
    torch.manual_seed(seed)
    model = make().eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight *= gain
    return model


@pytest.mark.parametrize("curve", [RELU, TANH, SIGMOID], ids=["relu", "tanh", "sigmoid"])
@given(SEEDS)
def test_an_activation_lies_between_its_lines_and_its_parabolas(curve, seed):
    torch.manual_seed(seed)
    ends = (torch.randn(2, 1, 300) * 10 ** (4 * torch.rand(300) - 3) + 3 * torch.randn(300)).sort(0).values
    box, centre = Interval.between(*ends), ends[0].lerp(ends[1], torch.rand(300))
    layer = Activation([Layer((), centre)], curve.function(centre), curve)
    points = ends[0].lerp(ends[1], torch.linspace(0, 1, 101)[:, None])
    change, rise = points - centre, curve.function(points) - layer.centre
    any_slope = torch.rand(300) * layer.stretch()
    for below, above in (layer.lines(box), (layer.line(box, any_slope, 1), layer.line(box, any_slope, -1))):
        gaps = rise - below.slope * change - below.offset, above.slope * change + above.offset - rise
        assert all(gap.min() > -1e-5 and (gap.amin(0) < 0.011 * box.reach + 1e-5).all() for gap in gaps)
    excess, (down, up) = rise - curve.derivative(centre) * change, layer.bends(box)
    assert (excess > -down * change**2 - 1e-5).all() and (excess < up * change**2 + 1e-5).all()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", MODELS)
def test_no_value_of_any_layer_leaves_its_bounds(name, norm):
    """Each neuron, and each lead, is pushed as far as gradient ascent gets."""
    model, own = seeded(MODELS[name], gain=2), norm_named(norm)
    image, graph = (1.4 * torch.rand(1, 2, 10, 10) - 0.2).clamp(0, 1), trace(model)
    network, label = Network.around(graph, image), model(image).argmax()
    for radius in np.array([0.03, 0.3]) * own.stride(200):
        with torch.no_grad():
            bounds = Bounds(network, own, radius, 1, Survey())
            least = Prover(network, label, own, 1, Survey()).least_lead(radius, 4)
        places = torch.randint(1, len(network.layers), (150,)).tolist()
        picks = [
            (row, place, np.random.default_rng(row).integers(network.layers[place].shape.numel()))
            for row, place in enumerate(places)
        ]
        change, box = torch.zeros(160, 200), Box.around(image.flatten(1))
        for _ in range(6):
            moved = Network.around(graph, image + change.requires_grad_().view(-1, 2, 10, 10))
            logits = moved.top.centre
            leads = logits[:, label] - logits.index_fill(1, label, -torch.inf).amax(1)
            values = sum(
                (-1) ** row * moved.layers[place].centre[row].flatten()[neuron] for row, place, neuron in picks
            )
            (slope,) = torch.autograd.grad(values - leads[150:].sum(), change)
            change = own.project(change.detach() + radius * own.steepest(slope, change.detach(), box), radius, box)
        assert leads.min() >= least - 1e-5
        for layer, reached in zip(network.layers, moved.layers, strict=True):
            assert ((reached.centre - bounds.boxes[layer].middle).abs() <= bounds.boxes[layer].reach + 1e-5).all()
            assert (reached.centre - layer.centre).flatten(1).norm(dim=1).max() <= bounds.balls[layer] + 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_patches_give_what_whole_rows_give(name):
    network = Network.around(trace(seeded(MODELS[name], gain=2)), torch.rand(1, 2, 10, 10))
    bounds = Bounds(network, norm_named("linf"), 0.05, 1, Survey())
    for layer in network.layers[1:]:
        rows = Rows.picking(torch.arange(layer.shape.numel()), torch.ones(layer.shape.numel()), layer.shape)
        assert torch.allclose(bounds.least(layer, rows), bounds.least(layer, rows.whole(layer.shape)), atol=1e-5)


@pytest.mark.parametrize("stride, dilation, groups", [(1, 1, 1), (2, 1, 1), ((1, 3), 2, 2)])
def test_a_convolutions_stretch_is_just_above_its_matrixs_norm(stride, dilation, groups):
    convolution = seeded(lambda: nn.Conv2d(2, 4, 3, stride, 1, dilation, groups, bias=False))
    layer = Network.around(trace(nn.Sequential(convolution, nn.Flatten())), torch.rand(1, 2, 14, 14)).layers[1]
    exact = torch.linalg.matrix_norm(convolution(torch.eye(392).view(-1, 2, 14, 14)).flatten(1), 2)
    assert exact - 1e-5 <= layer.stretch() < 1.2 * exact


@given(SEEDS, st.floats(0.01, 5))
def test_the_gain_over_a_ball_and_a_box_is_the_optimum(seed, radius):
    torch.manual_seed(seed)
    slopes, room = torch.rand(1, 30).double(), (1.3 * torch.rand(1, 30).double() - 0.3).relu()
    best = -linprog(-slopes[0], np.ones((1, 30)), [radius], bounds=[(0, each) for each in room[0].tolist()]).fun
    assert best - 1e-9 <= GAINS["l1"](slopes, room, radius) <= 1.02 * best + 0.005 * radius
    moves = (torch.logspace(-3, 3, 20_000).double()[:, None] * slopes).minimum(room)
    best = (moves[moves.norm(dim=1) <= radius] @ slopes[0]).max()
    assert best <= GAINS["l2"](slopes, room, radius) + 1e-9 <= (1.02 if radius < 1 else 1.2) * best


@given(SEEDS, st.integers(2, 4))
def test_the_tropical_lead_over_a_box_is_that_of_linear_programs(seed, width):
    layer = seeded(lambda: TropicalLayer(width, 2), seed).double()
    box, (own, rival) = Interval(*torch.rand(2, 1, width).double()), layer.weight.numpy()
    # For each pair k, j: minimise top - bottom - (z_k - z_j), where bottom <= z - rival <= top.
    ones, zeros, eye = np.ones((width, 1)), np.zeros((width, 1)), np.eye(width)
    rows = np.block([[eye, -ones, zeros], [-eye, zeros, ones]])
    ranges = [*zip(box.low[0].tolist(), box.high[0].tolist(), strict=True), (None, None), (None, None)]
    exact = min(
        linprog([*(eye[j] - eye[k]), 1, -1], rows, [*rival, *-rival], bounds=ranges).fun + own[k] - own[j]
        for k, j in permutations(range(width), 2)
    )
    top = Network.around(trace(layer), box.middle).top
    assert top.least_leads(box, torch.tensor([0]))[0, 1] == pytest.approx(exact, abs=1e-7)


def exact_distance(model, image, norm):
    """A mixed-integer program for each rival, on Linear, ReLU and a linear or tropical top."""
    (weight, bias), top = (each.double().numpy() for each in model[0].parameters()), model[2]
    centres, label, big = top.weight.double().numpy(), int(model(image).argmax()), 50
    (width, pixels), point = weight.shape, image.double().numpy()
    sizes = {"x": pixels, "size": pixels, "z": width, "on": width, "k": width, "j": width, "ends": 4, "distance": 1}
    unit = dict(zip(sizes, np.split(np.eye(sum(sizes.values())), np.cumsum(list(sizes.values()))[:-1]), strict=True))
    x, size, z, on, k, j, (high, low, own_high, own_low), distance = unit.values()
    shared = [(size - x, -point, np.inf), (size + x, point, np.inf), (z - weight @ x, bias, np.inf)]
    shared += [(z - weight @ x + big * on, -np.inf, bias + big), (z - big * on, -np.inf, 0), (z, 0, np.inf), (x, 0, 1)]
    shared += [
        (distance - (size if norm == "linf" else size.sum(0)), 0, np.inf),
        (np.stack([k.sum(0), j.sum(0)]), 1, 1),
    ]
    whole, found = (on + k + j).sum(0), []
    for rival in set(range(len(centres))) - {label}:
        if isinstance(top, nn.Linear):
            wins = [((centres[rival] - centres[label]) @ z, float(top.bias[label] - top.bias[rival]), np.inf)]
        else:
            wins = [(z - high, -np.inf, centres[rival]), (z - low, centres[rival], np.inf)]
            wins += [(z - own_high - big * k, centres[label] - big, np.inf)]
            wins += [
                (z - own_low + big * j, -np.inf, centres[label] + big),
                (own_high - own_low - high + low, 0, np.inf),
            ]
        constraints = [LinearConstraint(*each) for each in shared + wins]
        ranges = Range(np.where(whole, 0, -np.inf), np.where(whole, 1, np.inf))
        found.append(milp(distance[0], constraints=constraints, integrality=whole, bounds=ranges).fun)
    return min(np.inf if each is None else each for each in found)


@pytest.mark.parametrize("norm", ["linf", "l1"])
@pytest.mark.parametrize("top", ["linear", "tropical"])
def test_a_radius_lies_a_little_below_the_exact_distance(top, norm):
    shares = []
    for seed in range(4):
        model = seeded(lambda: nn.Sequential(nn.Linear(5, 5), nn.ReLU(), TOPS[top](5, 3)), seed, gain=4)
        images = torch.rand(3, 5)
        radii = certify(model, images, model(images).argmax(1), norm).radius
        exact = torch.tensor([exact_distance(model, image, norm) for image in images])
        shares += (radii / exact)[exact.isfinite()].tolist()
    assert len(shares) > 6 and max(shares) <= 1 and np.mean(shares) > 0.8


@pytest.mark.parametrize("norm", NORMS)
def test_on_a_linear_model_the_proof_meets_the_attack(norm):
    model, images = seeded(lambda: nn.Linear(40, 4)), (2 * torch.rand(6, 40) - 0.7).clamp(0, 1)
    labels = model(images).argmax(1)
    shares = certify(model, images, labels, norm).radius / attack(model, images, labels, norm=norm).distance
    assert 0.95 < shares.min() <= shares.max() < 1


@pytest.mark.parametrize(
    "base, top",
    [*zip(["lenet5", "modified_lenet5", "small_cnn", "wide_cnn", "resnet18"], [*TOPS, "tropical"], strict=True)],
)
def test_the_built_in_models_get_a_radius(base, top):
    side = 8 if base == "resnet18" else 20
    model = seeded(
        lambda: Model.named(base)().build((1, side, side), 3, Top.named(top)(8)), gain=0.1 if base == "resnet18" else 1
    )
    image = torch.rand(1, 1, side, side)
    label = model(image).argmax(1)
    radius = certify(model, image, label, effort=0.05).radius
    assert radius > 0 and not attack(model, image, label, gd="pgd", norm="linf", eps=radius).success.any()


def test_eps_stops_the_proof_and_a_wrong_image_has_no_radius():
    model, images = seeded(MODELS["relu"], gain=3), torch.rand(5, 2, 10, 10)
    labels = (model(images).argmax(1) + torch.tensor([1, 0, 0, 0, 0])) % 3
    free = certify(model, images, labels, effort=0.9)
    eps = float(free.radius[1:].mean())
    capped = certify(model, images, labels, eps=eps, effort=0.9).radius
    assert free.radius[0] == capped[0] == 0 and free.misclassified.tolist() == [True, *[False] * 4]
    assert torch.allclose(capped, free.radius.clamp(max=eps), rtol=0.04) and 0 < (capped >= eps).sum() < 4
    assert (certify(model, images, labels, effort=0).radius[1:] < free.radius[1:]).all()


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "layer, name",
    [
        (nn.GELU(), r"gelu.*layer 1 \(GELU\)"),
        (nn.LayerNorm(4), "layer_norm"),
        (TropicalLayer(4, 4), "linear"),
        (Applying(lambda x: x * x), "mul"),
        (Applying(lambda x: 1 / (x + 9)), "truediv"),
        (Applying(lambda x: x.half().float()), "half"),
        (Applying(lambda x: x.view(torch.int32).view(torch.float32)), "view"),
        (Applying(lambda x: x if x.sum() > 0 else x.clone()), "cannot read the graph"),
    ],
)
def test_other_layers_are_refused_by_name(layer, name):
    with pytest.raises(InputError, match=name):
        certify(seeded(lambda: nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 3))), torch.rand(2, 4), 0)


def test_a_single_logit_and_a_tuple_of_outputs():
    line, images = seeded(lambda: nn.Linear(6, 1)), 0.4 + 0.2 * torch.rand(3, 6)
    exact = line(images)[:, 0].abs() / line.weight.abs().sum()
    for ending in (lambda x: x, lambda x: x.squeeze(1), lambda x: {"logits": x, "more": 2 * x}, lambda x: (None, x)):
        radius = certify(nn.Sequential(line, Applying(ending)), images, (line(images)[:, 0] > 0).long()).radius
        assert ((0.96 * exact < radius) & (radius < exact)).all()


def test_a_stored_proof_serves_only_the_same_graph(tmp_path):
    images, ceiling = torch.full((1, 2), 0.5), [0.9]
    model = Applying(
        lambda x: torch.cat([x[:, :1] * 0 + 0.01, 100 * (x[:, 1:] - ceiling[0]).relu() + 1e-4 * x[:, :1]], 1)
    )
    first = certify(model, images, 0, store=tmp_path).radius
    (file,) = tmp_path.rglob("*.npz")
    written = file.stat().st_mtime_ns
    assert certify(model, images, 0, store=tmp_path).radius == first and file.stat().st_mtime_ns == written
    ceiling[0] = 0.6  # The answers at the image stay the same.
    assert certify(model, images, 0, store=tmp_path).radius < 0.101 < 0.35 < first
