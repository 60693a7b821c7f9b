import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tropbench.attacks import Ddn, attack
from tropbench.data import Mnist
from tropbench.detectors import evade, load_detector
from tropbench.detectors.evaluation import quality
from tropbench.detectors.noise import with_noise
from tropbench.errors import InputError

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.fixture(scope="module")
def right(digits):
    return digits.test.subset(digits.model(digits.test.images()).argmax(1) == digits.test.labels)


@pytest.mark.parametrize(("kappa", "ink_only", "closeness"), [(0, False, 2), (0, True, 2), (6, False, 0)])
def test_attacks_are_told_from_clean_images(digits, right, profile, kappa, ink_only, closeness):
    """A confident attack has a clean image's margin, so there the graph alone must tell."""
    images, labels = right.images(slice(40)), right.labels[:40]
    mask = images > 0 if ink_only else None
    result = attack(digits.model, images, labels, gd=Ddn(steps=80), targets=(labels + 1) % 10, kappa=kappa, mask=mask)
    fitted = replace(profile, detector=replace(profile.detector, closeness=closeness))
    assert result.success.sum() > 25
    assert quality(fitted.score(right.images()), fitted.score(result.images[result.success]), 0).auc > 0.95


def test_clean_and_harmlessly_noisy_images_pass(digits, profile):
    images = digits.test.images()
    noisy = with_noise(images, torch.full((len(images),), 2.0), torch.Generator().manual_seed(1))
    assert 0.01 < profile.flags(images).mean() < 0.1
    assert profile.flags(noisy).mean() < 0.1


def test_noise_has_the_size_asked_for_after_clipping(digits):
    images, sizes = digits.test.images(slice(4)), torch.tensor([0, 0.1, 2, 6])
    noisy = with_noise(images, sizes, torch.Generator().manual_seed(0))
    assert noisy.min() >= 0 and noisy.max() <= 1
    torch.testing.assert_close((noisy - images).flatten(1).norm(dim=1), sizes, atol=1e-4, rtol=1e-4)


def test_evasions_fool_the_model_pass_the_detector_and_shrink_with_effort(digits, right, profile):
    originals, labels = right.images(slice(6)), right.labels[:6]
    (_, at_first), (images, l2) = (
        evade(profile, digits.model, originals, labels, digits.clean.images, queries=queries) for queries in (38, 150)
    )
    assert (digits.model(images).argmax(1) != labels).all() and not profile.flags(images).any()
    assert images.min() >= 0 and images.max() <= 1
    torch.testing.assert_close((images - originals).flatten(1).norm(dim=1), l2)
    assert (l2 <= at_first).all() and l2.mean() < 0.95 * at_first.mean()


def test_nothing_evades_a_detector_that_flags_everything(digits, right, profile):
    originals, strict = right.images(slice(2)), replace(profile, threshold=-1)
    images, l2 = evade(strict, digits.model, originals, right.labels[:2], digits.clean.images, queries=42)
    assert l2.isinf().all() and torch.equal(images, originals)


def test_a_saved_detector_scores_alike_and_only_with_its_model(digits, profile, tmp_path):
    path, images = tmp_path / "detector.npz", digits.test.images(slice(10))
    profile.save(path)
    loaded = load_detector(path, digits.model)
    assert (loaded.detector, loaded.threshold) == (profile.detector, profile.threshold)
    np.testing.assert_allclose(loaded.score(images), profile.score(images), rtol=1e-5)

    tuned, rewired = copy.deepcopy(digits.model), copy.deepcopy(digits.model)
    tuned[0].weight.data *= 1.05
    rewired[1] = nn.Tanh()
    for other in (tuned, rewired, nn.Linear(5, 10)):
        with pytest.raises(InputError, match="fitted to another model"):
            load_detector(path, other)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"header": json.dumps({"format": 2})}, "has format 2"),
        ({"images": np.zeros(3)}, "not written by tropbench"),
        ({"header": np.array([print], object)}, "cannot read fitted detector"),
    ],
)
def test_other_files_are_refused(digits, tmp_path, arrays, message):
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_detector(tmp_path / "other.npz", digits.model)


@pytest.mark.parametrize("name", ["detector", "denoising"])
def test_a_detector_of_format_1_still_opens_and_scores_as_it_did(name):
    model = nn.Sequential(nn.Conv2d(1, 2, 7, stride=3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10))
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "detector_model.safetensors"))
    expected = json.loads((FIXTURES / f"{name}_scores.json").read_text())
    scores = load_detector(FIXTURES / f"{name}.npz", model).score(Mnist().load().test.images(slice(len(expected))))
    np.testing.assert_allclose(scores, expected, rtol=1e-2)
