"""What the benchmarks share: the trained networks, their test images, and clocks."""

import argparse
import time
from pathlib import Path

import torch
from tabulate import tabulate

from tropbench.data import Mnist
from tropbench.models import Blueprint, Model, Top, logits_of, trained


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
    """The first n test images that it gets right. Its weights are frozen, which spares the peers their gradients."""
    mnist = Mnist().load()
    network = trained(Blueprint(Model.named(model)(), Top.named(top)()), mnist, store).model.requires_grad_(False)
    images, labels = mnist.test.images(slice(2 * n)), mnist.test.labels[: 2 * n]
    right = (logits_of(network, images).argmax(1) == labels).nonzero()[:n, 0]
    return network, images[right], labels[right]


def timed(work):
    """The result and the seconds. On one thread that is processor time, which other programs disturb less."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    began = clock()
    return work(), clock() - began


def show(header, rows, numbers=".3f"):
    print(tabulate(rows, header, tablefmt="github", floatfmt=numbers), end="\n\n", flush=True)
