"""Mean proved radius over facet's mean distance, and the time for a radius."""

import resource

from common import arguments, show, timed
from networks import BRIEF, FASHION, NETWORKS, Network

from tropbench.attacks import attack
from tropbench.certify import certify
from tropbench.models import LeNet5, LinearTop, SmallCnn, logits_of
from tropbench.training import Blueprint, PgdTraining

CERTIFIED = {
    "fashion-pgd-linear": Network(Blueprint(SmallCnn(), LinearTop(), FASHION, BRIEF, objective=PgdTraining(eps=0.1))),
    "lenet5-linear": Network(Blueprint(LeNet5(), LinearTop())),
} | {name: NETWORKS[name] for name in ("fashion-pgd-tropical", "lenet5-tropical")}

options = arguments(__doc__, n=40, first=100, effort=1.0, norms="linf,l2", networks=",".join(CERTIFIED))
rows = []
for name in options.networks.split(","):
    model, data = CERTIFIED[name].load(options.store)
    test = data.test.subset(slice(options.first, options.first + options.n))
    right = test.subset(logits_of(model, test.images()).argmax(1) == test.labels)
    for norm in options.norms.split(","):
        distance = attack(model, right.images(), right.labels, norm=norm).distance
        proof, seconds = timed(lambda: certify(model, right.images(), right.labels, norm, effort=options.effort))  # noqa: B023
        assert (proof.radius < distance).all()
        means = float(proof.radius.mean()), float(distance.mean())
        rows.append([name, norm, *means, means[0] / means[1], seconds / len(right)])
show(["Network", "Norm", "Proved", "facet", "Ratio", "Seconds an image"], rows, ".3g")
print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
