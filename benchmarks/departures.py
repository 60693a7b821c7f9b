"""What each of the recipe homology_paper's four departures from the paper's protocol is worth to the paper's rules."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from common import arguments, show

from tropbench.attacks import Plain, Victim, attack
from tropbench.attacks.selection import Selection
from tropbench.detectors import AverageNode, Clean, EdgeCount, EdgeWeight, MaxNode, fit, score_all
from tropbench.runner.plan import plan
from tropbench.topology import RHO, Network
from tropbench.training import Standard, trained


@dataclass(frozen=True)
class InHalfPrecision(Standard):
    """Fifty epochs of this network take hours in float32. The weights stay in float32."""

    name = "in_half_precision"

    def loss(self, network, images, labels, done):
        with torch.autocast(images.device.type, torch.bfloat16):
            return super().loss(network, images, labels, done)


def rows(name, model, gd, n, own_thresholds=False, percentile=90):
    """Accuracy on equal numbers of attacked and clean images, as in the paper."""
    victim, test = Victim(model, data.test.images(slice(8))), data.test
    everyone = Selection.first_correct(victim, test, recipe.n)
    fitting, held_out, tested = recipe.clean.draw(len(test), 0, everyone.indices)
    aimed, targets = everyone[:n].towards_every_other(10)
    clean = Clean(Network(model, data.shape), test.images(fitting), test.labels[fitting].numpy(), RHO)
    for kappa in recipe.kappa:
        rules = [MaxNode(), AverageNode(), EdgeCount(percentile=percentile if kappa else 90), EdgeWeight()]
        fitted = fit(rules, clean, clean.images if own_thresholds else test.images(held_out))
        found = attack(
            victim, aimed.images, aimed.labels, gd=gd, targets=targets, kappa=kappa, store=options.store / "attacks"
        )
        thresholds = np.array([each.threshold for each in fitted])[:, None]
        caught, false = (
            (score_all(fitted, each) > thresholds).mean(1)
            for each in (found.images[found.success], test.images(tested))
        )
        yield [
            name,
            kappa,
            int(found.success.sum()),
            float(found.l2[found.success].mean()),
            *(100 * (caught + 1 - false) / 2),
        ]


if __name__ == "__main__":
    options = arguments(__doc__, epochs=50, few=10, parts="recipe,search,training")
    recipe = plan("detect", {"experiment": "homology_paper"}, multirun=False).settings
    data, header = (
        recipe.data.load(),
        ["Protocol", "κ", "Attacks", "Mean L2", "max_node", "average_node", "edge_count", "edge_weight"],
    )
    report = partial(show, header, numbers=".2f")
    if "training" in options.parts:
        long = replace(recipe.train, epochs=options.epochs, patience=options.epochs, keep_best=False)
        model = trained(replace(recipe.blueprint, train=long, objective=InHalfPrecision()), data, options.store).model
        report([*rows(f"{options.epochs} epochs", model, recipe.gd, 2 * options.few)])
        report([*rows(f"{options.epochs} epochs, the paper's thresholds", model, recipe.gd, 2 * options.few, True, 95)])
    if "recipe" in options.parts:
        model = trained(recipe.blueprint, data, options.store).model
        report([*rows("The recipe", model, recipe.gd, recipe.n)])
        report([*rows("Thresholds from the 550", model, recipe.gd, recipe.n, own_thresholds=True)])
        report([*rows("95th percentile", model, recipe.gd, recipe.n, percentile=95)])
    if "search" in options.parts:
        model = trained(recipe.blueprint, data, options.store).model
        report(
            [
                *rows("The recipe's search", model, recipe.gd, options.few),
                *rows("The full search", model, Plain(), options.few),
            ]
        )
