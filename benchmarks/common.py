"""What the benchmarks share: options, test images, judging and clocks."""

import argparse
import time
from pathlib import Path

import torch
from tabulate import tabulate

from tropbench.data import Mnist
from tropbench.models import Blueprint, Model, Top, logits_of, trained
from tropbench.threat import norm_named


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--store", type=Path, default=Path("outputs/store").absolute())
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    return options


def network_and_images(model, top, store, n):
    """Its weights are frozen, which spares the peers their gradients."""
    mnist = Mnist().load()
    network = trained(Blueprint(Model.named(model)(), Top.named(top)()), mnist, store).model.requires_grad_(False)
    return network, *first_right(network, mnist.test, n)


def first_right(model, split, n):
    images, labels = split.images(slice(3 * n)), split.labels[: 3 * n]
    right = (logits_of(model, images).argmax(1) == labels).nonzero()[:n, 0]
    return images[right], labels[right]


def judged(model, images, labels, norm, method):
    """A peer's distances by a fresh prediction, and its seconds."""
    found, seconds = timed(lambda: method(model, images.clone(), labels).detach())
    fooled = logits_of(model, found).argmax(1) != labels
    return norm_named(norm).size((found - images).flatten(1)).where(fooled, torch.inf), seconds


def timed(work):
    """The result and the seconds. On one thread that is processor time, which other programs disturb less."""
    began = _clock()
    return work(), _clock() - began


def _clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def show(header, rows, numbers=".3f"):
    print(tabulate(rows, header, tablefmt="github", floatfmt=numbers), end="\n\n", flush=True)
