"""Detectors of adversarial images: our own two, the homology paper's rules, baselines, and their evaluation."""

from tropbench.detectors.base import Batch, Clean, Detector, State
from tropbench.detectors.baselines import FeatureSqueezing, LogitMargin, Mahalanobis, NonzeroPixels
from tropbench.detectors.denoising import DenoisedMargin, Denoising
from tropbench.detectors.evasion import Evasion, evade
from tropbench.detectors.fitted import Fitted, fit, load_detector, score_all
from tropbench.detectors.lineup import All, lineup
from tropbench.detectors.profile import Profile
from tropbench.detectors.rules import AverageNode, EdgeCount, EdgeWeight, MaxNode, Wasserstein

__all__ = [
    "All",
    "AverageNode",
    "Batch",
    "Clean",
    "DenoisedMargin",
    "Denoising",
    "Detector",
    "EdgeCount",
    "EdgeWeight",
    "Evasion",
    "FeatureSqueezing",
    "Fitted",
    "LogitMargin",
    "Mahalanobis",
    "MaxNode",
    "NonzeroPixels",
    "Profile",
    "State",
    "Wasserstein",
    "evade",
    "fit",
    "lineup",
    "load_detector",
    "score_all",
]
