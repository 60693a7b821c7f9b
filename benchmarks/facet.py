"""The facet attack against Foolbox and adversarial-library: distance and time on the four MNIST networks."""

import json
from functools import partial
from pathlib import Path

import foolbox
import numpy as np
import torch
from adv_lib.attacks import alma, ddn, pdgd
from common import arguments, network_and_images, show, timed

from tropbench.attacks import Ddn, Facet, attack
from tropbench.attacks.statistics import summarise
from tropbench.execution.rewrites import with_kernels
from tropbench.models import logits_of
from tropbench.report.canvas import drawing

STEPS, FEW_STEPS = 1000, (100, 200, 400)
EFFORTS = (0.15, 0.25, 0.35, 0.5, 0.75, 1)
NETWORKS = "lenet5:tropical,lenet5:linear,modified_lenet5:tropical,modified_lenet5:linear"


def from_foolbox(method):
    return lambda model, images, labels: method.run(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels)


def ours(method):
    return lambda model, images, labels: attack(model, images, labels, gd=method).images


DDNS = {
    "Foolbox DDN": from_foolbox(foolbox.attacks.DDNAttack(steps=STEPS)),
    "adv-lib DDN": partial(ddn, steps=STEPS, levels=None),
    **{f"Foolbox DDN {steps}": from_foolbox(foolbox.attacks.DDNAttack(steps=steps)) for steps in FEW_STEPS},
}
# No target rests on the times of these, so they get tropbench's faster copy of the network, which flatters them.
OTHER_PEERS = {
    "Foolbox CW": from_foolbox(foolbox.attacks.L2CarliniWagnerAttack(steps=STEPS)),
    "Foolbox FMN": from_foolbox(foolbox.attacks.L2FMNAttack(steps=STEPS)),
    "adv-lib ALMA": partial(alma, num_steps=STEPS),
    "adv-lib PDGD": partial(pdgd, num_steps=STEPS),
}


def measure(model, images, labels, with_equal_time):
    """For each attack, its distances as judged by a fresh prediction, and its seconds."""
    runs = {}

    def run(name, method, network=model):
        found, seconds = timed(lambda: method(network, images.clone(), labels).detach())
        fooled = logits_of(model, found).argmax(1) != labels
        l2 = (found - images).flatten(1).norm(dim=1).where(fooled, torch.inf)
        runs[name] = {"l2": l2.tolist(), "seconds": seconds}

    ours(Facet(effort=0.01))(model, images[:4], labels[:4])  # Loads the compiled kernels.
    for effort in EFFORTS:
        run(f"facet {effort}", ours(Facet(effort=effort)))
    run("our ddn 100", ours(Ddn(steps=100)))
    for name, method in DDNS.items():
        run(name, method)
    for name, method in OTHER_PEERS.items():
        run(name, method, with_kernels(model, images[:4]).eval())
    if with_equal_time:
        effort = round(0.9 * ddn_seconds(runs) / runs["facet 1"]["seconds"], 1)
        run(f"facet {effort}", ours(Facet(effort=effort)))
    return runs


def ddn_seconds(runs):
    return min(runs[name]["seconds"] for name in ("Foolbox DDN", "adv-lib DDN"))


def mean_ratio(run, peer):
    """Of the mean distances, on the images where both succeed."""
    own, other = np.array(run["l2"]), np.array(peer["l2"])
    both = np.isfinite(own + other)
    return own[both].mean() / other[both].mean()


def is_as_good(run, peer):
    own, other = summarise(np.array(run["l2"])), summarise(np.array(peer["l2"]))
    no_farther = mean_ratio(run, peer) <= 1 and own["median_distance"] <= other["median_distance"]
    return no_farther and own["success_rate"] >= other["success_rate"]


def report(network, runs):
    print(network)
    facets = {name: run for name, run in runs.items() if name.startswith("facet")}
    rows = [
        [name, *summarise(np.array(run["l2"])).values(), run["seconds"], mean_ratio(runs["facet 1"], run)]
        for name, run in runs.items()
    ]
    show(["attack", "success", "mean L2", "median L2", "seconds", "facet 1's mean over its"], rows)
    print(f"facet 1 takes 1/{ddn_seconds(runs) / runs['facet 1']['seconds']:.1f} of the faster DDN's time")
    name, longest = list(facets.items())[-1]
    ratio = max(mean_ratio(longest, runs[peer]) for peer in ("Foolbox DDN", "adv-lib DDN"))
    print(f"{name}: {longest['seconds'] / ddn_seconds(runs):.2f} of its time, {ratio:.3f} of the better DDN's mean")
    for steps in FEW_STEPS:
        peer = runs[f"Foolbox DDN {steps}"]
        matches = (
            f"{name}, in {run['seconds'] / peer['seconds']:.2f} of its time"
            for name, run in facets.items()
            if is_as_good(run, peer)
        )
        print(f"DDN at {steps} steps is matched by {next(matches, 'no effort')}")
    print(flush=True)


def plot(path, results):
    with drawing(path, 10, 6.5) as figure:
        for axes, (network, runs) in zip(figure.subplots(2, 2).flat, results.items(), strict=False):
            for family in ("facet", "Foolbox DDN", "adv-lib DDN", *OTHER_PEERS):
                own = sorted(
                    (run["seconds"], np.median(run["l2"])) for name, run in runs.items() if name.startswith(family)
                )
                axes.plot(*zip(*own, strict=True), marker="o", markersize=4, label=family)
            best = min(np.median(run["l2"]) for run in runs.values())
            axes.set(title=network, xscale="log", xlabel="seconds", ylabel="median L2", ylim=(0.98 * best, 1.3 * best))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")


if __name__ == "__main__":
    options = arguments(__doc__, n=200, networks=NETWORKS, out="outputs/benchmarks/facet")
    out, results = Path(options.out), {}
    out.mkdir(parents=True, exist_ok=True)
    for network in options.networks.split(","):
        model, top = network.split(":")
        # A network takes up to a quarter of an hour, so finished ones are kept. Delete the folder to measure anew.
        saved = out / f"{model}-{top}-{options.n}-{options.threads}.json"
        if not saved.exists():
            runs = measure(*network_and_images(model, top, options.store, options.n), top == "tropical")
            saved.write_text(json.dumps(runs))
        results[network] = json.loads(saved.read_text())
        report(network, results[network])
    plot(out / "l2_against_time.png", results)
