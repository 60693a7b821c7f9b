"""How well scores tell one set of images from clean ones."""

import math
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score


@dataclass(frozen=True)
class Quality:
    """All but the false-positive rate are undefined, as NaN, where there are no positives."""

    accuracy: float
    f1: float
    auc: float
    false_positive_rate: float
    flagged: float
    """The share of the positives."""


def quality(clean: np.ndarray, positives: np.ndarray, threshold: float) -> Quality:
    false_positive_rate = float(np.mean(clean > threshold))
    if not len(positives):
        return Quality(math.nan, math.nan, math.nan, false_positive_rate, math.nan)
    scores = np.concatenate([clean, positives])
    truth, flags = np.arange(len(scores)) >= len(clean), scores > threshold
    return Quality(
        float(accuracy_score(truth, flags)),
        float(f1_score(truth, flags)),
        float(roc_auc_score(truth, scores)),
        false_positive_rate,
        float(flags[truth].mean()),
    )
