"""`model=custom`: a user's own network and weights."""

import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import safetensors.torch
import torch
from torch import Tensor, nn

from tropbench.errors import InputError, first_line, reading, require
from tropbench.models.bases import Model, Shape, with_top
from tropbench.models.tops import NoTop, Top
from tropbench.settings import import_users_module


@dataclass(frozen=True)
class Custom(Model):
    """With `top=none` the factory's network is the whole classifier. With any other top it is the base."""

    name = "custom"
    factory: str = ""
    """module:function. The function gets `shape` and `classes` if it has parameters of those names."""
    weights: Path | None = None

    def __post_init__(self) -> None:
        module, _, function = self.factory.partition(":")
        require(
            module and function,
            f"factory must be module:function, such as my_nets:build, got {self.factory!r}",
        )

    def build(self, shape: Shape, classes: int, top: Top) -> nn.Module:
        factory = self._factory()
        wanted = inspect.signature(factory).parameters
        offered = {"shape": shape, "classes": classes}
        try:
            network = factory(**{key: value for key, value in offered.items() if key in wanted})
        except Exception as error:
            raise InputError(f"model.factory {self.factory} failed: {first_line(error)}") from error
        require(
            isinstance(network, nn.Module),
            f"{self.factory} returned {type(network).__name__}, not an nn.Module",
        )
        if self.weights:
            load_state(network, _read_weights(self.weights), self.weights)
        return network if isinstance(top, NoTop) else with_top([network, nn.Flatten()], shape, classes, top)

    def modules(self) -> list[str]:
        return [self._module().__name__]

    def _module(self) -> ModuleType:
        return import_users_module(self.factory.partition(":")[0].removesuffix(".py"))

    def _factory(self) -> Callable[..., nn.Module]:
        module, _, function = self.factory.partition(":")
        factory = getattr(self._module(), function, None)
        if not callable(factory):
            raise InputError(f"model.factory: {module} has no function {function}")
        return factory


def load_state(model: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"the weights in {path} do not fit the model: {cause}") from error


def _read_weights(path: Path) -> dict[str, Tensor]:
    with reading(path, "model.weights"):
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(f"{path} is not plain weights: save model.state_dict(), not the model") from error
        # Training scripts nest the weights beside the optimiser's state, and DataParallel prefixes them.
        state = next((saved[key] for key in ("state_dict", "model_state_dict", "model") if key in saved), saved)
        for prefix in ("module.", "_orig_mod."):
            if all(key.startswith(prefix) for key in state):
                state = {key.removeprefix(prefix): value for key, value in state.items()}
        return state
