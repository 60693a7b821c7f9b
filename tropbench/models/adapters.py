"""Models as the ecosystem produces them, made into modules from float32 images to one tensor."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tropbench.errors import require
from tropbench.models.inference import device_of, evaluating, frozen_copy, rows_in, unfit_as_bad_input

_HALVES = (torch.float16, torch.bfloat16)


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor) -> Any:
        return self.function(images)


class OneOutput(nn.Module):
    """One entry of the tuple, the mapping or the object that a network returns."""

    def __init__(self, network: nn.Module, entry: int | str) -> None:
        super().__init__()
        self.network, self.entry = network, entry

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)
        is_attribute = isinstance(self.entry, str) and not isinstance(output, Mapping)
        return getattr(output, str(self.entry)) if is_attribute else output[self.entry]


def as_module(model: Any) -> nn.Module:
    """The model itself, unless it is a function or has half precision. Its weights then serve in float32."""
    require(callable(model), f"a model must be an nn.Module or a function, not a {type(model).__name__}")
    module = model if isinstance(model, nn.Module) else Function(model)
    if any(tensor.dtype in _HALVES for tensor in chain(module.parameters(), module.buffers())):
        return frozen_copy(module).float()
    return module


def dtype_of(model: nn.Module) -> torch.dtype:
    """That of its weights. A function has none to ask, and gets float32."""
    floats = (tensor.dtype for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    return next(floats, torch.float32)


@torch.no_grad()
def with_one_output(model: nn.Module, images: Tensor, merit: Callable[[Tensor], float], hint: str) -> nn.Module:
    """Of several outputs that could be the logits, the one of the highest merit. A tie is refused with the hint."""
    with evaluating(model), unfit_as_bad_input(images):
        output = model(images.to(device_of(model, images.device), copy=True))
    if isinstance(output, Tensor):
        return model
    merits = {entry: merit(rows) for entry, rows in rows_in(output, len(images)).items()}
    require(merits, f"the model must return one tensor of logits, but its {type(output).__name__} holds none")
    best = [entry for entry in merits if merits[entry] == max(merits.values())]
    require(len(best) == 1, f"the model must return one tensor of logits, but its outputs {best} all could be: {hint}")
    return OneOutput(model, best[0])
