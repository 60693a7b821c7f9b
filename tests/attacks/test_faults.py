"""Faults that attack libraries are known to have had. Each method must be free of each."""

import gc
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from oracles import nearest_linear
from torch import nn

from tropbench.attacks import Altered, Ddn, Facet, Method, Plain, attack
from tropbench.errors import InputError

QUICK = [Facet(effort=0.3), Ddn(steps=60), Plain(c=0.1, rounds=3, steps=40), Altered(c=0.1, rounds=3, steps=40)]
every_method = pytest.mark.parametrize("gd", QUICK, ids=lambda gd: gd.name)


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, images):
        return self.after(self.model(self.before(images)))


def distances(images, originals):
    return (images - originals).flatten(1).norm(dim=1)


@every_method
def test_a_shift_of_all_logits_changes_nothing(tropical, gd):
    model, images, labels = tropical
    assert (model(images) < 0).all()
    negative = attack(model, images, labels, gd=gd)
    positive = attack(Wrapped(model, after=lambda logits: logits + 20), images, labels, gd=gd)
    assert negative.success.any()
    torch.testing.assert_close(positive.l2, negative.l2, rtol=0.02, atol=1e-4)


@every_method
def test_success_is_a_fresh_prediction_at_any_batch_size(tropical, gd):
    model, images, labels = tropical
    result = attack(model, images, labels, gd=gd)
    for size in (1, 4, 6):
        predictions = torch.cat([model(batch).argmax(1) for batch in result.images.split(size)])
        assert torch.equal(predictions != labels, result.success)
    torch.testing.assert_close(result.l2[result.success], distances(result.images, images)[result.success])


@every_method
def test_a_failure_is_the_original_at_infinite_distance(tropical, gd):
    model, images, labels = tropical
    mask = torch.ones_like(images, dtype=torch.bool)
    mask[0] = False
    result = attack(model, images, labels, gd=gd, mask=mask)
    assert not result.success[0] and result.l2[0] == torch.inf
    assert torch.equal(result.images[0], images[0])


@every_method
def test_an_image_does_not_depend_on_its_batch_mates(tropical, gd):
    model, images, labels = tropical
    # In double precision, so that the rounding of other batch sizes cannot send a search another way.
    model, images = model.double(), images.double()
    together = attack(model, images, labels, gd=gd, msp=2)
    alone = attack(model, images[4:5], labels[4:5], gd=gd, msp=2)
    torch.testing.assert_close(alone.images[0], together.images[4], rtol=0, atol=1e-6)
    assert alone.passes[0] == together.passes[4]


# The paper's rate of 0.1 is too coarse for 1%, and DDN's loss is not the margin once a target has several rivals.
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(
    ("gd", "classes"), [(Facet(), 4), (Ddn(steps=300), 2), (Plain(rate=0.02, c=0.1, rounds=6, patience=50), 2)]
)
def test_a_linear_model_is_solved_within_one_percent(linear, gd, classes, targeted):
    whole, images, _ = linear
    model = Wrapped(whole, after=lambda logits: logits[:, :classes])
    weight, bias = whole.weight[:classes].double().numpy(), whole.bias[:classes].double().numpy()
    labels = model(images).argmax(1)
    targets = (labels + 1) % classes if targeted else [None] * len(labels)
    exact = [
        nearest_linear(weight, bias, image.double().numpy(), int(label), None if target is None else int(target))
        for image, label, target in zip(images, labels, targets, strict=True)
    ]
    ratio = attack(model, images, labels, gd=gd, targets=targets if targeted else None).l2.numpy() / np.array(exact)
    assert ratio.min() > 0.9999 and ratio.max() < 1.01


def test_the_result_is_the_smallest_success_over_steps(linear):
    model, images, labels = linear
    nearest = attack(model, images, labels).images - images

    @dataclass(frozen=True)
    class Wandering(Method):
        name = "wandering"

        def search(self, problem, starts):
            for stretch in (1.3, 1.1, 0.5, 1.2):
                problem.forward(problem.clip(problem.originals + stretch * nearest))
                yield 1.0

    expected = (images + 1.1 * nearest).clamp(0, 1)
    torch.testing.assert_close(attack(model, images, labels, gd=Wandering()).images, expected)


@every_method
def test_more_starts_never_make_a_result_worse(tropical, gd):
    one, three = (attack(*tropical, gd=gd, msp=msp) for msp in (1, 3))
    assert (three.l2 <= one.l2).all() and (three.l2 < one.l2).any()
    assert (three.passes > one.passes).all()


@every_method
def test_black_and_white_pixels_stay_finite_and_in_range(tropical, gd):
    model, images, _ = tropical
    images = torch.where(images < 0.3, 0, torch.where(images > 0.7, 1, images))
    result = attack(model, images, model(images).argmax(1), gd=gd)
    assert result.success.any() and ((result.images >= 0) & (result.images <= 1)).all()


@pytest.mark.parametrize("pixel", [-0.01, 1.01, torch.nan])
def test_images_outside_the_unit_range_are_refused(tropical, pixel):
    model, images, labels = tropical
    images[0, 0, 0, 0] = pixel
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        attack(model, images, labels)


def test_distances_are_in_pixel_space_when_the_model_normalises(linear):
    model, images, _ = linear
    normalising = Wrapped(model, before=lambda x: x.sub_(0.5).div_(0.1))
    labels = normalising(images.clone()).argmax(1)
    weight = model.weight.double().numpy() / 0.1
    bias = model.bias.double().numpy() - weight.sum(1) / 2
    exact = [nearest_linear(weight, bias, x.double().numpy(), int(y)) for x, y in zip(images, labels, strict=True)]
    np.testing.assert_allclose(attack(normalising, images, labels).l2, exact, rtol=0.01)


def test_misclassified_images_are_marked_and_not_searched(linear):
    model, images, labels = linear
    labels[0] = (labels[0] + 1) % 4
    result = attack(model, images, labels)
    assert result.misclassified.tolist() == [True] + [False] * 5
    assert result.l2[0] == 0 and result.passes[0] == 1


def test_success_after_rounding_is_reported_apart(linear):
    model, images, labels = linear
    result = attack(model, images, labels)
    still_wrong = model((255 * result.images).round() / 255).argmax(1) != labels
    assert result.success.all() and not still_wrong.all()
    assert torch.equal(result.success_8bit, still_wrong)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
def test_memory_is_flat_in_the_number_of_steps(linear):
    live = []

    def count_tensors(label, done, total):
        if done in (10, 90) and len(live) < 1 + (done == 90):
            live.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))

    for gd in (Ddn(steps=200), Plain(rounds=100, steps=2, patience=5)):
        live.clear()
        attack(*linear, gd=gd, progress=count_tensors)
        assert live[1] <= live[0] + 10
