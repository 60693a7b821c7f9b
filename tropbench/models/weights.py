"""Weight files as training scripts write them. Reading one never runs code."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from tropbench.errors import InputError, reading, require

State = dict[str, Tensor]

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
"""What DataParallel and torch.compile put into the keys."""
_USUAL_PLACES = ("", "state_dict", "model_state_dict", "model")
_SHOWN_KEYS = 5


def load_weights_file(model: nn.Module, path: Path, key: str | None = None) -> None:
    """Find the model's tensors in the file, under whatever nesting and prefix. `key` chooses among several sets."""
    wanted = dict(model.state_dict())
    tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in _tensors(_read(path))}
    require(tensors, f"{path} holds no plain weights: save model.state_dict(), not the model")
    endings = {_WRAPPERS.sub("", name) for name in wanted}
    prefixes = {name[:cut] for name in tensors for cut in _cuts(name) if name[cut:] in endings}
    if key is not None:
        prefixes = {prefix for prefix in prefixes if prefix.startswith(f"{key}.")}
    found = {prefix: _under(prefix, tensors, wanted) for prefix in sorted(prefixes) or [""]}
    whole = {prefix: state for prefix, state in found.items() if state.keys() == wanted.keys()}
    usual = [prefix for prefix in whole if prefix.rstrip(".") in _USUAL_PLACES or prefix == "state_dict.model."]
    choices = usual[:1] if len(usual) == 1 and key is None else list(whole)
    require(
        len(choices) < 2,
        f"{path} holds several sets of weights: choose model.key={' or '.join(each.rstrip('.') for each in choices)}",
    )
    nearest = max(found.values(), key=lambda state: len(state.keys() & wanted.keys()))
    load_state(model, whole[choices[0]] if choices else nearest, path)


def load_state(model: nn.Module, state: State, path: Path) -> None:
    wanted = model.state_dict()
    sides = {"the file lacks": wanted.keys() - state.keys(), "the model lacks": state.keys() - wanted.keys()}
    causes = [f"{side} {_some(sorted(keys))}" for side, keys in sides.items() if keys]
    require(not causes, f"the weights in {path} do not fit the model: {'; '.join(causes)}")
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"the weights in {path} do not fit the model: {str(error).splitlines()[1]}") from error


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:_SHOWN_KEYS]) + (f" and {len(keys) - _SHOWN_KEYS} more" if keys[_SHOWN_KEYS:] else "")


def _cuts(name: str) -> list[int]:
    return [0, *(dot.end() for dot in re.finditer(r"\.", name))]


def _under(prefix: str, tensors: State, wanted: State) -> State:
    """The tensors below a prefix, under the model's own names, and with what savers leave out."""
    names = {_WRAPPERS.sub("", name): name for name in wanted}
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    state = {names.get(name, name): tensor for name, tensor in own.items()}
    # safetensors keeps one of each set of tied weights, and old files count no batches.
    tied = {_identity(wanted[name]): tensor for name, tensor in state.items() if name in wanted}
    for name in wanted.keys() - state.keys():
        if _identity(wanted[name]) in tied or name.endswith("num_batches_tracked"):
            state[name] = tied.get(_identity(wanted[name]), wanted[name])
    return state


def _identity(tensor: Tensor) -> object:
    return object() if nn.parameter.is_lazy(tensor) or not tensor.numel() else (tensor.data_ptr(), tensor.shape)


def _tensors(saved: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(saved, Tensor):
        yield prefix.rstrip("."), saved
    elif isinstance(saved, Mapping | list | tuple):
        for name, inner in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors(inner, f"{prefix}{name}.")


class _Inert:
    """Stands in for whatever else a training script saved, such as its arguments. It keeps nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _read(path: Path) -> Any:
    with reading(path, "model.weights"):
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        foreign = ["argparse.Namespace"]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                is_script = any(name.endswith("constants.pkl") for name in archive.namelist())
            require(not is_script, f"{path} is a TorchScript program, not weights: save its state_dict()")
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        try:
            with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in foreign]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(f"{path} is not plain weights: save model.state_dict(), not the model") from error
