from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, milp
from torch import nn

from tropbench.attacks import Altered, Plain, Square, Victim, attack, audit
from tropbench.attacks.hidden_gradients import DOUBLED, NOISE, STRONGEST, TRANSFER, findings, verdict
from tropbench.attacks.rays import along_rays, random_noise
from tropbench.attacks.response import is_steplike
from tropbench.threat import Goal

ONES = np.ones(10)
SOUND = {STRONGEST: ONES, DOUBLED: 0.99 * ONES, "plain": 1.2 * ONES, TRANSFER: 2 * ONES, NOISE: 9 * ONES}
HALF = np.arange(10) < 5


@pytest.mark.parametrize(
    ("changed", "flat", "words"),
    [
        ({}, 0 * HALF, "None of the 6 tests"),
        ({"altered": np.where(HALF, np.inf, 1)}, HALF, "None of the 7 tests"),
        ({}, ONES, "gradient is zero at 100%"),
        ({STRONGEST: np.where(HALF, np.inf, 1)}, 0 * HALF, "facet fails at any radius on 50%"),
        (
            {"plain": np.where(HALF, np.inf, 0.8)},
            0 * HALF,
            "plain beats facet by 10%), so the model may be less robust",
        ),
        ({DOUBLED: 0.9 * ONES}, 0 * HALF, "twice the effort beats facet by 10%"),
        ({TRANSFER: np.where(HALF, 0.5, 2)}, 0 * HALF, "twin beats facet by 25%"),
        ({NOISE: 0.5 * ONES}, 0 * HALF, "random noise beats"),
    ],
)
def test_each_sign_reaches_the_verdict(changed, flat, words):
    assert words in verdict(findings(SOUND | changed, flat))


def goal_of(labels):
    return Goal(labels, False, torch.full((len(labels),), 1e-4))


def test_a_ray_through_the_nearest_point_finds_it(linear):
    model, images, labels = linear
    best = attack(model, images, labels)
    _, l2 = along_rays(Victim(model, images), images, goal_of(labels), 7 * (best.images - images))
    torch.testing.assert_close(l2, best.l2, rtol=0.01, atol=0)


def test_random_noise_really_fools_but_from_farther(linear):
    model, images, labels = linear
    found, l2 = random_noise(Victim(model, images), images, goal_of(labels), seed=0)
    assert (model(found).argmax(1) != labels).all() and (l2 > attack(model, images, labels).l2).all()


class Rounding(nn.Module):
    def __init__(self, rounding):
        super().__init__()
        torch.manual_seed(0)
        self.rounding, self.dense = rounding, nn.Linear(64, 3).requires_grad_(False)
        self.dense.weight.normal_()
        self.dense.bias.copy_(-self.dense.weight.sum(1) / 2)

    def forward(self, x):
        return self.dense(self.rounding(x).flatten(1))


def nearest_by_flipping(model, image, label, order):
    """The exact optimum for a linear model on pixels that are rounded to 0 or 1."""
    weight, logits, pixels = model.dense.weight.numpy(), model.dense(image.round().flatten()), image.flatten().numpy()
    costs, flips = np.abs(pixels - 0.5) ** order, 1 - 2 * pixels.round()
    programs = (
        LinearConstraint((weight[rival] - weight[label]) * flips, lb=float(logits[label] - logits[rival]))
        for rival in {0, 1, 2} - {label}
    )
    return min(milp(costs, constraints=each, integrality=1, bounds=(0, 1)).fun for each in programs) ** (1 / order)


ROUNDINGS = {
    "a true gradient": lambda x: 0.999 * x.round() + 0.001 * x,
    "a false gradient": lambda x: x + (x.round() - x).detach(),
    "a zero gradient": torch.round,
    "no gradient": lambda x: torch.from_numpy(x.numpy() > 0.5).float(),
    "a steep slope": lambda x: (6000 * (x - 0.5)).sigmoid(),
}


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("l1", 1)])
@pytest.mark.parametrize("rounding", ROUNDINGS.values(), ids=ROUNDINGS)
def test_an_audit_sees_through_rounding_and_raises_a_sign(rounding, norm, order, monkeypatch):
    monkeypatch.setattr("tropbench.attacks.ensemble._LONG_LOOK", Square(steps=5))
    monkeypatch.setattr("tropbench.attacks.ensemble._second_opinions", lambda *args: {})
    model, images = Rounding(rounding), torch.rand(9, 1, 8, 8)
    labels = model(images).argmax(1)
    exact = [nearest_by_flipping(model, image, int(label), order) for image, label in zip(images, labels, strict=True)]
    result = audit(model, images, labels, norm, effort=0.1)
    assert (model(result.images).argmax(1) != labels).all() and "There are signs" in result.verdict
    assert result.distance.median() <= 1.1 * np.median(exact)


def test_an_audit_within_eps_sees_through_rounding_too():
    model, images = Rounding(torch.round), torch.rand(9, 1, 8, 8)
    labels = model(images).argmax(1)
    exact = torch.tensor([nearest_by_flipping(model, *pair, 2) for pair in zip(images, labels.tolist(), strict=True)])
    assert audit(model, images, labels, eps=1.2 * float(exact.max())).success.all()


@pytest.mark.parametrize(("rounding", "expected"), [(lambda x: (255 * x).round() / 255, True), (torch.tanh, False)])
def test_rounding_to_8_bits_is_noticed_and_a_smooth_curve_is_not(rounding, expected):
    assert is_steplike(Victim(Rounding(rounding), torch.rand(2, 1, 8, 8)).network) == expected


def test_a_sound_tropical_network_shows_no_sign_though_altered_stalls(tropical, monkeypatch):
    monkeypatch.setattr("tropbench.attacks.ensemble.Altered", partial(Altered, rounds=1, steps=2))
    monkeypatch.setattr("tropbench.attacks.ensemble.Plain", partial(Plain, rounds=4, c=0.1))
    result = audit(*tropical)
    assert result.attacks["altered"].isinf().any() and result.verdict.startswith("None of")


def test_an_audit_gives_wrong_images_distance_0_and_agrees_with_itself_at_eps(tropical):
    model, images, labels = tropical
    labels[0] = (labels[0] + 1) % 4
    curve = audit(model, images, labels, "linf")
    eps = 1.01 * float(curve.distance.median())
    assert curve.distance[0] == 0 and curve.misclassified.tolist() == [True] + [False] * 5
    assert torch.equal(audit(model, images, labels, "linf", eps).success, curve.distance <= eps)
    assert audit(model, images[:1], labels[:1]).distance.tolist() == [0]
