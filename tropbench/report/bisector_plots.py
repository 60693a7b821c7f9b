"""Plots of the bisector command: the law of the count, distances between classes, and paths of descent."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator

from tropbench.geometry.counting import upper_bound
from tropbench.geometry.descent import components
from tropbench.report.canvas import drawing

Shares = Mapping[int, float]

_MAX_LABELLED_BARS = 8
_MAX_LABELLED_CLASSES = 12


def draw_laws(path: Path, sampled: Mapping[int, Shares], exact: Mapping[int, Shares]) -> None:
    """One panel for each number of coordinates. Counts are placed by their gap to the bound."""
    columns = math.ceil(math.sqrt(len(exact)))
    rows = math.ceil(len(exact) / columns)
    width, height = 3 * columns + 1, 2 * rows + 1
    with drawing(path, width, height) as figure:
        # Fixed margins: working out a layout would take as long as the drawing.
        figure.set_layout_engine(None)
        figure.subplots_adjust(0.7 / width, 0.6 / height, 1 - 0.2 / width, 1 - 0.65 / height, 0.22, 0.5)
        for place, (dim, law) in enumerate(exact.items(), start=1):
            axes, bound = figure.add_subplot(rows, columns, place), upper_bound(dim)
            gaps = [count - bound for count in law]
            few = len(gaps) <= _MAX_LABELLED_BARS
            heights = [100 * sampled[dim].get(count, 0) for count in law]
            bars = axes.vlines(gaps, 0, heights, linewidth=7 if few else 2)
            (dots,) = axes.plot(gaps, [100 * share for share in law.values()], "o", color="black", markersize=3)
            line = axes.axvline(0, color="tab:red", linestyle="--", linewidth=1)
            ticks = gaps if few else [gaps[0], 0]
            axes.set_xticks(ticks, [str(bound + gap) for gap in ticks], fontsize=7, rotation=90 if few else 0)
            axes.set_title(f"d + 1 = {dim}", y=1, fontsize=9)
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_locator(MaxNLocator(3))
        figure.supxlabel("Number of pieces", fontsize=9)
        figure.supylabel("Share (%)", fontsize=9)
        figure.legend([bars, dots, line], ["sampled", "exact", "bound"], loc="upper center", ncols=3)


def draw_distances(path: Path, distances: np.ndarray) -> None:
    classes = len(distances)
    with drawing(path, 6, 5) as figure:
        axes = figure.subplots()
        # The zeros of the diagonal would take up most of the colour scale.
        image = axes.imshow(np.ma.masked_where(np.eye(classes, dtype=bool), distances), cmap="Blues")
        figure.colorbar(image, label="Tropical distance between the weights")
        axes.set(xlabel="Class", ylabel="Class")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(_MAX_LABELLED_CLASSES, integer=True))
        if classes <= _MAX_LABELLED_CLASSES:
            dark = np.quantile(image.get_clim(), 0.6)
            for (row, column), distance in np.ndenumerate(distances):
                colour = "white" if distance > dark else "black"
                text = "" if row == column else f"{distance:.3g}"
                axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)


def draw_descents(path: Path, descents: Mapping[str, np.ndarray]) -> None:
    """Each path over the level lines of max(h), and below it the value at each step."""
    grid = np.stack(np.meshgrid(np.linspace(-0.3, 1.7, 120), np.linspace(-0.4, 1.1, 120)), axis=-1)
    with drawing(path, 3.5 * len(descents), 5.5) as figure:
        panels = figure.subplots(2, len(descents), sharey="row", squeeze=False, height_ratios=[3, 2])
        for (above, below), (title, points) in zip(panels.T, descents.items(), strict=True):
            above.contour(*grid.T, components(grid).max(axis=-1).T, levels=14, colors="0.8", linewidths=0.6)
            above.plot(*points.T, ".-", linewidth=0.7, markersize=3)
            above.plot(0, 0, "*", color="tab:red", markersize=9, label="minimum")
            above.set(title=title, xlabel="x1", ylabel="x2")
            below.plot(components(points).max(axis=-1), linewidth=0.9)
            below.set(xlabel="Step", ylabel="max(h)", ylim=(0, 0.5))
        panels[0, 0].legend(loc="upper left")
