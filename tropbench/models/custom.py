"""Networks from elsewhere: a user's own with `model=custom`, and pretrained ones with `model=timm`."""

import difflib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tropbench.errors import InputError, first_line, require
from tropbench.models.adapters import OneOutput, as_module, with_one_output
from tropbench.models.bases import Model, Shape, with_top
from tropbench.models.inference import logits_of, probe_images, seeded, unfit_as_bad_input
from tropbench.models.tops import NoTop, Top
from tropbench.models.weights import load_weights_file
from tropbench.settings import Radius, import_users_module


class Normalise(nn.Module):
    """Part of the model, so that attacks and distances stay in pixel space."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean or [0.0])[:, None, None])
        self.register_buffer("std", torch.tensor(std or [1.0])[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


@dataclass(frozen=True, kw_only=True)
class Imported(Model):
    """With `top=none` the network is the whole classifier. With any other top it is the base."""

    mean: tuple[Radius, ...] = ()
    std: tuple[Radius, ...] = ()
    """With `mean`, one number or one for each channel: the network gets (pixels in [0, 1] - mean) / std."""
    frozen: bool = False
    """Training changes nothing in the network, not even its batch statistics."""
    key: str | None = None
    """Where in the weights file to look, if it holds several sets."""

    def __post_init__(self) -> None:
        require(all(0 <= each <= 1 for each in self.mean), f"mean must be for pixels in [0, 1], got {list(self.mean)}")
        require(all(0 < each <= 2 for each in self.std), f"std must be for pixels in [0, 1], got {list(self.std)}")

    def network(self, shape: Shape, classes: int, is_base: bool) -> nn.Module:
        raise NotImplementedError

    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.mean, self.std

    def scaling(self) -> str:
        mean, std = (", ".join(f"{each:.4g}" for each in values) for values in self.normalisation())
        return f"pixels in [0, 1], less ({mean or 0}), over ({std or 1})" if mean or std else "pixels in [0, 1]"

    def build(self, shape: Shape, classes: int, top: Top) -> nn.Module:
        network, statistics = self.network(shape, classes, not isinstance(top, NoTop)), self.normalisation()
        for name, values in zip(("mean", "std"), statistics, strict=True):
            require(len(values) in (0, 1, shape[0]), f"model.{name} has {len(values)} numbers for images of {shape}")
        if self.frozen:
            for weight in network.parameters():
                weight.requires_grad = False
        layers = [Normalise(*statistics), network] if any(statistics) else [network]
        if isinstance(top, NoTop):
            return nn.Sequential(*layers) if any(statistics) else network
        return with_top([*layers, nn.Flatten()], shape, classes, top)


@dataclass(frozen=True)
class Custom(Imported):
    name = "custom"
    factory: str = ""
    """module:function. The function gets `shape` and `classes` if it has parameters of those names."""
    weights: Path | None = None
    args: dict[str, Any] = field(default_factory=dict)
    """More arguments for the factory."""
    output: int | str | None = None
    """Which entry of what the network returns is its logits or features."""
    trained: bool | None = None
    """Whether the factory's network is trained already. By default it is if no seed changes it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        module, _, function = self.factory.partition(":")
        require(module and function, f"factory must be module:function, such as my_nets:build, got {self.factory!r}")

    def label(self) -> str:
        return " with ".join(map(str, filter(None, (self.factory, self.weights))))

    def files(self) -> dict[str, Path | None]:
        return {"model.weights": self.weights}

    def modules(self) -> list[str]:
        return [self._module().__name__]

    def with_code_of(self, named: Custom) -> Custom:
        """A checkpoint's settings, but only the code and the arguments that the user named."""
        return replace(self, factory=named.factory, args=named.args, weights=None)

    def is_trained(self, shape: Shape, classes: int, accuracy: Callable[[nn.Module], float]) -> bool:
        if self.trained is not None or self.weights:
            return self.trained is not False
        found = []
        for seed in (0, 1):
            with seeded(seed):
                network, after = self.build(shape, classes, NoTop()), torch.initial_seed()
                with unfit_as_bad_input(probe := probe_images(shape)), seeded(0):
                    found.append(logits_of(network, probe))
        is_fixed = torch.equal(*found) and bool((found[0] != found[0][0]).any())
        # A factory that sets its own seed gives fixed weights too, so there the model must show what it knows.
        return is_fixed and (after == 1 or accuracy(network) > 0.5 + 0.5 / max(classes, 2))

    def made(self, shape: Shape, classes: int) -> nn.Module:
        """The factory's network with the file's weights."""
        made = self._called(shape, classes)
        require(callable(made), f"{self.factory} returned {type(made).__name__}, not an nn.Module")
        network = made.float() if isinstance(made, nn.Module) else as_module(made)
        if self.weights:
            load_weights_file(network, self.weights, self.key)
        return network

    def network(self, shape: Shape, classes: int, is_base: bool) -> nn.Module:
        network = self.made(shape, classes)
        if self.output is not None:
            return OneOutput(network, self.output)
        return with_one_output(
            network, probe_images(shape)[:2], lambda rows: not is_base and rows.shape[-1] == classes, "set model.output"
        )

    def _called(self, shape: Shape, classes: int) -> Any:
        factory = self._factory()
        wanted = inspect.signature(factory).parameters
        # Under their usual names they are given only where needed, since a default may belong to the weights.
        usual = {"num_classes": classes, "n_classes": classes, "in_channels": shape[0]}
        offered: dict[str, Any] = {
            key: value for key, value in usual.items() if key in wanted and wanted[key].default is wanted[key].empty
        }
        offered |= {key: value for key, value in {"shape": shape, "classes": classes}.items() if key in wanted}
        try:
            return factory(**offered | self.args)
        except Exception as error:
            hint = "; model.args.NAME=VALUE passes it arguments" if isinstance(error, TypeError) else ""
            raise InputError(f"model.factory {self.factory} failed: {first_line(error)}{hint}") from error

    def _module(self) -> ModuleType:
        return import_users_module(self.factory.partition(":")[0].removesuffix(".py"))

    def _factory(self) -> Callable[..., nn.Module]:
        module, _, function = self.factory.partition(":")
        factory = getattr(self._module(), function, None)
        if not callable(factory):
            raise InputError(f"model.factory: {module} has no function {function}")
        return factory


@dataclass(frozen=True)
class Timm(Imported):
    """Its size, crop and normalisation come from the model's own config."""

    name = "timm"
    id: str = ""
    weights: Path | None = None
    """Your own, for as many classes as the data has, in place of the pretrained ones."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.id, "id is needed with model=timm, such as model.id=resnet18.a1_in1k")

    def label(self) -> str:
        return f"timm's {self.id}" + (f" with {self.weights}" if self.weights else "")

    def files(self) -> dict[str, Path | None]:
        return {"model.weights": self.weights}

    def is_trained(self, shape: Shape, classes: int, accuracy: Callable[[nn.Module], float]) -> bool:
        return True

    def framing(self) -> dict[str, Any]:
        config = self._config()
        channels, size, _ = config.input_size
        cut = {"size": size, "crop": min(1.0, config.crop_pct), "squash": config.crop_mode == "squash"}
        return cut | {"resample": config.interpolation, "channels": channels}

    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.mean or tuple(self._config().mean), self.std or tuple(self._config().std)

    def network(self, shape: Shape, classes: int, is_base: bool) -> nn.Module:
        self._config()
        name, own = self.id.removeprefix("timm/"), {"num_classes": classes} if self.weights else {}
        try:
            network = _timm().create_model(name, pretrained=not self.weights, **own)
        except Exception as error:
            raise InputError(f"cannot get timm's {name}: {first_line(error)}") from error
        if self.weights:
            load_weights_file(network, self.weights, self.key)
        if is_base:
            network.reset_classifier(0)
        return network

    def _config(self) -> Any:
        """Only a name that timm lists will do, so that a checkpoint cannot make it fetch from elsewhere."""
        timm, name = _timm(), self.id.removeprefix("timm/")
        known = timm.list_pretrained() + timm.list_models()
        close = (
            "".join(f": did you mean {each}?" for each in difflib.get_close_matches(name, known, 1))
            if name not in known
            else ""
        )
        require(name in known, f"timm has no model.id={self.id}{close}")
        return timm.get_pretrained_cfg(name)


def _timm() -> Any:
    try:
        import timm
    except ImportError:
        raise InputError("model=timm needs the timm library: pip install timm") from None
    return timm
