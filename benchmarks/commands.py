"""Every command, start-up included, and every public function, on a small input and on ten times as much."""

import tempfile

import numpy as np
import torch
from common import arguments, show, timed
from processes import run_command

from tropbench.attacks import attack
from tropbench.data import Mnist
from tropbench.geometry import count_pieces, pieces
from tropbench.models import Blueprint, TropicalLayer, trained
from tropbench.topology import diagrams

options = arguments(__doc__)
mnist = Mnist().load()
checkpoint = trained(Blueprint(), mnist, options.store)
given = f"checkpoint={checkpoint.path}"
# From the end of the test set, which nothing was tuned on.
images, labels = mnist.test.images(slice(-1000, None)), mnist.test.labels[-1000:]


def command(words):
    return lambda size: run_command(*words.format(size).split())[0]


def report(jobs):
    with tempfile.TemporaryDirectory() as out:
        run_command("bisector", "-m", "point=1,2,0", f"seed=range({jobs})", f"out={out}")
        return run_command("report", out)[0]


def function(work):
    return lambda size: timed(lambda: work(size))[1]


def detect(clean):
    counts = [f"clean.{part}={clean}" for part in ("fit", "threshold", "test")]
    return run_command("detect", given, f"n={clean // 100}", "evasion.queries=0", *counts)[0]


JOBS = [
    ("train, one epoch", "training images", 6000, command("train train.epochs=1 train.images={}")),
    ("attack", "images", 100, command(f"attack {given} n={{}}")),
    ("audit twin=false", "images", 10, command(f"audit {given} twin=false n={{}}")),
    ("detect evasion.queries=0", "clean images of each kind", 100, detect),
    ("bisector --dim 8", "trials", 10**6, command("bisector --dim 8 --trials {}")),
    ("reproduce --table 1", "trials", 10**4, command("reproduce --table 1 trials={}")),
    ("report", "jobs with two pictures", 1, report),
    ("attack()", "images", 20, function(lambda n: attack(checkpoint.model, images[:n], labels[:n]))),
    ("diagrams()", "images", 100, function(lambda n: diagrams(checkpoint.model, images[:n]))),
    ("TropicalLayer(64, 10)", "points", 10**4, function(lambda n: TropicalLayer(64, 10)(torch.rand(n, 64)))),
    ("count_pieces()", "coordinates", 1000, function(lambda n: count_pieces(np.random.default_rng(1).normal(size=n)))),
    (
        "pieces()",
        "points of 12 coordinates",
        10,
        function(lambda n: [list(pieces(b)) for b in np.random.default_rng(1).normal(size=(n, 12))]),
    ),
]

diagrams(checkpoint.model, images[:1])  # Loads the compiled kernels.
rows = [[name, f"{small:,} {unit}", seconds(small), seconds(10 * small)] for name, unit, small, seconds in JOBS]
show(["job", "small input", "seconds", "seconds for ten times as much"], rows)
print(f"--help: {run_command('--help')[0]:.2f} s")
