"""Every command, start-up included, and every public function, on a small input and on ten times as much."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import arguments, show, timed
from processes import run_command

from tropbench.attacks import attack, audit
from tropbench.certify import certify
from tropbench.data import Mnist
from tropbench.detectors import Clean, Denoising, Profile, evade, fit, load_detector
from tropbench.geometry import Bisector, count_pieces, exact_law, pieces, sample_counts
from tropbench.models import Blueprint, Training, TropicalLayer, accuracy, load_checkpoint, trained
from tropbench.report import load_rows
from tropbench.topology import Network, bottleneck, diagrams, wasserstein

options = arguments(__doc__)
scratch = tempfile.TemporaryDirectory()
folder, mnist, random = Path(scratch.name), Mnist().load(), np.random.default_rng(1)
checkpoint = trained(Blueprint(), mnist, options.store)
model, given = checkpoint.model, f"checkpoint={checkpoint.path}"
# Nothing was tuned on test images.
images, labels = mnist.test.images().flip(0), mnist.test.labels.flip(0)


def command(words):
    return lambda size: run_command(*words.format(size).split())[0]


def function(work):
    return lambda size: timed(lambda: work(size))[1]


def fit_one(detector, count):
    clean = Clean(Network(model, images.shape[1:]), images[-count:], labels[-count:].numpy(), 0.99)
    return fit([detector], clean, images[-2 * count : -count])[0]


def evaluate_detectors(count):
    counts = [f"clean.{part}={100 * count}" for part in ("fit", "threshold", "test")]
    return run_command("detect", given, f"n={count}", *counts)[0]


def score_file(count):
    np.save(folder / "images.npy", images[:count])
    return run_command("detect", given, f"images={folder / 'images.npy'}", f"fitted={folder / 'detector.npz'}")[0]


def report(jobs):
    run_command("bisector", "-m", "point=1,2,0", f"seed=range({jobs})", f"out={folder / str(jobs)}")
    return run_command("report", folder / str(jobs))[0]


def two_diagrams(bars):
    return np.sort(random.random((2, bars, 2)))[..., ::-1]


def points(count):
    return random.normal(size=(count, 8))


COMMANDS = [
    ("train train.epochs=1", "training images", 6000, command("train train.epochs=1 train.images={}")),
    (
        "train objective=pgd train.epochs=1",
        "training images",
        1000,
        command("train objective=pgd train.epochs=1 train.images={}"),
    ),
    (
        "train objective=interval train.epochs=1",
        "training images",
        1000,
        command("train objective=interval train.epochs=1 train.images={}"),
    ),
    ("attack", "images", 100, command(f"attack {given} n={{}}")),
    ("attack norm=linf eps=0.05 bits=8", "images", 100, command(f"attack {given} norm=linf eps=0.05 bits=8 n={{}}")),
    ("audit norm=linf eps=0.05", "images", 100, command(f"audit {given} norm=linf eps=0.05 n={{}}")),
    ("certify", "images", 5, command(f"certify {given} n={{}}")),
    ("certify eps=0.01", "images", 20, command(f"certify {given} eps=0.01 n={{}}")),
    ("audit twin=false", "images", 10, command(f"audit {given} twin=false n={{}}")),
    ("detect", "attacked images, and 300 clean ones for each", 2, evaluate_detectors),
    ("detect images= fitted=", "images", 1000, score_file),
    ("bisector --dim 8", "trials", 10**6, command("bisector --dim 8 --trials {}")),
    ("bisector checkpoint=", "images per class", 20, command(f"bisector {given} per_class={{}}")),
    ("reproduce --table 1", "trials", 10**4, command("reproduce --table 1 trials={}")),
    ("report", "jobs", 2, report),
]
FUNCTIONS = [
    ("trained, one epoch", "images", 6000, lambda n: trained(Blueprint(train=Training(1, images=n)), mnist, folder)),
    ("load_checkpoint", "files", 1, lambda n: [load_checkpoint(checkpoint.path) for _ in range(n)]),
    ("accuracy", "images", 1000, lambda n: accuracy(model, mnist.test.subset(slice(n)))),
    ("TropicalLayer(64, 10)", "points", 10**4, lambda n: TropicalLayer(64, 10)(torch.rand(n, 64))),
    ("attack", "images", 100, lambda n: attack(model, images[:n], labels[:n])),
    ("audit(eps=0.05)", "images", 50, lambda n: audit(model, images[:n], labels[:n], "linf", 0.05)),
    ("certify", "images", 2, lambda n: certify(model, images[:n], labels[:n])),
    ("load_rows", "jobs", 2, lambda n: load_rows(folder / str(n))),
    ("diagrams", "images", 100, lambda n: diagrams(model, images[:n])),
    ("wasserstein", "bars", 100, lambda n: wasserstein(*two_diagrams(n))),
    ("bottleneck", "bars", 100, lambda n: bottleneck(*two_diagrams(n))),
    ("fit([Profile()])", "clean images, and as many for the threshold", 200, partial(fit_one, Profile())),
    ("fit([Denoising()])", "clean images, and as many for the threshold", 200, partial(fit_one, Denoising())),
    ("load_detector", "files", 1, lambda n: [load_detector(folder / "detector.npz", model) for _ in range(n)]),
    ("Fitted.score", "images", 100, lambda n: fitted.score(images[:n])),
    (
        "evade, 100 queries",
        "images",
        5,
        lambda n: evade(fitted, model, images[:n], labels[:n], images[-550:], queries=100),
    ),
    ("count_pieces", "coordinates", 10**4, lambda n: count_pieces(random.normal(size=n))),
    ("pieces", "points of 8 coordinates", 10, lambda n: [list(pieces(b)) for b in points(n)]),
    ("Bisector.pieces", "points of 8 coordinates", 10, lambda n: [Bisector(b).pieces() for b in points(n)]),
    ("sample_counts(8)", "trials", 10**6, lambda n: sample_counts(8, n)),
    ("exact_law", "coordinates", 100, exact_law),
]

# These also load the compiled kernels and gudhi, which is no part of a call.
fitted = fit_one(Denoising(), 550)
fit_one(Profile(views=200), 200)
fitted.save(folder / "detector.npz")
wasserstein(*two_diagrams(2))
for jobs in (COMMANDS, [(*job, function(work)) for *job, work in FUNCTIONS]):
    rows = [[name, f"{small:,} {unit}", seconds(small), seconds(10 * small)] for name, unit, small, seconds in jobs]
    show(["job", "small input", "seconds", "seconds for ten times as much"], rows)
print(f"--help: {run_command('--help')[0]:.2f} s")
