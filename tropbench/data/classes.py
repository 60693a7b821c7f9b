"""Which of a model's outputs each class of the data is."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from tropbench.data.dataset import MAX_CLASSES, Dataset
from tropbench.errors import reading, require

Classes = tuple[str | int, ...] | dict[str | int, int] | Path | None
"""The classes in the order of the outputs, or a mapping from class to output, or a file that holds either."""

IMAGENET_OUTPUTS = 1000


def in_given_order(dataset: Dataset, classes: Classes) -> Dataset:
    if classes is None:
        return dataset
    given = _read(classes) if isinstance(classes, Path) else classes
    pairs = given.items() if isinstance(given, Mapping) else ((name, number) for number, name in enumerate(given))
    outputs = {str(name): number for name, number in pairs}
    require(len(outputs) == len(given) == len(set(outputs.values())), "data.classes repeats a class or an output")
    is_valid = all(type(number) is int and 0 <= number < MAX_CLASSES for number in outputs.values())
    require(is_valid, f"data.classes must map each class to an output from 0 to {MAX_CLASSES - 1:,}")
    missing = [name for name in dataset.class_names if name not in outputs]
    require(not missing, f"data.classes lacks {', '.join(missing[:5])}, which the data has")
    names = {number: name for name, number in outputs.items()}
    return dataset.renumbered([names.get(number, str(number)) for number in range(max(names, default=1) + 1)])


def for_outputs(dataset: Dataset, outputs: int, is_ordered: bool, learnt: Sequence[str] = ()) -> Dataset:
    """The data with labels that are a trained model's outputs. `learnt` holds their names, if those are known."""
    names, numbers = dataset.class_names, [str(number) for number in range(outputs)]
    if is_ordered and len(names) <= outputs:
        return dataset.renumbered(
            [*names, *(name if name not in names else f"output {name}" for name in numbers[len(names) :])]
        )
    if learnt and set(names) <= set(learnt):
        return dataset.renumbered(learnt)
    if outputs == IMAGENET_OUTPUTS and is_imagenet(names):
        synsets, words = _imagenet()
        return dataset.renumbered(synsets if set(names) <= set(synsets) else words).named(words)
    if len(names) == outputs:
        return dataset
    require(
        len(names) < outputs,
        f"the model has {outputs} outputs, but the data has {len(names)} classes; if it is a base, choose a top",
    )
    require(
        all(name.isdecimal() and int(name) < outputs for name in names),
        f"the model has {outputs} outputs, but the data has {len(names)} classes: if it is a base, choose a top; "
        f"otherwise say which output each class is, as in 'data.classes={{{names[0] if names else 'cat'}:3,...}}'",
    )
    return dataset.named([str(int(name)) for name in names]).renumbered(numbers)


def is_imagenet(names: Sequence[str]) -> bool:
    return any(set(names) <= set(known) for known in _imagenet())


def require_right_order(labels: np.ndarray, predictions: np.ndarray, names: Sequence[str]) -> None:
    """Refuse labels that the model would get far more often in another order.

    The order is learnt on every other image and judged on the rest, since any order fits a few images by chance.
    """
    halves, gain, right = (slice(0, None, 2), slice(1, None, 2)), 0, 0
    if (labels == predictions).mean() > 0.9:
        return
    for learn, judge in (halves, halves[::-1]):
        matched = _matching(labels[learn], predictions[learn], len(names))[labels[judge]] == predictions[judge]
        right, gain = right + matched.sum(), gain + matched.sum() - (labels[judge] == predictions[judge]).sum()
    best = _matching(labels, predictions, len(names))
    moved = ",".join(f"{names[label]}:{best[label]}" for label in np.unique(labels))
    require(
        gain < max(4, 0.12 * len(labels)) or right < 0.5 * len(labels),
        f"the classes seem to be in another order: the model gets {(labels == predictions).mean():.0%} of "
        f"{len(labels)} images right, and would get {(best[labels] == predictions).mean():.0%} with "
        f"'data.classes={{{moved}}}'. Give data.classes, as that or as the present order, to go on",
    )


def _matching(labels: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment  # Slow to import, and seldom needed.

    present, rows = np.unique(labels, return_inverse=True)
    counts, order = np.zeros((len(present), classes)), np.arange(classes)
    np.add.at(counts, (rows, predictions), 1)
    counts[range(len(present)), present] += 0.1
    order[present] = linear_sum_assignment(counts, maximize=True)[1]
    return order


def _read(path: Path) -> Sequence[str] | Mapping[str, int]:
    with reading(path, "data.classes"):
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() != ".json":
            return [line.strip() for line in text.splitlines() if line.strip()]
        given = json.loads(text)
        if isinstance(given, dict) and all(isinstance(name, str) for name in given.values()):
            return {name: int(number) for number, name in given.items()}  # From output to name, as on Hugging Face.
        require(isinstance(given, list | dict), f"data.classes {path} must hold a list or a mapping")
        return given


@cache
def _imagenet() -> tuple[list[str], list[str]]:
    """ImageNet's 1,000 classes in the usual order: their WordNet numbers, which name its folders, and their words."""
    rows = [line.split("\t") for line in Path(__file__).with_name("imagenet.tsv").read_text("utf-8").splitlines()]
    return [row[0] for row in rows], [row[1] for row in rows]
