"""The default detector on fresh trainings and test images, and what each topological part would add to it.

Foolbox's DeepFool and Carlini-Wagner attacks, and modified_lenet5, played no part in choosing its settings.
"""

from dataclasses import dataclass, replace
from functools import partial

import foolbox
import numpy as np
import torch
from common import arguments, show
from gudhi.representations import PersistenceImage
from networks import BRIEF, FASHION, Network
from scipy.stats import t as student
from sklearn.covariance import LedoitWolf

from tropbench.attacks import Facet, Victim, attack
from tropbench.attacks.selection import Selection
from tropbench.attacks.verify import rounded
from tropbench.data import Mnist
from tropbench.detectors import DenoisedMargin, Denoising, Detector, EdgeCount, Mahalanobis, MaxNode, Profile, score_all
from tropbench.detectors.base import observe
from tropbench.detectors.denoiser import denoised, with_mixed_noise
from tropbench.detectors.everyday import Everyday
from tropbench.detectors.protocol import Protocol
from tropbench.detectors.sets import CleanCounts, ImageSet
from tropbench.models import Custom, LeNet5, LinearTop, ModifiedLeNet5, SmallCnn, TropicalTop
from tropbench.progress import silent
from tropbench.topology import RHO, longest_bars, wasserstein
from tropbench.training import Blueprint

SHORT = replace(BRIEF, epochs=4)
NETWORKS = {
    "Fashion, plain CNN": Blueprint(SmallCnn(), LinearTop(), FASHION, BRIEF, seed=11),
    "Fashion, small ResNet": Blueprint(Custom("networks:small_resnet"), LinearTop(None), FASHION, SHORT, seed=12),
    "Fashion, tropical CNN": Blueprint(SmallCnn(), TropicalTop(), FASHION, BRIEF, seed=13),
    "Fashion, modified_lenet5": Blueprint(ModifiedLeNet5(), LinearTop(), FASHION, replace(BRIEF, epochs=2), seed=14),
    "MNIST, tropical LeNet5": Blueprint(LeNet5(), TropicalTop(), Mnist(), BRIEF, seed=15),
}


@dataclass(frozen=True)
class Vectorised(Detector):
    """The Mahalanobis distance of the diagram's persistence image from those of its predicted class."""

    name = "vectorised"

    def fit(self, clean):
        reach = np.array(max(each.births.max() for each in clean.persistences(clean.images[:100])))
        vectors = np.concatenate(
            [self.vectors(reach, batch) for batch in observe(clean.network, clean.images, clean.rho)]
        )
        means = np.stack([vectors[clean.labels == label].mean(0) for label in range(clean.network.classes)])
        return {"reach": reach, "means": means, "precision": LedoitWolf().fit(vectors - means[clean.labels]).precision_}

    def score(self, state, batch):
        offsets = self.vectors(state["reach"], batch) - state["means"][batch.predictions]
        return np.sqrt(((offsets @ state["precision"]) * offsets).sum(1))

    def vectors(self, reach, batch):
        bars = [np.sqrt(longest_bars(each.diagram, 100)[:, ::-1] / reach) for each in batch.persistences]
        return PersistenceImage(0.06, lambda bar: bar[1], [8, 8], [0, 1, 0, 1]).fit_transform(bars)


@dataclass(frozen=True)
class GraphChange(DenoisedMargin):
    """How far the weights at which neurons enter the graph move when the image is denoised, in the later layers."""

    name = "graph_change"
    needs_graphs = True

    def score(self, state, batch):
        restored = observe(batch.network, denoised(state, batch.images), RHO)
        others = [each for part in restored for each in part.persistences]
        return np.array([self.change(*pair) for pair in zip(batch.persistences, others, strict=True)])

    def change(self, before, after):
        later = before.graph.bounds[len(before.graph.bounds) // 2]
        one, other = before.entries[later:], after.entries[later:]
        return np.abs(one - other).sum() / (one.sum() + other.sum() + 1e-9)


@dataclass(frozen=True)
class DiagramChange(GraphChange):
    name = "diagram_change"

    def change(self, before, after):
        return wasserstein(longest_bars(before.diagram, 10), longest_bars(after.diagram, 10))


PARTS = [MaxNode(), EdgeCount(), Profile(closeness=0, views=2200), Vectorised(), GraphChange(), DiagramChange()]
DETECTORS = [Denoising(), DenoisedMargin(), Mahalanobis(), *PARTS]


def held_out_attacks(victim, chosen):
    model = foolbox.PyTorchModel(victim.model, (0, 1))
    attacks = {
        "DeepFool": foolbox.attacks.L2DeepFoolAttack(overshoot=0.1),
        "C&W": foolbox.attacks.L2CarliniWagnerAttack(3, 60, 0.05, confidence=1, initial_const=1),
    }
    for name, method in attacks.items():
        images = rounded(method(model, chosen.images, chosen.labels, epsilons=None)[0])
        # Where its C&W fails, Foolbox returns a black image.
        fools = (victim.logits(images).argmax(1) != chosen.labels) & images.flatten(1).any(1)
        yield ImageSet.of("held out", None, chosen.indices, chosen.images, images, fools, name)


def at_margins(victim, chosen):
    for kappa in (1, 3, 5):
        found = attack(victim, chosen.images, chosen.labels, kappa=kappa, bits=8)
        yield ImageSet.of("margin", kappa, chosen.indices, chosen.images, found.images, found.success, f"κ={kappa}")


def gain(sets, before, after):
    """In points of the mean share caught, with a 95% interval over the attacked images."""
    attacks = [
        (each, b.astype(float) - a)
        for each, a, b in zip(sets, before, after, strict=True)
        if each.kind == "attack" and len(a)
    ]
    sources = torch.cat([each.sources for each, _ in attacks]).unique().numpy()
    by_image = np.zeros(len(sources))
    for each, change in attacks:
        by_image[np.searchsorted(sources, each.sources)] += 100 * change * len(sources) / len(change) / len(attacks)
    reach = student.ppf(0.975, len(sources) - 1) * by_image.std(ddof=1) / len(sources) ** 0.5
    return f"{by_image.mean():+.1f} ± {reach:.1f}"


options = arguments(__doc__, n=150, networks="0,1,2,3,4", validation=0)
ablation = []
for name, blueprint in (list(NETWORKS.items())[int(place)] for place in options.networks.split(",")):
    model, data = Network(blueprint).load(options.store)
    images, rate = (
        blueprint.train.divide(data.train)[1] if options.validation else data.test,
        0.01 if "MNIST" in name else 0.05,
    )
    victim = Victim(model, images.images(slice(8)))
    chosen = Selection.first_correct(victim, images, 300 + options.n)[300:]
    protocol = Protocol(
        victim, images, chosen, CleanCounts(550, 1000, 450), RHO, rate, partial(attack, victim), blueprint.seed, silent
    )
    evaluation = protocol.evaluate(DETECTORS, Facet(), Everyday())
    more = [*held_out_attacks(victim, chosen[:100]), *(at_margins(victim, chosen) if "MNIST" in name else ())]
    sets, scores = zip(
        *evaluation.scored, *((each, score_all(evaluation.fitted, each.images)) for each in more), strict=True
    )
    flags = [[own[row] > fitted.threshold for own in scores] for row, fitted in enumerate(evaluation.fitted)]
    means = [
        np.mean([own.mean() for each, own in zip(sets, row, strict=True) if each.kind == "attack" and len(own)])
        for row in flags
    ]
    rows = [
        [fitted.detector.name, *(100 * own.mean() for own in row), 100 * mean]
        for fitted, row, mean in zip(evaluation.fitted, flags, means, strict=True)
    ]
    show([name, *(f"{each.name or 'clean'} ({len(each.l2)})" for each in sets), "Mean"], rows, ".1f")

    # A part joins the default as its own signals do: as one more surprise, against clean and noisy images.
    _, held_out, _ = protocol.clean_images()
    usual = torch.cat([held_out[:300], with_mixed_noise(held_out[:300], 0.12, torch.Generator().manual_seed(0))[0]])
    middle, high = np.quantile(score_all(evaluation.fitted, usual), [0.5, 0.95], axis=1)[..., None]
    joined = [
        own[0] + np.logaddexp(0, np.log(19) * (own - middle) / (high - middle + 1e-12))
        for own in (score_all(evaluation.fitted, held_out), *scores)
    ]
    cells = []
    for row in range(len(DETECTORS) - len(PARTS), len(DETECTORS)):
        threshold = Detector().threshold(joined[0][row], rate)
        cells.append(gain(sets, flags[0], [own[row] > threshold for own in joined[1:]]))
    ablation.append([name, f"{100 * means[0]:.1f}", *cells])
    show(["Network", "Default", *(f"+ {each.name}" for each in PARTS)], ablation)
