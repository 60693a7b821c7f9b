"""What a set of distances says, with failures counted honestly."""

import math

import numpy as np


def interval(hits: int, trials: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of a share."""
    from scipy.stats import binomtest  # Slow to import, and `attack` in Python does not need it.

    low, high = binomtest(hits, trials).proportion_ci()
    return float(low), float(high)


def summarise(l2: np.ndarray) -> dict[str, float]:
    """The mean is over the successes. The median counts each failure as infinite."""
    successes = l2[np.isfinite(l2)].astype(np.float64)
    return {
        "success_rate": len(successes) / len(l2),
        "mean_l2": float(successes.mean()) if len(successes) else math.nan,
        "median_l2": float(np.median(l2)),
    }
