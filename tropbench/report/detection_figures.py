"""The pictures of `tropbench detect`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import roc_curve

from tropbench.report.canvas import drawing

if TYPE_CHECKING:
    from tropbench.topology import Graph

Scores = Mapping[str, Mapping[str, np.ndarray]]
"""By detector, then by the name of a set of images. The first set is the clean one."""

_MOST_EDGES_PER_LAYER = 1500


@dataclass(frozen=True)
class Example:
    title: str
    image: np.ndarray
    diagram: np.ndarray
    subgraph: Graph


def draw_diagrams(path: Path, examples: Sequence[Example], lifetime: float) -> None:
    reach = 1.05 * max(example.diagram.max(initial=1e-9) for example in examples)
    with drawing(path, 4 * len(examples), 4.3) as figure:
        for axes, example in zip(figure.subplots(1, len(examples), squeeze=False)[0], examples, strict=True):
            axes.plot([0, reach], [0, reach], color="grey", linewidth=0.8)
            axes.axline((lifetime, 0), slope=1, color="grey", linestyle=":", label="lifetime λ")
            axes.scatter(*example.diagram.T, s=12, alpha=0.6, linewidths=0, clip_on=False)
            axes.set(xlabel="birth", ylabel="death", xlim=(0, reach), ylim=(0, reach), aspect="equal")
            axes.set_title(f"{example.title}: {len(example.diagram)} bars")
            axes.legend(loc="upper center")
            _show(axes.inset_axes((0.04, 0.68, 0.3, 0.3)), example.image)


def draw_subgraphs(path: Path, examples: Sequence[Example], shapes: Sequence[tuple[int, ...]]) -> None:
    places = np.concatenate([_places(shape) + np.array([level, 0]) for level, shape in enumerate(shapes)])
    with drawing(path, max(8, 1.5 + len(shapes)), 2.6 * len(examples)) as figure:
        grid = figure.subplots(len(examples), 2, width_ratios=[1, 7], squeeze=False)
        for (corner, axes), example in zip(grid, examples, strict=True):
            _show(corner, example.image)
            axes.scatter(*np.unique(places, axis=0).T, s=1.5, color="0.85", linewidths=0)
            for level in range(len(shapes) - 1):
                edges = example.subgraph.layer(level)
                edges = edges.select(np.argsort(-edges.weights)[:_MOST_EDGES_PER_LAYER])
                lines = np.stack([places[edges.sources], places[edges.targets]], axis=1)
                opacity = min(0.8, 4 / math.sqrt(1 + len(edges)))
                axes.add_collection(LineCollection(list(lines), linewidths=0.5, alpha=opacity, color="C0"))
            axes.scatter(*places[example.subgraph.vertices].T, s=4, color="C3", linewidths=0, zorder=3)
            axes.set(yticks=[], title=f"{example.title}: {len(example.subgraph):,} edges")
            axes.set_xticks(range(len(shapes)), ["×".join(map(str, shape)) for shape in shapes])
            axes.spines[:].set_visible(False)


def _places(shape: tuple[int, ...]) -> np.ndarray:
    """A plane, shared by all channels, for neurons that have a position, and otherwise a column."""
    if len(shape) != 3:
        count = math.prod(shape)
        return np.column_stack([np.zeros(count), 0.6 - 1.2 * (np.arange(count) + 0.5) / count])
    y, x = (np.indices(shape)[1:].reshape(2, -1) + 0.5) / np.array(shape[1:])[:, None] - 0.5
    return np.column_stack([0.45 * x, 0.2 * x - y])


def draw_histograms(path: Path, scores: Scores, thresholds: Mapping[str, float]) -> None:
    with drawing(path, *_size(len(scores), 2.3)) as figure:
        for axes, (detector, sets) in zip(_panels(figure, len(scores)), scores.items(), strict=True):
            everything = np.concatenate([*sets.values(), [thresholds[detector]]])
            bins = np.histogram_bin_edges(everything, 40)
            for index, (label, values) in enumerate(sets.items()):
                shares = np.histogram(values, bins)[0] / max(1, len(values))
                axes.stairs(shares, bins, label=label, fill=not index, color=f"C{index - 1}" if index else "0.8")
            axes.axvline(thresholds[detector], color="black", linestyle=":", label="threshold")
            axes.set(title=detector, xlabel="score", yticks=[])
        _legend(figure)


def draw_roc(path: Path, scores: Scores) -> None:
    _, *labels = next(iter(scores.values()))
    with drawing(path, *_size(len(labels), 3)) as figure:
        for axes, label in zip(_panels(figure, len(labels)), labels, strict=True):
            axes.plot([0, 1], [0, 1], color="0.8", linewidth=0.8)
            for index, (detector, sets) in enumerate(scores.items()):
                clean, others = next(iter(sets.values())), sets[label]
                truth = np.arange(len(clean) + len(others)) >= len(clean)
                x, y, _ = roc_curve(truth, np.concatenate([clean, others])) if len(others) else np.empty((3, 0))
                axes.plot(x, y, label=detector, linewidth=1 if index else 2.2)
            axes.set(title=label, xlabel="clean images flagged", ylabel="flagged")
        _legend(figure)


def draw_line(path: Path, images: np.ndarray, from_first: Sequence[float], from_last: Sequence[float]) -> None:
    shares = np.linspace(0, 1, len(images))
    with drawing(path, 6.5, 3.8) as figure:
        strip, axes = figure.subplots(2, height_ratios=[1, 4])
        _show(strip, np.concatenate(images[:: max(1, len(images) // 8)], axis=2))
        axes.plot(shares, from_first, marker=".", label="to the first image")
        axes.plot(shares, from_last, marker=".", label="to the last image")
        axes.set(xlabel="position on the line", ylabel="Wasserstein distance")
        _legend(figure, axes)


def draw_evasion(path: Path, distances: Mapping[str, np.ndarray], reach: float) -> None:
    radii = np.linspace(0, reach, 400)
    with drawing(path, 6, 3.5) as figure:
        axes = figure.subplots()
        for label, l2 in distances.items():
            axes.plot(radii, (l2[:, None] <= radii).mean(0), label=label)
        axes.set(xlabel="L2", ylabel="share of the images", xlim=(0, reach), ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _legend(figure)


def _show(axes: Axes, image: np.ndarray) -> None:
    axes.imshow(image.transpose(1, 2, 0), cmap="gray", vmin=0, vmax=1)
    axes.set_axis_off()


def _grid(panels: int) -> tuple[int, int]:
    columns = 3 if panels % 3 == 0 else min(panels, 4)
    return math.ceil(panels / columns), columns


def _size(panels: int, height: float) -> tuple[float, float]:
    rows, columns = _grid(panels)
    return max(7, 3 * columns), 0.7 + height * rows


def _panels(figure: Figure, count: int) -> list[Axes]:
    return [figure.add_subplot(*_grid(count), place + 1) for place in range(count)]


def _legend(figure: Figure, axes: Axes | None = None) -> None:
    figure.legend(*(axes or figure.axes[0]).get_legend_handles_labels(), loc="outside lower center", ncols=4)
