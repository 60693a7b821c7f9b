"""`audit(eps=)` against standard AutoAttack: how many images each leaves standing, and in what time."""

from common import arguments, show, timed
from networks import NETWORKS
from pyautoattack import AutoAttack

from tropbench.attacks import audit
from tropbench.models import logits_of
from tropbench.threat import norm_named


def standing(model, images, labels, norm, eps, found):
    """Judged afresh, in the same way for both."""
    is_within = norm_named(norm).size((found - images).flatten(1)) <= eps + 1e-5
    is_right, stays_right = (logits_of(model, each).argmax(1) == labels for each in (images, found))
    return is_right & (stays_right | ~is_within)


def by_autoattack(model, images, labels, norm, eps):
    return AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0).run_standard_evaluation(images, labels)[0]


def compare(model, images, labels, norm, eps):
    ours, seconds = timed(lambda: audit(model, images, labels, norm, eps).images)
    theirs, their_seconds = timed(lambda: by_autoattack(model, images, labels, norm, eps))
    left, their_left = (standing(model, images, labels, norm, eps, found) for found in (ours, theirs))
    counts = [int(each.sum()) for each in (left, their_left, left & ~their_left)]
    return [eps, *counts, seconds, their_seconds, their_seconds / seconds]


if __name__ == "__main__":
    options = arguments(__doc__, n=200, first=2000, networks=",".join(NETWORKS))
    header = ["network", "norm", "eps", "audit leaves", "AutoAttack leaves", "only audit leaves", "seconds", "its"]
    for name in options.networks.split(","):
        model, data = NETWORKS[name].load(options.store)
        test = data.test.subset(slice(options.first, options.first + options.n))
        images, labels = test.images(), test.labels
        rows = [[name, norm, *compare(model, images, labels, norm, eps)] for norm, eps in NETWORKS[name].eps.items()]
        show([*header, "times as fast"], rows, ".3g")
