"""`tropbench detect images=`: a user's own images, and the verdict on each."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropbench.attacks.statistics import interval
from tropbench.commands.base import Context, Outcome
from tropbench.commands.setup import Setup
from tropbench.data.folders import read_pictures
from tropbench.data.formats import holds_data_files, read_dataset, read_images
from tropbench.detectors import Fitted
from tropbench.errors import require
from tropbench.report.results import Headline
from tropbench.report.tables import Table, number, percent, write_csv


@dataclass(frozen=True)
class Given:
    images: Tensor
    originals: Tensor | None = None
    classes: list[str] | None = None
    """Each image's true class, by number or by name."""
    files: list[str] | None = None
    passed_over: tuple[str, ...] = ()


def read_arrays(path: Path) -> Given | None:
    """Needs no model, so a bad file is refused before any training. None for a folder or a data set."""
    if not (arrays := None if path.is_dir() else read_images(path)):
        return None
    labels = arrays.get("labels")
    return Given(arrays["images"], arrays.get("originals"), None if labels is None else list(map(str, labels.tolist())))


def read_files(path: Path, setup: Setup) -> Given:
    """A folder of pictures, or any data set, cut as the model's own data is."""
    framing = replace(setup.settings.data.framing, channels=3 if setup.dataset.shape[0] == 3 else None)
    if holds_data_files(path):
        dataset = read_dataset(path, framing)
        split = dataset.test.framed(framing)
        return Given(split.images(), classes=[dataset.class_names[label] for label in split.labels.tolist()])
    pictures, passed_over = read_pictures(path, framing)
    folders = [Path(file).relative_to(path).parts[0] for file in pictures.sources]
    are_classes = all(_label(name, setup) is not None for name in set(folders))
    return Given(
        pictures[:] / 255, None, folders if are_classes else None, pictures.sources.tolist(), tuple(passed_over)
    )


def _label(name: str, setup: Setup) -> int | None:
    if name in setup.dataset.class_names:
        return setup.dataset.class_names.index(name)
    return int(name) if name.isdecimal() and int(name) < setup.dataset.classes else None


def successes(given: Given, setup: Setup) -> np.ndarray | None:
    """Which images fool the model, if their labels or originals tell."""
    shape, expected = tuple(given.images.shape[1:]), setup.dataset.shape
    require(shape == expected, f"images have shape {shape}, but the model takes {expected}")
    truths = [] if given.originals is None else [setup.victim.logits(given.originals).argmax(1)]
    if given.classes:
        labels = {name: _label(name, setup) for name in given.classes}
        for name, label in labels.items():
            require(label is not None, f"images have the label {name!r}, which is none of the model's classes")
        truths.append(torch.tensor([labels[name] for name in given.classes]))
    if not truths:
        return None
    # An image that the model got wrong before is no attack's success.
    return ((setup.victim.logits(given.images).argmax(1) != truths[0]) & (truths[0] == truths[-1])).numpy()


def judge(given: Given, success: np.ndarray | None, fitted: Fitted, setup: Setup, context: Context) -> Outcome:
    scores = fitted.score(given.images, context.progress)
    flags, predictions = scores > fitted.threshold, setup.victim.logits(given.images).argmax(1).tolist()
    columns: dict[str, Any] = {"index": range(len(flags)), "prediction": predictions, "score": scores.tolist()}
    columns |= {"flagged": flags.tolist(), "verdict": ["adversarial" if flag else "clean" for flag in flags]}
    columns |= {"source": given.files} if given.files else {}
    columns["prediction_name"] = [setup.dataset.class_names[each] for each in predictions]

    name, share = fitted.detector.name, float(flags.mean())
    metrics: dict[str, Any] = {"detector": name, "threshold": fitted.threshold, "images": len(flags)}
    metrics |= {"flagged": int(flags.sum()), "flagged_rate": share}
    cells = {"Detector": name, "Threshold": number(fitted.threshold), "Images": str(len(flags))}
    cells["Flagged"], headlines = f"{flags.sum()} ({percent(share)})", [Headline("Flagged", share, "share")]
    if success is not None:
        columns["success"], fooled, caught = success.tolist(), int(success.sum()), int(flags[success].sum())
        metrics |= {"successful": fooled, "caught": caught, "caught_rate": caught / fooled if fooled else None}
        cells |= {"Successful attacks": str(fooled), "Caught": f"{caught} ({percent(metrics['caught_rate'])})"}
        cells |= {"95% interval": " to ".join(map(percent, interval(caught, fooled)))} if fooled else {}
        headlines.append(Headline("Caught", metrics["caught_rate"], "share"))
    write_csv(context.folder / "samples.csv", list(columns), zip(*columns.values(), strict=True))
    title = f"Verdicts for model={setup.settings.model.name} top={setup.settings.top.name}"
    table = Table("verdicts", title, list(cells), [list(cells.values())], "samples.csv has each image's.")
    return Outcome(metrics, [table], headlines=headlines)
