"""Bases, top layers, and the one reading of a user's model."""

import importlib
from typing import Any

from tropbench.models.bases import LeNet5, Model, ModifiedLeNet5, NormedCnn, ResNet18, SmallCnn, Standardise, WideCnn
from tropbench.models.classifier import Classifier
from tropbench.models.custom import Custom, Timm
from tropbench.models.inference import accuracy, logits_of
from tropbench.models.tops import (
    AsymmetricTop,
    AsymmetricTropicalLayer,
    LinearTop,
    Maxout,
    MaxoutTop,
    NoTop,
    Top,
    TropicalLayer,
    TropicalTop,
    tropical_distance,
)

__all__ = [
    "AsymmetricTop",
    "AsymmetricTropicalLayer",
    "Classifier",
    "Custom",
    "LeNet5",
    "LinearTop",
    "Maxout",
    "MaxoutTop",
    "Model",
    "ModifiedLeNet5",
    "NoTop",
    "NormedCnn",
    "ResNet18",
    "SmallCnn",
    "Standardise",
    "Timm",
    "Top",
    "TropicalLayer",
    "TropicalTop",
    "WideCnn",
    "accuracy",
    "logits_of",
    "tropical_distance",
]


def __getattr__(name: str) -> Any:
    """Users find trained models here too. Training calls the attacks, so it cannot be imported before they are."""
    if name in ("Blueprint", "Checkpoint", "Training", "load_checkpoint", "trained"):
        return getattr(importlib.import_module("tropbench.training"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
