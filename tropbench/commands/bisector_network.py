"""tropbench bisector checkpoint=PATH: the bisectors between classes, and where their weights lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tropbench.commands.base import Context, Outcome
from tropbench.commands.bisector_listing import MAX_TABLE_ROWS
from tropbench.data import Dataset
from tropbench.errors import require, require_range
from tropbench.geometry import Bisector, upper_bound
from tropbench.geometry.distance import tropical_distance
from tropbench.geometry.fermat_weber import fermat_weber_point, summed_distance
from tropbench.models import Classifier, Custom, TropicalLayer
from tropbench.report.bisector_plots import draw_distances
from tropbench.report.results import Headline
from tropbench.report.tables import DASH, Table, number
from tropbench.store import Evidence, code_digests, file_digest
from tropbench.training import Checkpoint, load_checkpoint
from tropbench.training.checkpoints import is_checkpoint, read_header, require_named_code

MAX_CLASSES = 1000
MAX_FEATURES_PER_PROGRAM = 2_000_000
_FIGURES = {"distances.png": "The tropical distance between the weights of each pair of classes"}


@dataclass(frozen=True)
class Pair:
    """`pieces` is None where the two weights are the same point."""

    classes: tuple[int, int]
    distance: float
    pieces: int | None
    generic: bool


@dataclass(frozen=True)
class Fit:
    """Summed distances from a class's features: to its initial and trained weight, and the least possible."""

    label: int
    images: int
    initial: float
    trained: float
    optimum: float

    @property
    def ratio(self) -> float:
        return self.trained / self.optimum if self.optimum else math.nan


def run(path: Path, factory: str | None, per_class: int, seed: int, context: Context) -> Outcome:
    if not is_checkpoint(path):
        return _of_weights(path, factory, context)
    checkpoint = _load(path, factory)
    require(
        all(each.isfinite().all() for each in checkpoint.model.parameters()), f"{path} has weights that are not finite"
    )
    classifier, dataset = _read(checkpoint.model, checkpoint), checkpoint.blueprint.data.load()
    weights, read = _weights(classifier), _evidence(checkpoint, dataset)
    _require_few(weights)
    dim = weights.shape[1]
    require_range(f"per_class, with {dim:,} features,", per_class, 1, MAX_FEATURES_PER_PROGRAM // dim)
    initial = _weights(_read(checkpoint.blueprint.build(checkpoint.shape, checkpoint.classes), checkpoint))

    fits = []
    for label, features in _features_by_class(classifier, checkpoint, dataset, per_class, seed):
        centres = initial[label], weights[label], fermat_weber_point(features)
        fits.append(Fit(label, len(features), *(summed_distance(features, centre) for centre in centres)))
        context.progress("Fermat-Weber points", label + 1, len(weights))
    pairs = _pairs(weights, context)

    optimum = sum(fit.optimum for fit in fits)
    ratio = sum(fit.trained for fit in fits) / optimum if optimum else math.nan
    metrics = {
        "dim": dim,
        "bound": upper_bound(dim),
        "pairs": [asdict(pair) for pair in pairs],
        "fermat_weber": [asdict(fit) | {"ratio": fit.ratio} for fit in fits],
        "fermat_weber_ratio": ratio,
    }
    return Outcome(
        metrics,
        [_pair_table(pairs, dim), _fit_table(fits)],
        _FIGURES,
        f"Classes {pairs[0].classes} are closest: "
        f"their logits differ by at most {classifier.scale * pairs[0].distance:.3f}. "
        f"The summed distance to the weights is {number(ratio)} times that to Fermat-Weber points.",
        [Headline("Least distance", pairs[0].distance), Headline("Fermat-Weber ratio", ratio)],
        read,
    )


def _of_weights(path: Path, factory: str | None, context: Context) -> Outcome:
    """A user's own file names no data, so there are no features to fit, and the last tropical layer is taken."""
    require(
        factory, f"{path} is not one of tropbench's checkpoints: to read it as weights, add factory=module:function"
    )
    model = Custom(factory or "", path).made((1, 28, 28), 10)
    layers = [layer for layer in model.modules() if isinstance(layer, TropicalLayer)]
    require(layers, f"{factory} has no TropicalLayer, and bisectors need one")
    weights = layers[-1].weight.detach().double().numpy()
    require(np.isfinite(weights).all(), f"{path} has weights that are not finite")
    _require_few(weights)
    pairs, dim = _pairs(weights, context), weights.shape[1]
    metrics = {"dim": dim, "bound": upper_bound(dim), "pairs": [asdict(pair) for pair in pairs]}
    summary, headlines = f"Classes {pairs[0].classes} are closest.", [Headline("Least distance", pairs[0].distance)]
    return Outcome(metrics, [_pair_table(pairs, dim)], _FIGURES, summary, headlines, evidence(path, factory))


def _require_few(weights: np.ndarray) -> None:
    require(len(weights) <= MAX_CLASSES, f"checkpoint has {len(weights):,} classes; the limit is {MAX_CLASSES:,}")


def _pairs(weights: np.ndarray, context: Context) -> list[Pair]:
    """Closest first. Their picture is drawn too."""
    distances = np.array([tropical_distance(weights, weight) for weight in weights])
    draw_distances(context.folder / "distances.png", distances)
    pairs = (_pair(weights, distances, classes) for classes in combinations(range(len(weights)), 2))
    return sorted(pairs, key=lambda pair: pair.distance)


def evidence(path: Path, factory: str | None) -> Evidence:
    if not is_checkpoint(path):
        return {"checkpoint": file_digest(path)} | code_digests(Custom(factory or "").modules())
    checkpoint = _load(path, factory)
    return _evidence(checkpoint, checkpoint.blueprint.data.load())


def _evidence(checkpoint: Checkpoint, dataset: Dataset) -> Evidence:
    files = {"checkpoint": file_digest(checkpoint.path), "the data": dataset.digest}
    return files | code_digests(checkpoint.blueprint.modules())


def _load(path: Path, factory: str | None) -> Checkpoint:
    stored = read_header(path).blueprint.model
    require_named_code(path, stored, factory is not None, "factory")
    if factory is None:
        return load_checkpoint(path)
    require(isinstance(stored, Custom), f"factory is for custom models, but {path} holds a {stored.name}")
    assert isinstance(stored, Custom)
    checkpoint = load_checkpoint(path, Custom(factory))
    return replace(checkpoint, blueprint=replace(checkpoint.blueprint, model=stored.with_code_of(Custom(factory))))


def _read(model: nn.Module, checkpoint: Checkpoint) -> Classifier:
    classifier = Classifier(model, torch.zeros(1, *checkpoint.shape))
    require(classifier.centres is not None, f"{checkpoint.path} ends in no tropical layer: bisectors need top=tropical")
    return classifier


def _weights(classifier: Classifier) -> np.ndarray:
    assert classifier.centres is not None
    return classifier.centres.double().numpy()


def _features_by_class(
    classifier: Classifier, checkpoint: Checkpoint, dataset: Dataset, per_class: int, seed: int
) -> Iterator[tuple[int, np.ndarray]]:
    """The inputs of the tropical layer on a sample of each class's training images, if it has any."""
    require(
        (dataset.shape, dataset.classes) == (checkpoint.shape, checkpoint.classes),
        f"the data that {checkpoint.path} was trained on has changed its shape or its classes",
    )
    split, _ = checkpoint.blueprint.train.divide(dataset.train)
    labels, generator = split.labels.numpy(), np.random.default_rng(seed)
    for label in np.unique(labels).tolist():
        chosen = generator.permutation(np.flatnonzero(labels == label))[:per_class]
        features = torch.cat([classifier(part).features for part in split.images(chosen).split(100)]).double().numpy()
        require(np.isfinite(features).all(), f"{checkpoint.path} gives features that are not finite")
        yield label, features


def _pair(weights: np.ndarray, distances: np.ndarray, classes: tuple[int, int]) -> Pair:
    if distances[classes] == 0:
        return Pair(classes, 0.0, None, generic=False)
    bisector = Bisector(*weights[list(classes)])
    return Pair(classes, float(distances[classes]), bisector.count, generic=not bisector.degeneracies())


def _pair_table(pairs: Sequence[Pair], dim: int) -> Table:
    rows = [
        [
            *map(str, pair.classes),
            number(pair.distance),
            str(pair.pieces or DASH),
            "yes" if pair.generic else "no",
        ]
        for pair in pairs[:MAX_TABLE_ROWS]
    ]
    shown = f" result.json has all {len(pairs):,} pairs." if len(rows) < len(pairs) else ""
    return Table(
        "pairs",
        "Pairs of classes, closest first",
        ["Class", "Other class", "Tropical distance", "Pieces", "Generic"],
        rows,
        f"The distance caps the gap between the two logits. With {dim} features, "
        f"a generic bisector has at most {upper_bound(dim)} pieces.{shown}",
    )


def _fit_table(fits: Sequence[Fit]) -> Table:
    rows = [
        [str(fit.label), str(fit.images), *map(number, (fit.initial, fit.trained, fit.optimum, fit.ratio))]
        for fit in fits
    ]
    return Table(
        "fermat_weber",
        "Summed tropical distance from each class's training features",
        ["Class", "Images", "To the initial weight", "To the trained weight", "Optimum", "Trained / optimum"],
        rows,
        "A ratio of 1 means that the weight is a Fermat-Weber point. All columns use the trained features.",
    )
