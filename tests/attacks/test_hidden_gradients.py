import numpy as np
import pytest
import torch

from tropbench.attacks import Victim, attack
from tropbench.attacks.hidden_gradients import DOUBLED, NOISE, STRONGEST, TRANSFER, findings, verdict
from tropbench.attacks.rays import along_rays, random_noise

ONES = np.ones(10)
SOUND = {STRONGEST: ONES, DOUBLED: 0.99 * ONES, "plain": 1.2 * ONES, TRANSFER: 2 * ONES, NOISE: 9 * ONES}
HALF = np.arange(10) < 5


@pytest.mark.parametrize(
    ("changed", "flat", "words"),
    [
        ({}, 0 * HALF, "None of the 6 tests"),
        ({}, HALF, "gradient is zero at 50%"),
        ({"plain": np.where(HALF, np.inf, 1)}, 0 * HALF, "plain fails at any radius on 50%), but no test shows"),
        ({DOUBLED: 0.9 * ONES}, 0 * HALF, "lowers the mean L2 by 10%), so the model may be less robust"),
        ({TRANSFER: np.where(HALF, 0.5, 2)}, 0 * HALF, "twin beats the gradient attack on 50%"),
        ({NOISE: 0.5 * ONES}, 0 * HALF, "random noise beats"),
    ],
)
def test_each_sign_reaches_the_verdict(changed, flat, words):
    assert words in verdict(findings(SOUND | changed, flat))


def test_a_ray_through_the_nearest_point_finds_it(linear):
    model, images, labels = linear
    best = attack(model, images, labels)
    _, l2 = along_rays(Victim(model, images), images, labels, 7 * (best.images - images))
    torch.testing.assert_close(l2, best.l2, rtol=0.01, atol=0)


def test_random_noise_really_fools_but_from_farther(linear):
    model, images, labels = linear
    found, l2 = random_noise(Victim(model, images), images, labels, seed=0)
    assert (model(found).argmax(1) != labels).all() and (l2 > attack(model, images, labels).l2).all()
