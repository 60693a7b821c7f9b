"""The networks below the top layer: the options of `model=`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tropbench.data import Split
from tropbench.errors import InputError, first_line, require, require_range
from tropbench.models.inference import logits_of
from tropbench.models.tops import NoTop, Top
from tropbench.settings import Choice

Shape = tuple[int, ...]
MAX_DENSE_WEIGHTS = 10**9


class Standardise(nn.Module):
    """Part of the model, so that attacks and distances stay in pixel space."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def fit(self, split: Split) -> None:
        sample = split.images(slice(None, None, max(1, split.pixels.numel() // 10**7))).double()
        std, mean = torch.std_mean(sample, (0, 2, 3))
        self.mean.copy_(mean[:, None, None])
        self.std.copy_(std[:, None, None].where(std[:, None, None] > 0, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


@dataclass(frozen=True)
class Model(Choice):
    def build(self, shape: Shape, classes: int, top: Top) -> nn.Module:
        """A fresh classifier for images of this (channels, height, width)."""
        raise NotImplementedError

    def is_trained(self, shape: Shape, classes: int, accuracy: Callable[[nn.Module], float]) -> bool:
        """Whether it brings trained weights, as a whole classifier."""
        return False

    def framing(self) -> dict[str, Any]:
        """The keys under `data` that it expects."""
        return {}

    def files(self) -> dict[str, Path | None]:
        return {}

    def label(self) -> str:
        return self.name

    def scaling(self) -> str:
        return "pixels in [0, 1]" + ", standardised inside the model" * getattr(self, "standardise", False)


@dataclass(frozen=True)
class _Chain(Model):
    standardise: bool = True
    init: Literal["glorot", "torch", "truncated_normal"] = "glorot"
    dropout: float = 0.0

    def __post_init__(self) -> None:
        require_range("dropout", self.dropout, 0, 0.99)

    def base(self, shape: Shape) -> list[nn.Module]:
        raise NotImplementedError

    def build(self, shape: Shape, classes: int, top: Top) -> nn.Module:
        require(not isinstance(top, NoTop), f"model={self.name} needs a top; top=none is for model=custom or timm")
        layers = [*([Standardise(shape[0])] if self.standardise else []), *self.base(shape)]
        model = with_top(layers, shape, classes, top)
        if self.dropout:
            model.insert(len(model) - 1, nn.Dropout(self.dropout))
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                self._initialise(layer)
        return model

    def _initialise(self, layer: nn.Conv2d | nn.Linear) -> None:
        if self.init == "glorot":
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        elif self.init == "truncated_normal":
            for parameter in layer.parameters():
                nn.init.trunc_normal_(parameter, std=0.1, a=-0.2, b=0.2)


@dataclass(frozen=True)
class LeNet5(_Chain):
    """Table 4 of the tropical paper."""

    name = "lenet5"

    def base(self, shape: Shape) -> list[nn.Module]:
        layers = [nn.Conv2d(shape[0], 6, 5, padding=2), nn.Tanh(), nn.AvgPool2d(2)]
        layers += [nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten()]
        return [*layers, _dense_after(layers, shape, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh()]


@dataclass(frozen=True)
class ModifiedLeNet5(_Chain):
    """Table 5 of the tropical paper."""

    name = "modified_lenet5"

    def base(self, shape: Shape) -> list[nn.Module]:
        layers = [nn.Conv2d(shape[0], 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()]
        return [*layers, _dense_after(layers, shape, 64), nn.ReLU()]


@dataclass(frozen=True)
class SmallCnn(_Chain):
    """Small enough for adversarial training on a laptop."""

    name = "small_cnn"

    def base(self, shape: Shape) -> list[nn.Module]:
        layers = [nn.Conv2d(shape[0], 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()]
        return [*layers, _dense_after(layers, shape, 128), nn.ReLU()]


@dataclass(frozen=True)
class NormedCnn(_Chain):
    """For interval training, which batch normalisation speeds up. The first layer learns to round each pixel."""

    name = "normed_cnn"
    standardise: bool = False
    init: Literal["glorot", "torch", "truncated_normal"] = "torch"

    def base(self, shape: Shape) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for before, after, size, stride in ((shape[0], 8, 3, 1), (8, 32, 4, 2), (32, 64, 4, 2)):
            layers += [nn.Conv2d(before, after, size, stride, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        layers.append(nn.Flatten())
        return [*layers, _dense_after(layers, shape, 256), nn.BatchNorm1d(256), nn.ReLU()]


@dataclass(frozen=True)
class WideCnn(_Chain):
    """The homology paper's network. Its wide dense layer is the one that `top.features` sizes."""

    name = "wide_cnn"
    standardise: bool = False
    init: Literal["glorot", "torch", "truncated_normal"] = "truncated_normal"
    dropout: float = 0.5

    def base(self, shape: Shape) -> list[nn.Module]:
        return [nn.Conv2d(shape[0], 32, 5, padding=2), nn.ReLU(), nn.Flatten()]


@dataclass(frozen=True)
class ResNet18(_Chain):
    """torchvision's, with a 3x3 stem and no first pooling, which would shrink a small image to nothing."""

    name = "resnet18"
    init: Literal["glorot", "torch", "truncated_normal"] = "torch"

    def base(self, shape: Shape) -> list[nn.Module]:
        from torchvision.models import resnet18  # Takes seconds, which the other models should not pay.

        network = resnet18()
        network.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        network.maxpool = network.fc = nn.Identity()
        return [network]


def with_top(base: list[nn.Module], shape: Shape, classes: int, top: Top) -> nn.Sequential:
    layers = [*base, _dense_after(base, shape, top.features), nn.ReLU()] if top.features else base
    return nn.Sequential(*layers, top.build(top.features or _width(base, shape), classes))


def _dense_after(layers: list[nn.Module], shape: Shape, neurons: int) -> nn.Linear:
    width = _width(layers, shape)
    require(
        width * neurons <= MAX_DENSE_WEIGHTS,
        f"images of {shape} need a {width:,} x {neurons:,} layer, over the limit of {MAX_DENSE_WEIGHTS:,} weights",
    )
    return nn.Linear(width, neurons)


def _width(layers: list[nn.Module], shape: Shape) -> int:
    try:
        return logits_of(nn.Sequential(*layers), torch.zeros(1, *shape)).shape[1]
    except RuntimeError as error:
        raise InputError(f"the model does not fit images of shape {shape}: {first_line(error)}") from error
