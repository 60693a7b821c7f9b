"""Default facet against adversarial-library's minimum-norm attacks at 1,000 steps, in every norm."""

import math
from functools import partial

import torch
from adv_lib.attacks import alma, ddn, fmn, pdgd, pdpgd
from common import arguments, first_right, judged, show, timed
from networks import NETWORKS

from tropbench.attacks import attack

STEPS = 1000
PEERS = {
    "linf": {
        "FMN": partial(fmn, norm=math.inf, steps=STEPS),
        "PDPGD": partial(pdpgd, norm=math.inf, num_steps=STEPS),
    },
    "l1": {"FMN": partial(fmn, norm=1, steps=STEPS), "PDPGD": partial(pdpgd, norm=1, num_steps=STEPS)},
    "l2": {
        "DDN": partial(ddn, steps=STEPS, levels=None),
        "ALMA": partial(alma, num_steps=STEPS),
        "PDGD": partial(pdgd, num_steps=STEPS),
    },
}


def compare(model, images, labels, norm):
    ours, seconds = timed(lambda: attack(model, images, labels, norm=norm))
    peers = [judged(model, images, labels, norm, method) for method in PEERS[norm].values()]
    best = torch.stack([distance for distance, _ in peers]).amin(0)
    both = best.isfinite() & ours.success
    means = [float(distance[both].mean()) for distance in (ours.distance, best)]
    counts = [
        int(ours.success.sum()),
        int(best.isfinite().sum()),
        float(ours.passes.float().mean()),
        int(ours.passes.max()),
    ]
    return [*counts, *means, means[0] / means[1], seconds, min(seconds for _, seconds in peers)]


def compare_on_grid(model, images, labels):
    ours = attack(model, images, labels, bits=8)
    theirs, _ = judged(model, images, labels, "l2", partial(ddn, steps=STEPS, levels=256))
    both = ours.success & theirs.isfinite()
    means = [float(distance[both].mean()) for distance in (ours.distance, theirs)]
    return [int(ours.success_8bit.sum()), int(theirs.isfinite().sum()), None, None, *means, means[0] / means[1]]


if __name__ == "__main__":
    options = arguments(__doc__, n=100, first=1000, networks=",".join(NETWORKS), norms="linf,l1,l2")
    header = ["network", "norm", "facet fools", "the peers", "mean passes", "most", "facet's mean", "the peers' best"]
    for name in options.networks.split(","):
        model, data = NETWORKS[name].load(options.store)
        images, labels = first_right(model, data.test.subset(slice(options.first, None)), options.n)
        rows = [[name, norm, *compare(model, images, labels, norm)] for norm in options.norms.split(",")]
        rows.append([name, "l2, 8 bits", *compare_on_grid(model, images, labels)])
        show([*header, "ratio", "seconds", "the fastest peer's"], rows, ".4g")
