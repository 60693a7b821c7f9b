from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch import nn

from tropbench.detectors import (
    All,
    AverageNode,
    Clean,
    Detector,
    EdgeCount,
    EdgeWeight,
    FeatureSqueezing,
    LogitMargin,
    Mahalanobis,
    MaxNode,
    NonzeroPixels,
    Profile,
    Wasserstein,
    fit,
    lineup,
    score_all,
)
from tropbench.detectors.base import observe
from tropbench.detectors.evaluation import quality
from tropbench.errors import InputError
from tropbench.topology import Network, diagrams, wasserstein


@pytest.fixture(scope="module")
def few(digits):
    return replace(digits.clean, images=digits.clean.images[:150], labels=digits.clean.labels[:150])


def subgraphs(clean, images, lifetime):
    return [persistence.subgraph(lifetime) for persistence in clean.persistences(images)]


def neurons(graph):
    return {int(vertex) for vertex in (*graph.sources, *graph.targets) if vertex < graph.bounds[-2]}


def test_signature_rules_follow_their_definition(digits, few):
    images = digits.test.images(slice(5))
    counts = [Counter() for _ in range(10)]
    for label, graph in zip(few.labels, subgraphs(few, few.images, 0.05), strict=True):
        counts[label].update(neurons(graph))
    rankings = [sorted(count, key=lambda neuron: (-count[neuron], neuron)) for count in counts]
    similarities = np.array(
        [
            [sum(1 - rank / len(ranking) for rank, each in enumerate(ranking) if each in own) for ranking in rankings]
            for own in map(neurons, subgraphs(few, images, 0.05))
        ]
    )
    largest, average = fit([MaxNode(lifetime=0.05), AverageNode(lifetime=0.05)], few, digits.held_out[:20], 0.1)
    assert similarities.all()
    np.testing.assert_allclose(average.score(images), similarities.mean(1), rtol=1e-5)
    disagrees = similarities.argmax(1) != digits.model(images).argmax(1).numpy()
    assert largest.flags(images).tolist() == disagrees.tolist()
    held = average.score(digits.held_out[:20])
    assert average.threshold == pytest.approx(held.mean() + held.std())


def test_edge_rules_follow_their_definition(digits, few):
    images = digits.held_out[:21]
    graphs = subgraphs(few, images, 0.05)
    count, weight = fit([EdgeCount(lifetime=0.05), EdgeWeight(lifetime=0.05)], few, images, 0.1)
    sizes, means = sorted(map(len, graphs)), np.array([graph.weights.mean() for graph in graphs])
    assert count.threshold == pytest.approx(sizes[10] + sizes[18])
    assert weight.flags(images).tolist() == (means < means.mean() - means.std()).tolist()


def test_the_default_lifetime_scales_with_the_weights():
    torch.manual_seed(0)
    layer, images, labels = nn.Linear(30, 10), torch.rand(40, 30), np.arange(40) % 10

    def counts():
        clean = Clean(Network(layer, (30,)), images, labels, rho=0.8)
        return fit([EdgeCount(relative_lifetime=0.1)], clean, images, 0.1)[0].score(images)

    before = counts()
    layer.weight.data *= 64
    assert before.any() and np.array_equal(counts(), before)


def test_wasserstein_is_the_distance_to_the_predicted_class(digits, few):
    image = digits.test.images([0])
    (fitted,) = fit([Wasserstein(references=1, bars=500)], few, few.images[:1], 0.5)
    reference = few.images[few.labels == int(digits.model(image).argmax())][:1]
    expected = wasserstein(*diagrams(digits.model, torch.cat([image, reference]), rho=few.rho))
    assert fitted.score(image)[0] == pytest.approx(expected, rel=0.02)


def test_baselines(digits, few):
    images = digits.test.images(slice(30))
    fitted = fit([LogitMargin(), FeatureSqueezing(), NonzeroPixels()], few, images, 0.1)
    logits, squeezed = digits.model(images).detach(), digits.model((images > 0.5).float()).detach()
    expected = [
        logits.topk(2).values.diff()[:, 0],
        (logits.softmax(1) - squeezed.softmax(1)).abs().sum(1),
        (images > 0).sum((1, 2, 3)),
    ]
    np.testing.assert_allclose(score_all(fitted, images), torch.stack(expected), atol=1e-4)


def test_mahalanobis_is_scipys_with_a_little_shrinkage(digits, few):
    images, last_features = digits.test.images(slice(8)), digits.model[:-1].requires_grad_(False)
    features = last_features(few.images).double().numpy()
    means = np.stack([features[few.labels == label].mean(0) for label in range(10)])
    covariance = np.cov((features - means[few.labels]).T, bias=True)
    inverse = np.linalg.inv(covariance + 0.01 * covariance.diagonal().mean() * np.eye(32))
    expected = cdist(last_features(images), means, "mahalanobis", VI=inverse).min(1)
    np.testing.assert_allclose(fit([Mahalanobis()], few, images, 0.2)[0].score(images), expected, rtol=1e-3)


def test_blank_images_and_empty_subgraphs_get_finite_scores(few):
    empty = [rule(lifetime=1e9) for rule in (MaxNode, AverageNode, EdgeCount, EdgeWeight)]
    fitted = fit([*lineup(All(views=1, steps=2)), *empty], few, few.images[:10], 0.1)
    assert np.isfinite(score_all(fitted, torch.cat([torch.zeros(1, 1, 28, 28), torch.ones(1, 1, 28, 28)]))).all()


def test_an_image_without_any_edge_gets_finite_scores():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    clean = Clean(Network(model, (1, 4, 4)), torch.rand(20, 1, 4, 4), np.arange(20) % 2, rho=0.5)
    fitted = fit(lineup(All(views=50, steps=2)), clean, clean.images, 0.1)
    assert np.isfinite(score_all(fitted, torch.zeros(1, 1, 4, 4))).all()


def test_the_threshold_keeps_its_promise_on_fresh_scores():
    scores = np.random.default_rng(0).normal(size=(4000, 100))
    exceeded = [row[0] > Detector().threshold(row[1:], 0.05) for row in scores]
    assert np.mean(exceeded) == pytest.approx(0.05, abs=0.008)


def test_quality_of_a_worked_example():
    found = quality(np.array([0, 1, 2, 5]), np.array([2, 4, 6]), threshold=2)
    assert vars(found) == pytest.approx(
        {"accuracy": 5 / 7, "f1": 2 / 3, "auc": 9.5 / 12, "false_positive_rate": 1 / 4, "flagged": 2 / 3}
    )
    assert np.isnan(quality(np.array([0, 1]), np.array([]), 0).auc)


def test_large_graphs_come_in_small_batches():
    network = Network(nn.Linear(2048, 1024), (2048,))
    assert [len(batch.images) for batch in observe(network, torch.ones(5, 2048), rho=0)] == [4, 1]


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda few: EdgeCount(lifetime=-1), "lifetime must be at least 0"),
        (lambda few: replace(few, images=few.images[:12], labels=few.labels[:12]), r"class \d has 0, and each needs 3"),
        (lambda few: replace(few, images=few.images[:, :, 1:]), r"must have shape \(1, 28, 28\), got \(1, 27, 28\)"),
        (lambda few: replace(few, labels=few.labels + 1), r"labels must lie in 0\.\.9"),
        (lambda few: fit([LogitMargin()], few, few.images[:50], 0.01), "cannot be set from only 50 clean images"),
        (lambda few: Profile(views=10**6), "views must be between 1 and 12,000"),
    ],
)
def test_bad_input(few, work, message):
    with pytest.raises(InputError, match=message):
        work(few)
