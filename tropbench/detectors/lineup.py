"""Which detectors one run compares."""

from dataclasses import dataclass

from tropbench.detectors.base import Detector
from tropbench.detectors.baselines import FeatureSqueezing, LogitMargin, NonzeroPixels
from tropbench.detectors.profile import Profile
from tropbench.detectors.rules import AverageNode, EdgeCount, EdgeWeight, MaxNode, Wasserstein

_RULES = (MaxNode(), AverageNode(), EdgeCount(), EdgeWeight(), Wasserstein())
_BASELINES = (LogitMargin(), FeatureSqueezing(), NonzeroPixels())


@dataclass(frozen=True)
class All(Profile):
    """`profile` with these settings, beside every rule at its defaults."""

    name = "all"


def lineup(detector: Detector) -> list[Detector]:
    """The chosen detector comes first, and never without the baselines."""
    if isinstance(detector, All):
        return [Profile(**vars(detector)), *_RULES, *_BASELINES]
    return [detector, *(baseline for baseline in _BASELINES if baseline.name != detector.name)]
