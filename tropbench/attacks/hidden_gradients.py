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

TOLERATED = 0.03
"""Every search ends a little farther than another on some images. A mean gain above this is more than that."""
_MOSTLY = 0.9


@dataclass(frozen=True)
class Finding:
    test: str
    share: float
    is_sign: bool
    in_words: str


def findings(distances: Mapping[str, np.ndarray], flat: np.ndarray, has_eps: bool = False) -> list[Finding]:
    """Of the images that the model gets right. `flat` marks those at which the gradient is zero.

    That a weaker attack stalls says nothing against the strongest, so it is no sign.
    """
    if not len(flat):
        return []
    found = [_finding("zero gradient", flat.mean(), _MOSTLY, "the gradient is zero at {} of the images")]
    strongest = distances.get(STRONGEST, np.full(len(flat), np.inf))
    if not has_eps:
        words = f"{STRONGEST} fails at any radius on {{}}"
        found.append(_finding(f"{STRONGEST} fails at any radius", np.isinf(strongest).mean(), 0, words))
    for name, own in distances.items():
        if name != STRONGEST:
            # Within eps, all successes are alike.
            wins = (own < strongest) & (np.isinf(strongest) | (not has_eps))
            gain = (1 - own[wins] / strongest[wins]).sum() / len(flat)
            found.append(_finding(f"{name} beats {STRONGEST}", gain, TOLERATED, f"{name} beats {STRONGEST} by {{}}"))
    return found


def verdict(found: list[Finding]) -> str:
    signs = ", ".join(finding.in_words for finding in found if finding.is_sign)
    if not signs:
        return (
            "No test shows a sign of hidden gradients."
            if len(found) < 2
            else f"None of the {len(found)} tests shows a sign of hidden gradients."
        )
    return f"There are signs of hidden gradients ({signs}), so the model may be less robust than these figures say."


def _finding(test: str, share: float, tolerated: float, words: str) -> Finding:
    return Finding(test, float(share), bool(share > tolerated), words.format(f"{share:.0%}"))
