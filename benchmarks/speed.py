"""Default facet against the usual minimum-norm attacks at 1,000 steps, on five kinds of network."""

import math
from dataclasses import replace
from functools import partial

import foolbox
from adv_lib.attacks import ddn, fmn
from common import arguments, first_right, judged, show, timed
from networks import BRIEF, FASHION, NETWORKS, Network

from tropbench.attacks import Facet, attack
from tropbench.models import Custom, LinearTop, ModifiedLeNet5
from tropbench.training import Blueprint

STEPS = 1000
SHORT = replace(BRIEF, epochs=2, rate=0.001)
TIMED = {
    "LeNet5, tropical": NETWORKS["lenet5-tropical"],
    "ModifiedLeNet5, tropical": Network(Blueprint(ModifiedLeNet5(), train=SHORT, seed=21)),
    "small_cnn, linear": NETWORKS["fashion-linear"],
    "A small ResNet": Network(Blueprint(Custom("networks:small_resnet"), LinearTop(None), FASHION, SHORT, seed=22)),
    "A small transformer": Network(
        Blueprint(Custom("transformer:small_transformer"), LinearTop(None), FASHION, SHORT, seed=23)
    ),
}


def foolbox_ddn(model, images, labels):
    return foolbox.attacks.DDNAttack(steps=STEPS).run(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels)


PEERS = {
    "l2": [foolbox_ddn, partial(ddn, steps=STEPS, levels=None)],
    "linf": [partial(fmn, norm=math.inf, steps=STEPS)],
    "l1": [partial(fmn, norm=1, steps=STEPS)],
}


def compare(model, images, labels, norm):
    """With the faster peer. facet runs before and after, since a machine's speed drifts."""
    ours, before = timed(lambda: attack(model, images, labels, norm=norm))
    theirs, seconds = min((judged(model, images, labels, norm, peer) for peer in PEERS[norm]), key=lambda run: run[1])
    own = (before + timed(lambda: attack(model, images, labels, norm=norm))[1]) / 2
    both = ours.success & theirs.isfinite()
    ratio = float(ours.distance[both].mean() / theirs[both].mean())
    return [int(ours.success.sum()), int(theirs.isfinite().sum()), ratio, own, seconds, seconds / own]


if __name__ == "__main__":
    options = arguments(__doc__, n=100, first=3000, networks="0,1,2,3,4", norms="l2,linf,l1")
    header = ["network", "norm", "facet fools", "the peer", "mean over the peer's", "seconds", "the peer's", "ratio"]
    for name, network in (list(TIMED.items())[int(place)] for place in options.networks.split(",")):
        model, data = network.load(options.store)
        images, labels = first_right(model, data.test.subset(slice(options.first, None)), options.n)
        attack(model, images[:2], labels[:2], gd=Facet(effort=0.01))  # Loads the compiled kernels.
        show(header, [[name, norm, *compare(model, images, labels, norm)] for norm in options.norms.split(",")])
