"""What a GPU needs of the code, checked without one."""

import copy
from dataclasses import fields, is_dataclass, replace

import pytest
import torch
from scipy import stats
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tropbench.attacks import Altered, Ddn, Facet, Pgd, Plain, Square, Victim, attack, chance
from tropbench.attacks.problem import Ledger, Walk
from tropbench.data import Split
from tropbench.execution import devices, search_model
from tropbench.execution.search_model import SearchModel
from tropbench.models import NormedCnn, TropicalLayer
from tropbench.models.inference import sharing_copy
from tropbench.training import Blueprint, IntervalTraining, PgdTraining, Standard, Trades, Training
from tropbench.training.loop import Trainer

BRIEF = Facet(effort=0.05)
every_search = pytest.mark.parametrize(
    "settings",
    [
        *({"gd": BRIEF, "norm": norm} for norm in ("l2", "linf", "l1")),
        {"gd": BRIEF, "targets": 3},
        {"gd": Ddn(steps=3)},
        {"gd": Plain(rounds=1, steps=3)},
        {"gd": Altered(rounds=1, steps=3)},
        *({"gd": gd, "norm": norm, "eps": 0.01} for gd in (Pgd(steps=3), Square(steps=3)) for norm in ("l1", "linf")),
    ],
)


@pytest.fixture
def victim():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 8), TropicalLayer(8, 4))
    model[1].weight.data.normal_()
    model[4].weight.data[3] *= 3
    images = torch.rand(6, 1, 4, 4)
    return model, images, model(images).argmax(1)


class Waits(TorchDispatchMode):
    """Records the operations that would make the host and a GPU wait for each other."""

    def __init__(self):
        super().__init__()
        self.found, self.operations = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += 1
        indices = args[1] if "aten.index" in str(func) and isinstance(args[1], list | tuple) else []
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        from_a_list = "lift_fresh" in str(func) and args[0].ndim
        names = ("_local_scalar", "nonzero", "masked_select", "unique", "equal")
        if by_mask or from_a_list or any(name in str(func) for name in names):
            self.found.append(str(func))
        return func(*args, **kwargs or {})


def as_replayed(inputs):
    return [torch.tensor(float(each)) if type(each) in (int, float) else each for each in inputs]


def test_waits_are_noticed():
    x = torch.rand(3)
    with Waits() as waits:
        bool(x.any()), x[x > 0], x.new_tensor([1, 2])
    assert len(waits.found) == 3


@every_search
def test_no_step_of_a_search_waits_or_replaces_its_tensors(victim, settings, monkeypatch):
    waits = Waits()

    def watched(walk, *inputs):
        before, inputs = dict(vars(walk)), as_replayed(inputs)
        with waits:
            walk.step(*inputs)
        assert all(vars(walk)[name] is part for name, part in before.items())

    monkeypatch.setattr(Walk, "advance", watched)
    attack(*victim, **settings)
    assert waits.operations and not waits.found


@pytest.mark.parametrize("objective", [Standard(), PgdTraining(steps=2), Trades(steps=2), IntervalTraining()])
def test_no_step_of_a_training_waits(objective):
    images, labels = torch.rand(8, 1, 16, 16), torch.arange(8) % 2
    trainer = Trainer(Blueprint(NormedCnn()).build((1, 16, 16), 2), Split(images, labels), Training(), 0, objective)
    trainer.optimiser.step = lambda: None  # torch's fused one reads the rate on the host only on a CPU.
    numbers = as_replayed([0.001, 0.1])
    with Waits() as waits:
        trainer.step(images, labels, *numbers)
    assert waits.operations and not waits.found


def on_fake_gpu(part):
    if isinstance(part, torch.Tensor):
        return torch.empty(part.shape, dtype=part.dtype, device="cuda")
    if isinstance(part, SearchModel):
        moved, module = copy.copy(part), part.classifier.module
        moved._rewritten = sharing_copy(module, {id(each): on_fake_gpu(each) for each in module.parameters()})
        moved.centres = on_fake_gpu(part.centres)
        return moved
    if isinstance(part, Walk | Ledger):
        moved = copy.copy(part)
        vars(moved).update({name: on_fake_gpu(each) for name, each in vars(part).items()})
        return moved
    if is_dataclass(part):
        return replace(part, **{field.name: on_fake_gpu(getattr(part, field.name)) for field in fields(part)})
    return part


@every_search
def test_a_step_leaves_no_tensor_on_the_cpu(victim, settings, monkeypatch):
    steps = []
    monkeypatch.setattr(Walk, "advance", lambda walk, *inputs: steps.append((walk, inputs)) or walk.step(*inputs))
    attack(*victim, **settings)
    # Without a GPU, autograd cannot start its threads for one.
    monkeypatch.setattr(torch.autograd, "grad", lambda value, inputs: [torch.empty_like(inputs)])
    monkeypatch.setattr(torch.Tensor, "requires_grad_", lambda tensor: tensor)
    walk, inputs = steps[0]
    with FakeTensorMode(allow_non_fake_inputs=True):
        moved = on_fake_gpu(walk)
        moved.step(*map(on_fake_gpu, inputs))
        moved.problem.ledger.passes = walk.problem.ledger.passes
        with pytest.raises(RuntimeError, match="device"):
            moved.step(*map(on_fake_gpu, inputs))


def test_a_search_that_runs_out_of_memory_goes_on_in_halves(victim):
    model, images, labels = victim
    expected = attack(*victim)

    def overflow(layer, inputs):
        if inputs[0].requires_grad and len(inputs[0]) > 8:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(overflow)
    found = attack(prepared := Victim(model, images), images, labels)
    assert prepared.network.rows <= 8 and found.success.all()
    torch.testing.assert_close(found.l2, expected.l2, rtol=0.01, atol=0)


def test_a_pass_on_a_gpu_follows_its_free_memory(monkeypatch):
    for free, rows in {2**33: 1024, 2**33 + 10**9: 1024, 2**30: 128, 0: 1}.items():
        monkeypatch.setattr(devices, "_free_bytes", lambda device, free=free: free)
        assert devices.rows_per_pass(2**20, 0, torch.device("cuda")) == rows


def test_random_numbers_depend_on_their_row_alone_and_have_their_law():
    seeds = torch.arange(200)
    numbers = chance.uniform(seeds, 200)
    assert numbers[7].equal(chance.uniform(seeds[7:8], 200)[0]) and 0 < numbers.min() < numbers.max() < 1
    assert stats.kstest(numbers.flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(chance.normal(seeds, 200).flatten(), "norm").pvalue > 0.01
    for other in (numbers.roll(1, 0), numbers.roll(1, 1), chance.uniform(chance.next_seeds(seeds), 200)):
        assert abs(stats.pearsonr(numbers.flatten(), other.flatten()).statistic) < 0.02


class InHalfPrecision(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        # The branch on x keeps it from being traced.
        return self.change(x) if x.any() and torch.is_autocast_enabled("cpu") else x


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x + 0.2,
        lambda x: x + 0 / (x < 0),
        lambda x: x.nonexistent,
        lambda x: x + 3 * (x - (8 * x).round() / 8).detach(),
    ],
    ids=["faithful", "biased", "overflowing", "failing", "wrong-only-off-the-originals"],
)
def test_half_precision_cannot_weaken_the_result(change, monkeypatch):
    torch.manual_seed(0)
    layers = InHalfPrecision(change), nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 2, bias=False), nn.Flatten()
    model, images = nn.Sequential(*layers), torch.randint(9, (12, 1, 4, 4)) / 8
    labels = model(images).argmax(1)
    exact = attack(model, images, labels, gd=Facet(effort=0.3))
    monkeypatch.setattr(search_model, "_WORTH_HALVING", 0)
    monkeypatch.setattr(search_model, "half_precision", lambda device: torch.bfloat16)
    rough = attack(model, images, labels, gd=Facet(effort=0.3))
    assert exact.success.all() and (rough.l2 < 1.02 * exact.l2).all() and rough.l2.mean() < 1.005 * exact.l2.mean()
