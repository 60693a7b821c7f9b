"""Running a model without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from tropbench.data import Split
from tropbench.errors import InputError, first_line, require

_BATCH = 100


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def device_of(model: nn.Module, default: torch.device | str = "cpu") -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device(default))


@torch.no_grad()
def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    """The model's outputs in evaluation mode, on the images' device."""
    device = device_of(model, images.device)
    with evaluating(model):
        # The copy keeps a model that normalises in place from changing the images.
        return torch.cat([model(batch.to(device, copy=True)).to(images.device) for batch in images.split(_BATCH)])


def accuracy(model: nn.Module, split: Split) -> float:
    batches = torch.arange(len(split)).split(10 * _BATCH)
    predictions = torch.cat([logits_of(model, split.images(batch)).argmax(1) for batch in batches])
    return int((predictions == split.labels).sum()) / len(split)


def require_classifier(model: nn.Module, images: Tensor, classes: int | None = None) -> Tensor:
    """Refuse a model that does not map these images to logits, and return the logits."""
    try:
        logits = logits_of(model, images)
    except AttributeError as error:
        raise InputError(f"the model must return one tensor of logits: {first_line(error)}") from error
    except (RuntimeError, ValueError, IndexError) as error:
        shape = tuple(images.shape[1:])
        raise InputError(f"the model does not fit images of shape {shape}: {first_line(error)}") from error
    require(
        logits.ndim == 2 and len(logits) == len(images) and logits.shape[1] > 1,
        f"the model must return (images, classes) logits, got {tuple(logits.shape)} for {len(images)} images",
    )
    require(
        classes in (None, logits.shape[1]),
        f"the model has {logits.shape[1]} outputs, but the data has {classes} classes; if it is a base, choose a top",
    )
    require(logits.is_floating_point() and logits.isfinite().all(), "the model's outputs are not finite numbers")
    are_probabilities = (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all()
    require(not are_probabilities, "the model returns probabilities, not logits: remove its final softmax")
    return logits
