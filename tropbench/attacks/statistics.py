"""What a set of distances says, with failures counted honestly."""

import math

import numpy as np


def interval(hits: int, trials: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of a share."""
    from scipy.special import betaincinv  # scipy.stats takes half a second longer to import.

    low, high = betaincinv([hits, hits + 1], [trials - hits + 1, trials - hits], [0.025, 0.975])
    return float(low) if hits else 0.0, float(high) if hits < trials else 1.0


def summarise(distance: np.ndarray, l2: np.ndarray | None = None) -> dict[str, float]:
    """A mean is over the successes. A median counts each failure as infinite."""
    summary = {"success_rate": float(np.isfinite(distance).mean()) if len(distance) else math.nan}
    for name, values in ({"distance": distance} | ({} if l2 is None else {"l2": l2})).items():
        successes = values[np.isfinite(values)].astype(np.float64)
        summary[f"mean_{name}"] = float(successes.mean()) if len(successes) else math.nan
        summary[f"median_{name}"] = float(np.median(values)) if len(values) else math.nan
    return summary
