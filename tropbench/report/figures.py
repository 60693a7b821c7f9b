"""The pictures of train, attack, audit and certify."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tropbench.report.canvas import drawing


def draw_learning_curve(path: Path, history: Sequence[Mapping[str, float]], has_cuts: bool, measure: str) -> None:
    epochs = range(1, len(history) + 1)
    with drawing(path, 8, 3) as figure:
        loss, accuracy = figure.subplots(1, 2)
        loss.plot(epochs, [epoch["loss"] for epoch in history], marker=".")
        loss.set(ylabel="training loss", yscale="log")
        accuracy.plot(epochs, [epoch["validation_accuracy"] for epoch in history], marker=".", label="clean")
        if history[0]["robust_accuracy"] is not None:
            accuracy.plot(epochs, [epoch["robust_accuracy"] for epoch in history], marker=".", label=measure)
            accuracy.legend()
        accuracy.set(ylabel="validation accuracy")
        accuracy.yaxis.set_major_formatter(PercentFormatter(1))
        for axes in (loss, accuracy):
            axes.set_xlabel("epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            for epoch in epochs[1:] if has_cuts else []:
                if history[epoch - 1]["rate"] != history[epoch - 2]["rate"]:
                    axes.axvline(epoch - 0.5, color="grey", linestyle=":")


def draw_examples(
    path: Path,
    originals: np.ndarray,
    images: np.ndarray,
    before: Sequence[str],
    after: Sequence[str],
    sizes: Sequence[str],
) -> None:
    """Originals above their adversarial images and the change. Images are (count, channels, height, width)."""
    changes = images - originals
    largest = np.abs(changes).max((1, 2, 3), keepdims=True).clip(min=1e-12)
    rows = {
        "original": (originals, before),
        "adversarial": (images, after),
        "change": (0.5 + changes / (2 * largest), sizes),
    }
    with drawing(path, 0.4 + 0.95 * len(images), 3.4) as figure:
        # One pair of axes holds all the pictures, since laying out thirty takes longer than a small attack.
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.4, len(images)), ylim=(3.55, 0), aspect="equal")
        axes.set_axis_off()
        for row, (label, (pictures, titles)) in enumerate(rows.items()):
            top = 0.25 + 1.15 * row
            axes.text(-0.15, top + 0.45, label, rotation=90, ha="center", va="center")
            for left, (picture, title) in enumerate(zip(pictures, titles, strict=True)):
                width, height = 0.9 * np.array(picture.shape[:0:-1]) / max(picture.shape[1:])
                extent = (left, left + width, top + height, top)
                axes.imshow(picture.transpose(1, 2, 0), cmap="gray", vmin=0, vmax=1, extent=extent)
                # A class name may hold $.
                axes.text(left + width / 2, top - 0.05, title[:14], ha="center", parse_math=False)


def draw_robustness(path: Path, distances: Mapping[str, np.ndarray], images: int, reach: float, norm: str) -> None:
    """Robust accuracy against radius. `images` counts the misclassified ones too; the first curve is the envelope."""
    radii = np.linspace(0, reach, 400)
    with drawing(path, 6.5, 4) as figure:
        axes = figure.subplots()
        for index, (label, own) in enumerate(distances.items()):
            style = {"linewidth": 1.2} if index else {"linewidth": 4, "color": "black", "alpha": 0.3}
            axes.plot(radii, (own[:, None] > radii).sum(0) / images, label=label, **style)
        _label_robustness(axes, norm, reach)
        figure.legend(loc="outside right upper")


def draw_bounds(
    path: Path, curves: Mapping[str, tuple[np.ndarray | None, np.ndarray]], norm: str, is_named: bool = True
) -> None:
    """By name, each image's proved radius, if there is one, and its attack's distance. The truth lies between."""
    reach = max(1.15 * np.quantile(np.nan_to_num(distance, posinf=0), 0.98) for _, distance in curves.values()) or 1
    radii = np.linspace(0, reach, 400)
    with drawing(path, 7, 4) as figure:
        axes = figure.subplots()
        for name, (proved, distance) in curves.items():
            attacked = (distance[:, None] > radii).mean(0)
            (line,) = axes.plot(radii, attacked, label=_as_text(name) or "not broken by the attack")
            if proved is not None:
                lower, colour = (proved[:, None] > radii).mean(0), line.get_color()
                axes.plot(radii, lower, "--", color=colour)
                axes.fill_between(radii, lower, attacked, color=colour, alpha=0.1, linewidth=0)
        if any(proved is not None for proved, _ in curves.values()):
            axes.plot([], "--", color="grey", label="proved")
        _label_robustness(axes, norm, reach)
        if is_named:
            figure.legend(loc="outside right upper")


def _label_robustness(axes: Axes, norm: str, reach: float) -> None:
    axes.set(xlabel=f"{norm} radius", ylabel="robust accuracy", xlim=(0, reach), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _as_text(name: str) -> str:
    return name.replace("$", r"\$")
