import pytest
import torch

from tropbench.attacks import Altered, ConstantTau, DecayingTau, PaperTau, Plain, attack
from tropbench.attacks.carlini_wagner import thresholded_distance
from tropbench.models import TropicalLayer


def by_the_book(model, image, label, settings, logits=None):
    """Equation 40 for one image, with autograd and torch's Adam."""
    best, c, failing, working = torch.inf, settings.c, 0, None
    for _ in range(settings.rounds):
        variables = torch.atanh((1 - 1e-6) * (2 * image - 1)).requires_grad_()
        adam, succeeded = torch.optim.Adam([variables], settings.rate), False
        for _ in range(settings.steps):
            point = (variables.tanh() + 1) / 2
            if model(point[None]).argmax() != label:
                best, succeeded = min(best, (point - image).norm().item()), True
            scores = (logits or model)(point[None])[0]
            f = (scores[label] - scores[torch.arange(len(scores)) != label].max()).clamp(min=0)
            adam.zero_grad()
            ((point - image).square().sum() + c * f).backward()
            adam.step()
        failing, working = (failing, c) if succeeded else (c, working)
        c = 10 * c if working is None else (failing + working) / 2
    return best


def test_plain_descent_is_equation_40(tropical):
    model, images, labels = tropical
    settings = Plain(c=0.01, rounds=4, steps=15, patience=99)
    expected = [by_the_book(model, image, label, settings) for image, label in zip(images[:3], labels, strict=False)]
    assert min(expected) < torch.inf
    assert attack(model, images[:3], labels[:3], gd=settings).l2.tolist() == pytest.approx(expected, rel=1e-3)


def test_altered_descent_is_equations_42_and_43(tropical):
    model, images, labels = tropical
    settings = Altered(c=0.1, rounds=3, steps=15, patience=99, tau=ConstantTau(0.5))

    def surrogate(points):
        offsets = model[:-1](points)[:, None] - model[-1].weight
        return -((offsets - 0.5).clamp(min=0).sum(2) - (offsets + 0.5).clamp(max=0).sum(2))

    expected = [by_the_book(model, *pair, settings, surrogate) for pair in zip(images, labels, strict=True)]
    assert min(expected) < torch.inf
    assert attack(model, images, labels, gd=settings).l2.tolist() == pytest.approx(expected, rel=1e-3)


def test_giving_up_on_creeping_rounds_saves_passes_of_random_starts_alone(linear):
    (first, first_patient), (more, patient) = (
        [attack(*linear, gd=gd, msp=msp) for gd in (Plain(rounds=5), Plain(rounds=5, creep=0))] for msp in (1, 2)
    )
    assert torch.equal(first.images, first_patient.images) and torch.equal(first.passes, first_patient.passes)
    assert (more.passes - first.passes).sum() < 0.9 * (patient.passes - first.passes).sum()
    assert more.success.all() and float(more.l2.mean()) == pytest.approx(float(patient.l2.mean()), rel=0.01)


def test_the_papers_tau_starts_at_its_rank_and_shrinks_only_below_every_offset():
    tau = PaperTau(rank=2).initial(torch.tensor([[1.0, -5, 3], [1, -5, 3]]))
    offsets = torch.tensor([[[1.0, -2, 2], [0, 0, -2.9]], [[1, -2, 2], [0, 0, -3.1]]])
    assert tau.tolist() == [3, 3]
    assert PaperTau().updated(tau, offsets, torch.ones(2)).tolist() == pytest.approx([2.7, 3])


def test_the_shrinks_of_tau_are_counted(tropical):
    settings = Altered(rounds=2, steps=20, patience=99, tau=DecayingTau(every=5))
    assert attack(*tropical, gd=settings).events.tolist() == [8] * 6


def test_centring_makes_the_surrogate_blind_to_shifts():
    features, centres, tau = torch.randn(3, 5), torch.randn(4, 5), torch.full((3,), 0.3)
    for centred in (True, False):
        here, there = (
            thresholded_distance(Altered(centred=centred).offsets(z, centres), tau) for z in (features, features + 7)
        )
        assert torch.allclose(here, there, atol=1e-4) == centred


def test_until_flipped_pushes_on_where_the_surrogate_is_already_satisfied():
    # Summed over the coordinates the point is nearer class 1, though in the tropical distance it is nearer class 0.
    layer, point = TropicalLayer(3, 2), torch.full((1, 3), 0.5)
    layer.weight.data = 0.5 + torch.tensor([[0.2, 0.2, 0.1], [0.2, 0.0, -0.1]])
    options = {"c": 1.0, "rounds": 2, "steps": 60, "tau": ConstantTau(0.0)}
    stalls, pushes = (attack(layer, point, [0], gd=Altered(until_flipped=on, **options)) for on in (False, True))
    assert pushes.success and not stalls.success
