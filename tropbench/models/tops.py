"""Last layers, from features to logits, and the options of `top=`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tropbench.errors import require_range
from tropbench.settings import Choice


def tropical_distance(x: Tensor, y: Tensor) -> Tensor:
    """max(x - y) - min(x - y) along the last axis."""
    difference = x - y
    return difference.amax(-1) - difference.amin(-1)


class _DistanceLayer(nn.Module):
    """Holds one point in feature space for each class."""

    def __init__(self, in_features: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(classes, in_features))

    def extra_repr(self) -> str:
        return "in_features={1}, classes={0}".format(*self.weight.shape)


class TropicalLayer(_DistanceLayer):
    """Logit j is -tropical_distance(features, weight[j]); `weight` is (classes, in_features)."""

    def forward(self, features: Tensor) -> Tensor:
        return -tropical_distance(features.unsqueeze(-2), self.weight)


class AsymmetricTropicalLayer(_DistanceLayer):
    """Logit j is -(sum(u) - in_features * min(u)), where u = features - weight[j]."""

    def forward(self, features: Tensor) -> Tensor:
        difference = features.unsqueeze(-2) - self.weight
        return -(difference - difference.amin(-1, keepdim=True)).sum(-1)


class Maxout(nn.Module):
    """Logit j is the largest of the `pieces` consecutive outputs of `linear` from j * pieces on."""

    def __init__(self, in_features: int, classes: int, pieces: int) -> None:
        super().__init__()
        self.pieces = pieces
        self.linear = nn.Linear(in_features, classes * pieces)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features).unflatten(-1, (-1, self.pieces)).amax(-1)


@dataclass(frozen=True)
class Top(Choice):
    features: int | None = 64
    """Width of the dense ReLU layer that feeds the top. None puts the top straight on the base."""

    def __post_init__(self) -> None:
        if self.features is not None:
            require_range("features", self.features, 2, 16_384)

    def build(self, in_features: int, classes: int) -> nn.Module:
        raise NotImplementedError


@dataclass(frozen=True)
class TropicalTop(Top):
    name = "tropical"

    def build(self, in_features: int, classes: int) -> nn.Module:
        return TropicalLayer(in_features, classes)


@dataclass(frozen=True)
class LinearTop(Top):
    name = "linear"

    def build(self, in_features: int, classes: int) -> nn.Module:
        return nn.Linear(in_features, classes)


@dataclass(frozen=True)
class AsymmetricTop(Top):
    name = "asymmetric"

    def build(self, in_features: int, classes: int) -> nn.Module:
        return AsymmetricTropicalLayer(in_features, classes)


@dataclass(frozen=True)
class MaxoutTop(Top):
    name = "maxout"
    pieces: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("pieces", self.pieces, 1, 1024)

    def build(self, in_features: int, classes: int) -> nn.Module:
        return Maxout(in_features, classes, self.pieces)


@dataclass(frozen=True)
class NoTop(Top):
    """For a custom model that is a whole classifier already."""

    name = "none"
