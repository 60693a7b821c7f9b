"""Draws docs/images/hidden_gradient.png: two classes' margin over the plane of three features."""

from pathlib import Path

import numpy as np

from tropbench.report.canvas import drawing

RIGHT, WRONG = np.array([-0.6, -0.25, 0]), np.array([0.6, 0.25, 0])
PATH = Path(__file__).parents[1] / "docs" / "images" / "hidden_gradient.png"

x, y = np.meshgrid(*[np.linspace(-2, 2, 601)] * 2)
features = np.stack([x, y, 0 * x], -1)
margins = {
    "Linear top: a slope everywhere": features @ (RIGHT - WRONG) / 2,
    "Tropical top: flat where hatched": np.ptp(features - WRONG, axis=-1) - np.ptp(features - RIGHT, axis=-1),
}
with drawing(PATH, 8, 3.7) as figure:
    for axes, (title, margin) in zip(figure.subplots(1, 2), margins.items(), strict=True):
        shown = axes.pcolormesh(x, y, margin, cmap="RdBu", vmin=-2, vmax=2, rasterized=True)
        axes.contourf(x, y, np.hypot(*np.gradient(margin)) < 1e-9, [0.5, 1.5], colors="none", hatches=["//"])
        axes.contour(x, y, margin, [0], colors="black")
        for name, point in {"right class": RIGHT, "wrong class": WRONG}.items():
            axes.plot(*point[:2], "o", color="black")
            axes.annotate(name, point[:2], (0, 12), textcoords="offset points", ha="center", backgroundcolor="white")
        axes.set(title=title, aspect="equal", xlabel="feature 1 − feature 3", ylabel="feature 2 − feature 3")
    figure.colorbar(shown, ax=figure.axes, label="margin of the right class")
PATH.with_suffix(".pdf").unlink()
