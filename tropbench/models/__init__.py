"""Bases, top layers, training and checkpoints."""

from tropbench.models.bases import LeNet5, Model, ModifiedLeNet5, ResNet18, Standardise, WideCnn
from tropbench.models.blueprint import Blueprint
from tropbench.models.checkpoints import Checkpoint, load_checkpoint, trained
from tropbench.models.custom import Custom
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
from tropbench.models.training import Training

__all__ = [
    "AsymmetricTop",
    "AsymmetricTropicalLayer",
    "Blueprint",
    "Checkpoint",
    "Custom",
    "LeNet5",
    "LinearTop",
    "Maxout",
    "MaxoutTop",
    "Model",
    "ModifiedLeNet5",
    "NoTop",
    "ResNet18",
    "Standardise",
    "Top",
    "Training",
    "TropicalLayer",
    "TropicalTop",
    "WideCnn",
    "accuracy",
    "load_checkpoint",
    "logits_of",
    "trained",
    "tropical_distance",
]
