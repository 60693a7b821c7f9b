import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tropbench.attacks import attack
from tropbench.detectors import DenoisedMargin, Denoising, evade, fit, load_detector
from tropbench.detectors.denoiser import denoised


@pytest.fixture(scope="module")
def fitted(digits):
    return fit([Denoising(steps=200)], digits.clean, digits.held_out, false_positive_rate=0.05)[0]


@pytest.fixture(scope="module")
def right(digits):
    return digits.test.subset(digits.model(digits.test.images()).argmax(1) == digits.test.labels)


def test_the_denoiser_takes_most_noise_off_images_that_it_never_saw(fitted, right):
    images = right.images(slice(50))
    noisy = (images + 0.1 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    assert F.mse_loss(denoised(fitted.state, noisy), images) < 0.3 * F.mse_loss(noisy, images)


def test_a_step_along_the_gradient_is_caught_and_the_same_step_shuffled_is_not(digits, fitted, right):
    images = right.images().requires_grad_()
    step = 0.12 * torch.autograd.grad(F.cross_entropy(digits.model(images), right.labels), images)[0].sign()
    order = torch.randperm(784, generator=torch.Generator().manual_seed(0))
    aimed, shuffled = ((images.detach() + each).clamp(0, 1) for each in (step, step.flatten(1)[:, order].view_as(step)))
    fools, harmless = (digits.model(aimed).argmax(1) != right.labels), digits.model(shuffled).argmax(1) == right.labels
    assert fools.sum() > 50 and fitted.flags(aimed[fools]).mean() > 0.9
    assert fitted.flags(shuffled[harmless]).mean() < 0.15 and fitted.flags(right.images()).mean() < 0.1


@pytest.mark.parametrize("kappa", [0, 6])
def test_nearest_attacks_are_caught_at_any_margin(digits, fitted, right, kappa):
    found = attack(digits.model, right.images(slice(20)), right.labels[:20], kappa=kappa, bits=8)
    assert found.success.all() and fitted.flags(found.images).mean() >= 0.9


def test_the_baseline_is_the_margin_that_denoising_takes(digits, right):
    (baseline,) = fit([DenoisedMargin(steps=200)], digits.clean, digits.held_out, 0.05)
    images = right.images(slice(5))
    before, after = (digits.model(each).detach() for each in (images, denoised(baseline.state, images)))
    same = before.argmax(1) == after.argmax(1)
    expected = (after.topk(2).values.diff() - before.topk(2).values.diff())[:, 0]
    np.testing.assert_allclose(baseline.score(images)[same], expected[same], atol=1e-4)


def test_an_attacker_who_follows_its_gradient_gets_past_it(digits, fitted, right):
    originals, labels = right.images(slice(6)), right.labels[:6]
    (_, at_first), (images, l2) = (
        evade(fitted, digits.model, originals, labels, digits.clean.images, queries=queries) for queries in (38, 300)
    )
    assert (digits.model(images).argmax(1) != labels).all() and not fitted.flags(images).any()
    assert l2.mean() < 0.8 * at_first.mean()


def test_it_is_saved_whole_and_a_score_does_not_depend_on_the_batch(digits, fitted, right, tmp_path):
    images = right.images(slice(9))
    fitted.save(tmp_path / "detector.npz")
    with torch.inference_mode():
        alone = [
            load_detector(tmp_path / "detector.npz", digits.model).score(images[row : row + 1])[0] for row in (0, 8)
        ]
    np.testing.assert_allclose(alone, fitted.score(images)[[0, 8]], rtol=1e-3)
