"""tropbench bisector --point: the pieces of one bisector, and its picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tropbench.commands.base import Context, Outcome
from tropbench.errors import require
from tropbench.geometry import Bisector, Piece, upper_bound
from tropbench.geometry.chart import fits_floats, normalised, to_chart
from tropbench.geometry.coordinates import Point, as_text, exact_point
from tropbench.geometry.linear_programs import pieces_by_lp
from tropbench.geometry.sampling import Counting
from tropbench.report.results import Headline
from tropbench.report.tables import Table

MAX_TABLE_ROWS = 250
MAX_START_DISTANCE = 1000


def require_drawable_start(bisector: Bisector, start: Sequence[float]) -> None:
    offset = [value - origin for value, origin in zip(exact_point(start), bisector.origin, strict=True)]
    require(
        max(offset) - min(offset) <= MAX_START_DISTANCE * bisector.distance,
        f"start must lie within {MAX_START_DISTANCE:,} times the distance of the two points from the origin",
    )
    require(fits_floats(bisector), "start needs points that floating-point numbers can draw where they are")


def run(bisector: Bisector, method: Counting, start: Sequence[float], context: Context) -> Outcome:
    if method == "lp":
        pieces = [bisector.piece(system) for system in pieces_by_lp(bisector.difference, context.progress)]
    else:
        pieces = bisector.pieces()
    degeneracies = bisector.degeneracies()
    maximal, bound = sum(piece.maximal for piece in pieces), upper_bound(bisector.dim)
    metrics = {
        "dim": bisector.dim,
        "pieces": len(pieces),
        "maximal_pieces": maximal,
        "bound": bound,
        "distance": as_text(bisector.distance),
        "generic": not degeneracies,
        "degeneracies": degeneracies,
        "listing": [_record(bisector, piece) for piece in pieces],
    }
    summary = f"Pieces: {len(pieces)}, of which maximal: {maximal}. "
    if degeneracies:
        summary += f"The point is not generic: in b = {_written(bisector.difference)}, {'; '.join(degeneracies)}. "
        summary += f"The bound of Theorem 3.8, {bound}, holds for generic points only."
    else:
        summary += f"The point is generic, and the bound of Theorem 3.8 is {bound}."
    headlines = [Headline("Pieces", len(pieces), "count"), Headline("Maximal", maximal, "count")]
    figures = _draw(bisector, start, context.folder)
    return Outcome(metrics, [_table(bisector, pieces)], figures, summary, headlines)


def _record(bisector: Bisector, piece: Piece) -> dict[str, Any]:
    return {
        "indices": piece.indices,
        "dimension": piece.dimension,
        "maximal": piece.maximal,
        "point": [as_text(value) for value in piece.point],
        "equation": bisector.equation(piece.indices).text,
        "inequalities": [inequality.text for inequality in bisector.inequalities(piece.indices)],
    }


def _table(bisector: Bisector, pieces: Sequence[Piece]) -> Table:
    rows = [
        [str(piece.indices), str(piece.dimension), "yes" if piece.maximal else "no", _written(piece.point)]
        for piece in pieces[:MAX_TABLE_ROWS]
    ]
    shown = f"These are the first {len(rows)} of {len(pieces):,}. " if len(rows) < len(pieces) else ""
    return Table(
        "pieces",
        f"Pieces of the bisector of {_written(bisector.origin)} and {_written(bisector.point)}",
        ["(i, j, k, l)", "Dimension", "Maximal", "A point on it"],
        rows,
        f"{shown}Indices count from 0. result.json has every piece with its inequalities.",
    )


def _written(point: Point) -> str:
    return f"({', '.join(map(as_text, point))})"


def _draw(bisector: Bisector, start: Sequence[float], folder: Path) -> dict[str, str]:
    if bisector.dim not in (3, 4):
        return {}
    from tropbench.report.bisector_shapes import draw_gradients, draw_plane, draw_surface

    moved = ""
    if not fits_floats(bisector):
        bisector, moved = (
            normalised(bisector),
            ". Moved and scaled: the origin is at 0 and the point at distance 1",
        )
    if bisector.dim == 4:
        draw_surface(folder / "bisector.png", bisector)
        colours = "bounded pieces red, unbounded ones blue and cut off, solid ones yellow"
        return {"bisector.png": f"The bisector from two sides: {colours}{moved}"}

    # Within half the distance of the origin, the default start is sure to be on the origin's side.
    beside_origin = to_chart(bisector.origin) - float(bisector.distance) * np.array([0.35, 0.1])
    draw_plane(folder / "bisector.png", bisector)
    draw_gradients(folder / "gradients.png", bisector, to_chart(start) if start else beside_origin)
    return {
        "bisector.png": f"The bisector, both points and their tropical hyperplanes{moved}",
        "gradients.png": f"The Carlini-Wagner objective's direction of descent around the bisector{moved}",
    }
