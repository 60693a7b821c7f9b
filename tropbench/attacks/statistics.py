"""What a set of distances says, with failures counted honestly."""

import math

import numpy as np


def interval(hits: int, trials: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of a share."""
    from scipy.stats import binomtest  # Slow to import, and `attack` in Python does not need it.

    low, high = binomtest(hits, trials).proportion_ci()
    return float(low), float(high)


def summarise(distance: np.ndarray, l2: np.ndarray | None = None) -> dict[str, float]:
    """A mean is over the successes. A median counts each failure as infinite."""
    summary = {"success_rate": float(np.isfinite(distance).mean()) if len(distance) else math.nan}
    for name, values in ({"distance": distance} | ({} if l2 is None else {"l2": l2})).items():
        successes = values[np.isfinite(values)].astype(np.float64)
        summary[f"mean_{name}"] = float(successes.mean()) if len(successes) else math.nan
        summary[f"median_{name}"] = float(np.median(values)) if len(values) else math.nan
    return summary
