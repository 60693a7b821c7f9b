"""Where the Carlini-Wagner descents end when they fail, and how their figures depend on what the paper leaves open."""

from dataclasses import dataclass

import torch
from common import arguments, network_and_images, show

from tropbench.attacks import Altered, Plain, attack
from tropbench.attacks.statistics import summarise


def last_states(kind, model, images, labels):
    """For each failed image, at its last step: whether f had no gradient, and whether f was satisfied."""
    flat, satisfied = torch.zeros(2, len(images), dtype=torch.bool)

    @dataclass(frozen=True)
    class Watched(kind):
        def loss(self, descent, points):
            found, pushing = super().loss(descent, points)
            flat[descent.problem.images], satisfied[descent.problem.images] = ~found.gradient.any(1), ~pushing
            return found, pushing

    failed = ~attack(model, images, labels, gd=Watched(), batch=len(images)).success
    return int(failed.sum()), int(flat[failed].sum()), int(satisfied[failed].sum())


options = arguments(__doc__, n=50)
tropical = network_and_images("modified_lenet5", "tropical", options.store, options.n)
rows = [[kind.name, *last_states(kind, *tropical)] for kind in (Plain, Altered)]
show(["ModifiedLeNet5, tropical", "failed", "ended with no gradient", "ended with f satisfied"], rows)

linear = network_and_images("lenet5", "linear", options.store, options.n)
variants = {"defaults": Plain(), "gd.rounds=4": Plain(rounds=4), "gd.steps=30": Plain(steps=30)}
rows = [[name, *summarise(attack(*linear, gd=gd).l2.numpy()).values()] for name, gd in variants.items()]
show(["LeNet5, linear, plain", "success", "mean L2", "median L2"], rows)
