"""One picture with the robustness curves of all of a sweep's audits or certificates."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tropbench.report.results import Part, Result

_LABELS = {"l2": "L2", "linf": "L∞", "l1": "L1"}
_MOST_CURVES = 20


def draw_curves(folder: Path, jobs: Sequence[Part]) -> dict[str, str]:
    """One for each norm. Returns their captions."""
    by_norm: dict[str, dict[str, tuple[np.ndarray | None, np.ndarray]]] = {}
    for job in jobs:
        if isinstance(job.outcome, Result) and "robustness.png" in job.outcome.figures:
            with (folder / job.folder / "samples.csv").open(encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
            radius, distance = (
                np.array([float(row[key]) for row in rows if key in row]) for key in ("radius", "distance")
            )
            name = " ".join(f"{key}={value}" for key, value in job.varied.items() if key != "norm")
            by_norm.setdefault(job.outcome.config["norm"], {})[name] = radius if len(radius) else None, distance
    captions = {}
    for norm, curves in by_norm.items():
        from tropbench.report.figures import draw_bounds  # matplotlib is slow to import.

        name = "robustness.png" if len(by_norm) == 1 else f"robustness_{norm}.png"
        draw_bounds(folder / name, curves, _LABELS[norm], is_named=len(curves) <= _MOST_CURVES)
        captions[name] = f"Each job's robust accuracy against the {_LABELS[norm]} radius. A dashed line is proved."
    return captions
