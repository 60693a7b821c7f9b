"""`tropbench detect` without `images=`: measure detectors on attacks, on controls, and against a knowing attacker."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator

from tropbench.commands.detect_sets import ImageSet
from tropbench.commands.subject import Selection
from tropbench.detectors import Fitted
from tropbench.detectors.evaluation import quality
from tropbench.report.detection_figures import draw_evasion
from tropbench.report.tables import write_csv

Scored = Sequence[tuple[ImageSet, np.ndarray]]
"""Sets of images, the clean one first, with their scores by detector."""


def measure(fitted: Sequence[Fitted], scored: Scored) -> dict[str, Any]:
    """`rules` takes the attacks at every κ together."""
    (_, clean), *others = scored

    def rules(scores: np.ndarray) -> dict[str, Any]:
        rows = zip(fitted, clean, scores, strict=True)
        return {each.detector.name: asdict(quality(own_clean, own, each.threshold)) for each, own_clean, own in rows}

    by_kappa: dict[float | None, dict[str, Any]] = {each.kappa: {"kappa": each.kappa} for each, _ in others}
    for each, scores in others:
        sizes = {"count": len(each.l2), "tried": each.tried, "mean_l2": float(each.l2.mean())}
        by_kappa[each.kappa][each.kind] = sizes | {"rules": rules(scores)}
    return {
        "rules": rules(np.concatenate([scores for each, scores in others if each.kind == "attack"], axis=1)),
        "by_kappa": list(by_kappa.values()),
        "thresholds": {each.detector.name: each.threshold for each in fitted},
    }


def save_scores(folder: Path, fitted: Sequence[Fitted], scored: Scored) -> None:
    header = ["set", "kappa", "index", "l2", "flagged", *(each.detector.name for each in fitted)]
    rows = (
        [each.kind, each.kappa, source, l2, own[0] > fitted[0].threshold, *own]
        for each, scores in scored
        for source, l2, own in zip(each.sources.tolist(), each.l2.tolist(), scores.T.tolist(), strict=True)
    )
    write_csv(folder / "samples.csv", header, rows)


def measure_evasion(
    folder: Path, fitted: Fitted, scored: Scored, chosen: Selection, l2: torch.Tensor
) -> dict[str, Any]:
    """`l2` is what the knowing attacker found. An ordinary attack that happens to pass counts too."""
    fools, evades = l2.numpy().copy(), l2.numpy().copy()
    for each, scores in scored:
        if each.kind in ("attack", "rounded", "ink"):
            rows, passes = torch.searchsorted(chosen.indices, each.sources).numpy(), scores[0] <= fitted.threshold
            np.minimum.at(fools, rows, each.l2.numpy())
            np.minimum.at(evades, rows[passes], each.l2.numpy()[passes])
    # The radii leave out the farthest tenth, lest one image decide their scale.
    reached = evades[np.isfinite(evades)]
    farthest = float(np.quantile(reached, 0.9)) if reached.any() else 1.0
    radii = np.asarray(MaxNLocator(7, steps=[1, 2, 5]).tick_values(0, farthest))[1:]
    name = fitted.detector.name
    draw_evasion(folder / "evasion.png", {"fools the network": fools, f"also passes {name}": evades}, radii[-1])
    return {"detector": name, "images": len(l2), "radii": radii} | {
        key: {"shares": (found[:, None] <= radii).mean(0), "median_l2": float(np.median(found)), "l2": found}
        for key, found in {"fools": fools, "evades": evades}.items()
    }
