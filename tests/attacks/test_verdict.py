"""A reported success holds on the user's model, or the model is refused with the cause."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tropbench.attacks import Facet, Victim, attack
from tropbench.errors import InputError
from tropbench.execution.precision import strict_float32
from tropbench.models import Blueprint, Classifier, Custom, NoTop, TropicalLayer

QUICK = Facet(effort=0.3)


class Net(nn.Module):
    def __init__(self, before=lambda x: x, relu=F.relu, after=lambda x: x, top=nn.Linear):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(12, 16), top(16, 4)
        self.first.weight.data.normal_()
        self.before, self.relu, self.after = before, relu, after

    def forward(self, x):
        return self.after(self.last(self.relu(self.first(self.before(x) - 0.5))))


IMAGES = torch.rand(20, 12, generator=torch.Generator().manual_seed(0))


def attacked(model, gd=QUICK):
    return attack(model, IMAGES, Net()(IMAGES).argmax(1), gd=gd)


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (partial(F.dropout, p=0.1), "is random"),
        (lambda x: x + 0.02 * torch.randn_like(x), "is random"),
        (lambda x: x + 0.1 * np.random.rand(), "is random"),
        (lambda x: x.flip(1) if random.random() < 0.1 else x, "is random"),
        (nn.BatchNorm1d(12, track_running_stats=False), "rest of its batch"),
        (lambda x: (x - x.mean()) / x.std(), "rest of its batch"),
        (lambda x: x / x.max(), "rest of its batch"),
        (lambda x: x * (0.5 if len(x) == 1 else 1), "rest of its batch"),
        (lambda x: x * (0.9 if len(x) == 13 else 1), "did not hold on a second pass"),
    ],
)
def test_a_model_whose_answer_is_not_a_function_of_the_image_is_refused(before, cause):
    with pytest.raises(InputError, match=cause):
        attacked(Net(before))


def test_a_model_that_draws_numbers_without_using_them_is_attacked_and_the_generator_left_alone():
    model = Net(lambda x: x + 0 * torch.randn_like(x))
    assert attacked(model).success.all()
    state = torch.get_rng_state()
    Victim(model, IMAGES)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_random_model_is_refused_before_it_is_trained(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "noisy_net.py").write_text(
        "from torch import nn\nclass Net(nn.Linear):\n"
        "  def __init__(self): super().__init__(784, 10)\n"
        "  def forward(self, x): return super().forward(nn.functional.dropout(x.flatten(1), 0.1))"
    )
    assert cli("attack", *tiny, "model=custom", "model.factory=noisy_net:Net").refused("is random")


def in_tf32(x):
    """Keeps 10 bits where cuDNN would."""
    cut = (x.detach().view(torch.int32) & ~0x1FFF).view(torch.float32)
    return x + (cut - x.detach()) if torch.backends.cudnn.allow_tf32 else x


def test_successes_hold_in_float32_though_the_model_ran_in_tf32_or_under_autocast():
    model = Net(relu=lambda x: in_tf32(x).relu())
    assert not torch.equal(model(IMAGES), Net()(IMAGES))
    with torch.autocast("cpu"):
        result = attack(model, IMAGES, labels := Net().double()(IMAGES.double()).argmax(1), gd=QUICK)
        assert torch.is_autocast_enabled("cpu")
    assert torch.backends.cudnn.allow_tf32 and result.success.all()
    for size in (1, 7, 20):
        assert (torch.cat([Net()(part) for part in result.images.split(size)]).argmax(1) != labels).all()
    assert (Net().double()(result.images.double()).argmax(1) != labels).all()


def precision_settings():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "mixed"

    cudnn, mkldnn, matmul = torch.backends.cudnn, torch.backends.mkldnn, torch.backends.cuda.matmul
    owners = (torch.backends, cudnn, cudnn.conv, cudnn.rnn, matmul, mkldnn, mkldnn.matmul, mkldnn.conv)
    older = (lambda: cudnn.allow_tf32, lambda: matmul.allow_tf32, torch.get_float32_matmul_precision)
    return [*(owner.fp32_precision for owner in owners), *map(read, older)]


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_the_users_precision_is_off_inside_and_back_afterwards(choose):
    at_first = precision_settings()
    with strict_float32():  # Puts back what this test chooses.
        torch.backends.cudnn.allow_tf32 = True
        choose()
        chosen = precision_settings()
        with strict_float32():
            assert not {"tf32", "bf16", True, "medium", "high"} & set(precision_settings())
        assert precision_settings() == chosen
        torch.backends.fp32_precision = "none"
    assert precision_settings() == at_first


def test_the_allowance_covers_a_model_that_rounds_far_more_than_its_logits_show():
    model = Net(relu=lambda x: (x.relu()[..., None] / 3 + torch.tensor([700.0, -300, -400])).sum(-1))
    result = attacked(model)
    assert result.success.all() and (Net()(result.images).argmax(1) != Net()(IMAGES).argmax(1)).all()


@pytest.mark.parametrize("scale", [1e-20, 1e-9, 1e9, 1e20])
def test_logits_of_any_scale_give_the_same_distances_or_a_refusal(scale):
    model = Net(after=lambda logits: scale * logits)
    if abs(np.log10(scale)) > 10:
        with pytest.raises(InputError, match="rescale"):
            attacked(model)
    else:
        torch.testing.assert_close(attacked(model).l2, attacked(Net()).l2, rtol=0.02, atol=0)


def test_logits_that_an_offset_has_blurred_are_refused():
    with pytest.raises(InputError, match="rounding blurs"):
        attacked(Net(after=lambda logits: logits + 1e6))


def relu_for_its_effect(x):
    x.relu_()
    return x


@pytest.mark.parametrize(
    "relu",
    [
        nn.ReLU(),
        nn.ReLU(inplace=True),
        torch.relu,
        relu_for_its_effect,
        lambda x: F.relu(x) if x.isfinite().all() else x,
    ],
)
def test_the_search_is_the_same_however_a_relu_is_written_and_whether_or_not_it_can_be_traced(relu):
    assert torch.equal(attacked(Net(relu=relu)).images, attacked(Net()).images)


def test_a_relu_that_is_nearly_active_lets_a_gradient_through_and_changes_no_output():
    network, points = Victim(Net(), IMAGES).network, IMAGES.clone().requires_grad_()
    hard, soft = (network(points, softness).logits for softness in (None, 0.5))
    slopes = [torch.autograd.grad(logits.sum(), points)[0] for logits in (hard, soft)]
    assert torch.equal(hard, soft) and not torch.allclose(*slopes, atol=0.01)


@pytest.mark.parametrize(
    ("after", "scale"),
    [
        (lambda x: x, 1),
        (lambda x: (3 * x).log_softmax(1), 3),
        (lambda x: x if len(x) else None, 1),
        (lambda x: x + torch.tensor([0.002, 0, 0, 0]), None),
        (lambda x: -x, None),
        (lambda x: x[:, :3], None),
    ],
)
def test_a_tropical_layer_is_final_only_if_the_logits_are_its_own(after, scale):
    model = Net(after=after, top=TropicalLayer)
    classifier = Classifier(model, IMAGES)
    assert (classifier.centres is not None and classifier.scale) == pytest.approx(scale or False, rel=1e-4)
    if scale:
        torch.testing.assert_close(classifier(IMAGES).features, model.first(IMAGES - 0.5).relu())


def test_the_graph_keeps_a_skip_connection_and_reads_a_change_in_place():
    model = Net(relu=lambda x: relu_for_its_effect(x + 1) + x)
    *_, add, _, _, _, _ = Classifier(model, IMAGES).graph().graph.nodes
    assert [node.meta["operation"] for node in (add, *add.args)] == ["add", "relu", "linear"]


def lazy():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(10))


def test_a_lazy_layer_draws_its_weights_from_the_seed(monkeypatch):
    monkeypatch.setattr(Custom, "_factory", lambda self: lazy)
    first, again, other = (Blueprint(Custom("a:b"), NoTop(), seed=seed).build((1, 4, 4), 10) for seed in (0, 0, 1))
    images = torch.rand(2, 1, 4, 4)
    assert torch.equal(first(images), again(images)) and not torch.equal(first(images), other(images))


@pytest.mark.parametrize(
    "foreign",
    [
        lambda: Net(after=lambda logits: (logits.flip(1), logits)),
        lambda: Net(after=lambda logits: {"logits": logits, "other": -logits}),
        lambda: Net(after=torch.squeeze),
        lambda: Net().half(),
        lambda: Net().double(),
        lambda: torch.compile(Net()),
        lambda: Net().forward,
    ],
)
def test_python_takes_models_and_arrays_as_they_come(foreign):
    images, labels = IMAGES.double().numpy()[::-1], Net()(IMAGES).argmax(1).numpy()[::-1]
    found = attack(foreign(), images, labels, gd=QUICK).l2
    assert float(found.mean()) == pytest.approx(float(attacked(Net()).l2.mean()), rel=0.03)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_stands_for_two_classes_unless_it_is_a_probability(shape):
    model = Net(after=lambda logits: (logits[:, 1] - logits[:, 0]).view(shape))
    labels = (model(IMAGES).flatten() > 0).long()
    assert torch.equal(model(attack(model, IMAGES, labels, gd=QUICK).images).flatten() > 0, labels == 0)
    with pytest.raises(InputError, match="sigmoid"):
        attack(nn.Sequential(model, nn.Sigmoid()), IMAGES, labels)
