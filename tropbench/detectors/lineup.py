"""Which detectors one run compares."""

from dataclasses import dataclass, fields

from tropbench.detectors.base import Detector
from tropbench.detectors.baselines import FeatureSqueezing, LogitMargin, Mahalanobis, NonzeroPixels
from tropbench.detectors.denoising import DenoisedMargin, Denoising
from tropbench.detectors.profile import Profile
from tropbench.detectors.rules import AverageNode, EdgeCount, EdgeWeight, MaxNode, Wasserstein

_RULES = (MaxNode(), AverageNode(), EdgeCount(), EdgeWeight(), Wasserstein())
_BASELINES = (Mahalanobis(), LogitMargin(), FeatureSqueezing(), NonzeroPixels())


@dataclass(frozen=True)
class All(Denoising, Profile):
    """`denoising` and `profile` with these settings, beside every rule at its defaults."""

    name = "all"

    def __post_init__(self) -> None:
        lineup(self)


def lineup(detector: Detector) -> list[Detector]:
    """The chosen detector comes first, and never without the baselines. Those with a denoiser share one."""
    chosen = [detector]
    if isinstance(detector, All):
        own = (
            kind(**{each.name: getattr(detector, each.name) for each in fields(kind)}) for kind in (Denoising, Profile)
        )
        chosen = [*own, *_RULES]
    steps = detector.steps if isinstance(detector, DenoisedMargin) else DenoisedMargin.steps
    return [*chosen, *(each for each in (DenoisedMargin(steps), *_BASELINES) if each.name != detector.name)]
