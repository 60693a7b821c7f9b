"""Signs that a model only hides its gradients, read from several attacks' distances on the same images."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

STRONGEST, DOUBLED, TRANSFER, NOISE = (
    "facet",
    "facet, twice the effort",
    "transfer from the linear twin",
    "random noise",
)

TOLERATED = 0.02
"""Every test measures a share, and is a sign above this."""
CLEARLY_NEARER = 0.99


@dataclass(frozen=True)
class Finding:
    test: str
    share: float
    is_sign: bool
    in_words: str
    doubts_result: bool
    """Whether it is the strongest attack that falls short, so that the distances may overstate robustness."""


def findings(distances: Mapping[str, np.ndarray], flat: np.ndarray) -> list[Finding]:
    """`flat` marks the images at which the gradient is zero."""
    found = [_finding("zero gradient", flat.mean(), "the gradient is zero at {} of the images", bool(flat.all()))]
    for name, l2 in distances.items():
        if name not in (DOUBLED, TRANSFER, NOISE):
            words = f"{name} fails at any radius on {{}}"
            found.append(_finding(f"{name} fails at any radius", np.isinf(l2).mean(), words, name == STRONGEST))
    strongest = distances.get(STRONGEST, np.full(len(flat), np.inf))
    if DOUBLED in distances and (both := np.isfinite(strongest + distances[DOUBLED])).any():
        gain = 1 - distances[DOUBLED][both].mean() / strongest[both].mean()
        found.append(_finding("mean L2 falls with twice the effort", gain, "twice the effort lowers the mean L2 by {}"))
    for name in (TRANSFER, NOISE):
        if name in distances:
            wins = (distances[name] < CLEARLY_NEARER * strongest).mean()
            found.append(_finding(f"{name} beats {STRONGEST}", wins, f"{name} beats the gradient attack on {{}}"))
    return found


def verdict(found: list[Finding]) -> str:
    signs = [finding for finding in found if finding.is_sign]
    if not signs:
        return f"None of the {len(found)} tests shows a sign of hidden gradients."
    listed = ", ".join(sign.in_words for sign in signs)
    if any(sign.doubts_result for sign in signs):
        return (
            f"There are signs of hidden gradients ({listed}), so the model may be less robust than these figures say."
        )
    return f"The model hides gradients from weaker attacks ({listed}), but no test shows that {STRONGEST} is misled."


def _finding(test: str, share: float, words: str, doubts_result: bool = True) -> Finding:
    return Finding(test, float(share), bool(share > TOLERATED), words.format(f"{share:.0%}"), doubts_result)
