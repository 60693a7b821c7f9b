"""Pictures of one bisector: in the plane, under an attack's gradient field, and as a surface in space."""

from pathlib import Path
from typing import Any, get_args

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tropbench.geometry.bisector import Bisector
from tropbench.geometry.chart import corners, to_chart
from tropbench.geometry.descent import Penalty, attack_gradient
from tropbench.report.canvas import drawing

_RED, _BLUE = "tab:red", "tab:blue"
_CENTRE_COLOURS = {"origin": "black", "point": "tab:purple"}
# The rays of a max-tropical line. Those of a min-tropical line point the other way.
_RAYS = np.array([[-1, 0], [0, -1], [1, 1]])
_ARROWS_PER_SIDE = 22


def draw_plane(path: Path, bisector: Bisector) -> None:
    centres = _centres(bisector)
    with drawing(path, 6.2, 6.4) as figure:
        axes = figure.subplots()
        for sign, style, label in ((1, "-", "max-tropical hyperplane"), (-1, ":", "min-tropical hyperplane")):
            for apex in centres:
                for ray in sign * 10 * float(bisector.distance) * _RAYS:
                    axes.plot(*np.transpose([apex, apex + ray]), style, color=_BLUE, linewidth=0.9, label=label)
        _draw_curve(axes, bisector, np.mean(centres, axis=0), 1.5 * float(bisector.distance))
        _add_legend(figure, axes)


def draw_gradients(path: Path, bisector: Bisector, start: np.ndarray) -> None:
    """The direction of descent under each penalty, and below it a close-up of the boundary near the start."""
    centres, distance = _centres(bisector), float(bisector.distance)
    middle = np.mean(centres, axis=0)
    views = [
        ("", middle, max(1.2 * distance, 1.2 * np.abs(start - middle).max())),
        (", close-up", _crossing(bisector, start), 0.25 * distance),
    ]
    with drawing(path, 9, 9.3) as figure:
        for row, (suffix, focus, half_width) in zip(figure.subplots(2, 2), views, strict=True):
            # Unequal offsets keep the arrows off the lines where the gradient jumps.
            ticks = np.linspace(-half_width, half_width, _ARROWS_PER_SIDE)
            grid = focus + np.stack(np.meshgrid(ticks, ticks), axis=-1) + half_width * np.array([0.0031, 0.0017])
            for axes, penalty in zip(row, get_args(Penalty), strict=True):
                descent = -attack_gradient(grid, start, centres, penalty)
                axes.quiver(*grid.T, *descent.T, color="0.4", pivot="middle", scale=55, width=0.003)
                axes.plot(*start, "o", color=_BLUE, label="start of the attack", zorder=4)
                _draw_curve(axes, bisector, focus, half_width)
                axes.set_title(f"Negative gradient, {penalty} penalty{suffix}")
        _add_legend(figure, axes)


def draw_surface(path: Path, bisector: Bisector) -> None:
    from mpl_toolkits.mplot3d.art3d import Poly3DCollection

    faces, colours = [], []
    for piece in bisector.pieces():
        if piece.maximal:
            vertices = corners(bisector, piece.indices, reach=1.4)
            i, j, k, l = piece.indices  # noqa: E741
            new = [vertices] if piece.dimension == 2 else _hull(vertices)
            faces += [np.vstack([face, face[:1]]) for face in new]
            colours += ["gold" if piece.dimension == 3 else _RED if i == l or j == k else _BLUE] * len(new)

    with drawing(path, 10, 5) as figure:
        for place, azimuth in enumerate((-60, 30), start=1):
            axes: Any = figure.add_subplot(1, 2, place, projection="3d", azim=azimuth, computed_zorder=False)
            axes.add_collection3d(Poly3DCollection(faces, facecolors=colours, edgecolors="0.2", lw=0.4, alpha=0.35))
            _draw_centres(axes, bisector)
            axes.auto_scale_xyz(*np.vstack(faces).T)
            axes.set(xlabel="x0 − x3", ylabel="x1 − x3", zlabel="x2 − x3")
            axes.locator_params(nbins=4)
            axes.set_box_aspect(np.ptp(np.vstack(faces), axis=0), zoom=0.9)
        _add_legend(figure, axes)


def _hull(vertices: np.ndarray) -> list[np.ndarray]:
    """The triangles around a solid. Joggling lets Qhull take one that is all but flat."""
    from scipy.spatial import ConvexHull

    return list(vertices[ConvexHull(vertices, qhull_options="QJ").simplices])


def _centres(bisector: Bisector) -> tuple[np.ndarray, np.ndarray]:
    return to_chart(bisector.origin), to_chart(bisector.point)


def _crossing(bisector: Bisector, start: np.ndarray) -> np.ndarray:
    """Of the pieces' own points, the one nearest to the start."""
    points = [to_chart(piece.point) for piece in bisector.pieces()]
    return min(points, key=lambda point: float(np.linalg.norm(point - start)))


def _draw_curve(axes: Axes, bisector: Bisector, focus: np.ndarray, half_width: float) -> None:
    """The bisector and its two points, in a square around `focus`."""
    farthest = np.abs(focus - to_chart(bisector.origin)).max() + half_width
    for piece in bisector.pieces():
        if piece.maximal:
            x, y = corners(bisector, piece.indices, reach=2 + 2 * farthest / float(bisector.distance)).T
            if piece.dimension == 2:
                axes.fill(x, y, color=_RED, alpha=0.25)
            else:
                axes.plot(x, y, ".-", color=_RED, linewidth=2, label="bisector")
    _draw_centres(axes, bisector)
    x_limits, y_limits = np.add.outer(focus, [-half_width, half_width])
    axes.set(xlim=x_limits, ylim=y_limits, xlabel="x0 − x2", ylabel="x1 − x2", aspect="equal")


def _draw_centres(axes: Axes, bisector: Bisector) -> None:
    for (label, colour), centre in zip(_CENTRE_COLOURS.items(), _centres(bisector), strict=True):
        axes.plot(*centre[:, None], "o", color=colour, label=label, zorder=4)


def _add_legend(figure: Figure, axes: Axes) -> None:
    """One entry for each label, however many lines carry it."""
    handles, labels = axes.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=4)
