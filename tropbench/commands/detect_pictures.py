"""What goes into the pictures of `tropbench detect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from tropbench.detectors import Clean, EdgeCount, Fitted
from tropbench.detectors.protocol import Scored
from tropbench.report import detection_figures as figures
from tropbench.report.detection_tables import SET_NAMES
from tropbench.topology import longest_bars, wasserstein

_POINTS_ON_LINE, _BARS_ON_LINE = 33, 100


def draw_scores(folder: Path, fitted: Sequence[Fitted], scored: Scored) -> dict[str, str]:
    shown = [
        (each.name or SET_NAMES[each.kind] + ("" if each.kappa is None else f", κ={each.kappa:g}"), found)
        for each, found in scored
        if each.kind != "rounded"
    ]
    by_detector = {each.detector.name: {label: found[row] for label, found in shown} for row, each in enumerate(fitted)}
    figures.draw_histograms(folder / "scores.png", by_detector, {each.detector.name: each.threshold for each in fitted})
    figures.draw_roc(folder / "roc.png", by_detector)
    return {
        "scores.png": "Each detector's scores. An image to the right of the threshold is flagged.",
        "roc.png": "ROC curves against the clean test images. On harmless noise, the diagonal is right.",
    }


def draw_graphs(folder: Path, clean: Clean, fitted: Fitted, original: Tensor, attacked: Tensor) -> dict[str, str]:
    lifetime = float((fitted.state if "lifetime" in fitted.state else EdgeCount().fit(clean))["lifetime"])
    pair = torch.stack([original, attacked])
    predictions = [activity.logits.argmax() for activity in clean.network.run(pair)]
    examples = [
        figures.Example(f"{title}, read as class {label}", image.numpy(), each.diagram, each.subgraph(lifetime))
        for title, label, image, each in zip(
            ("clean", "attacked"), predictions, pair, clean.persistences(pair), strict=True
        )
    ]
    figures.draw_diagrams(folder / "diagrams.png", examples, lifetime)
    figures.draw_subgraphs(folder / "subgraphs.png", examples, clean.network.shapes)
    return {
        "diagrams.png": "The H0 diagrams of a clean image and of an attack on it.",
        "subgraphs.png": f"Their persistent subgraphs at λ = {lifetime:.3g}, over the network. Channels share a plane, "
        "and only a layer's heaviest edges are drawn.",
    }


def draw_line(folder: Path, clean: Clean) -> dict[str, str]:
    first, last = clean.images[0], clean.images[np.argmax(clean.labels != clean.labels[0])]
    images = torch.stack([first.lerp(last, share) for share in torch.linspace(0, 1, _POINTS_ON_LINE)]).clamp(0, 1)
    diagrams = [longest_bars(each.diagram, _BARS_ON_LINE) for each in clean.persistences(images)]
    distances = ([wasserstein(diagram, end) for diagram in diagrams] for end in (diagrams[0], diagrams[-1]))
    figures.draw_line(folder / "line.png", images.numpy(), *distances)
    return {
        "line.png": f"The Wasserstein distance along a line between two images, over the {_BARS_ON_LINE} longest bars."
    }


def draw_evasion(folder: Path, name: str, fools: np.ndarray, evades: np.ndarray) -> dict[str, Any]:
    """Returns the curves as numbers."""
    # The radii leave out the farthest tenth, lest one image decide their scale.
    reached = evades[np.isfinite(evades)]
    farthest = float(np.quantile(reached, 0.9)) if reached.any() else 1.0
    radii = np.asarray(MaxNLocator(7, steps=[1, 2, 5]).tick_values(0, farthest))[1:]
    figures.draw_evasion(folder / "evasion.png", {"fools the network": fools, f"also passes {name}": evades}, radii[-1])
    return {"detector": name, "images": len(fools), "radii": radii} | {
        key: {"shares": (found[:, None] <= radii).mean(0), "median_l2": float(np.median(found)), "l2": found}
        for key, found in {"fools": fools, "evades": evades}.items()
    }
