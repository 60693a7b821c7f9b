"""Running a model without changing it."""

import copy
import math
import pickle
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tropbench.data import Split
from tropbench.errors import InputError, first_line, require

_BATCH, _PIXELS_PER_BATCH, _ON_A_GPU = 100, 2**20, 11
_GLOBAL_GENERATORS = threading.RLock()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """A hand-written backward pass cannot tell that only the input's gradient is wanted."""
    learning = [weight.requires_grad_(False) for weight in model.parameters() if weight.requires_grad]
    try:
        yield
    finally:
        for weight in learning:
            weight.requires_grad_()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, which a user's model may draw from, and afterwards put them back."""
    devices = [device] if device and device.type != "cpu" else []
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"):
        pythons, numpys = random.getstate(), np.random.get_state()
        (torch if devices else torch.default_generator).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)


def random_state() -> bytes:
    """Changes whenever a number is drawn from one of the global generators."""
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    torchs = [state.numpy() for state in (torch.get_rng_state(), *gpus)]
    return pickle.dumps((torchs, random.getstate(), np.random.get_state()))


def set_training(model: nn.Module, mode: bool) -> nn.Module:
    """A part whose weights are all frozen stays in evaluation mode, so that its batch statistics are frozen too."""
    model.train(mode)
    for part in model.modules():
        if (weights := list(part.parameters())) and not any(weight.requires_grad for weight in weights):
            part.eval()
    return model


def device_of(model: nn.Module, default: torch.device | str = "cpu") -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device(default))


def frozen_copy(model: nn.Module) -> nn.Module:
    """In evaluation mode. It shares the weights, and computes no gradients for them."""
    own: dict[int, Any] = {id(buffer): buffer.detach().clone() for buffer in model.buffers()}
    own |= {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    return sharing_copy(model, own).eval()


def sharing_copy(model: nn.Module, replaced: Mapping[int, Tensor] | None = None) -> nn.Module:
    """New modules around the same tensors, apart from those replaced by their `id`."""
    # Activations that a model keeps from its last pass cannot be deep-copied, so they are shared too.
    kept = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    shared: dict[int, Any] = {id(tensor): tensor.detach() for tensor in kept}
    shared |= {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())} | dict(replaced or {})
    try:
        return copy.deepcopy(model, shared)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"the model must allow copy.deepcopy: {first_line(error)}") from error


def rows_in(output: Any, count: int) -> dict[int | str, Tensor]:
    """The entries of a tuple, a mapping or an object that may be logits. One that is named so is the only one."""
    named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    if isinstance(logits := named.get("logits", getattr(output, "logits", None)), Tensor):
        return {"logits": logits}
    entries = enumerate(output) if isinstance(output, tuple | list) else named.items()
    tensors = {entry: value for entry, value in entries if isinstance(value, Tensor) and value.is_floating_point()}
    return {entry: value for entry, value in tensors.items() if value.ndim in (1, 2) and len(value) == count}


def as_logits(output: Any, count: int) -> Tensor:
    """What a model returned for `count` images, as rows of at least two logits in at least single precision."""
    if not isinstance(output, Tensor):
        found = rows_in(output, count)
        require(len(found) == 1, f"the model must return one tensor of logits, not a {type(output).__name__}")
        (output,) = found.values()
    if output.numel() == count and output.ndim < 3:  # One logit stands for two classes.
        output = F.pad(output.reshape(count, 1), (1, 0))
    elif count == output.ndim == 1:  # A final squeeze() drops the axis of a single image.
        output = output[None]
    return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output


@contextmanager
def unfit_as_bad_input(images: Tensor) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError, LookupError, AttributeError, TypeError, AssertionError) as error:
        shape = tuple(images.shape[1:])
        raise InputError(f"the model does not fit images of shape {shape}: {first_line(error)}") from error


@torch.no_grad()
def logits_of(model: nn.Module, images: Tensor, batch: int = _BATCH) -> Tensor:
    """The model's outputs in evaluation mode, on the images' device."""
    device = device_of(model, images.device)
    batch = max(1, min(batch, _PIXELS_PER_BATCH // math.prod(images.shape[1:])))
    batch *= _ON_A_GPU if device.type != "cpu" and batch > 1 else 1
    with evaluating(model):
        # The copy keeps a model that normalises in place from changing the images.
        parts = [as_logits(model(part.to(device, copy=True)), len(part)) for part in images.split(batch)]
    return torch.cat(parts).to(images.device)


def accuracy(model: nn.Module, split: Split) -> float:
    predictions = torch.cat([logits_of(model, split.images(batch)).argmax(1) for batch in split.batches()])
    return int((predictions == split.labels).sum()) / len(split)


def probe_images(shape: Sequence[int]) -> Tensor:
    """Four fixed images of noise: plain, dark, sparse and faint. A model is known by its answers to them."""
    plain, dark, sparse, faint = torch.rand(4, *shape, generator=torch.Generator().manual_seed(0))
    return torch.stack([plain, dark**3, sparse * (plain < 0.3), 0.3 + 0.2 * faint])


def require_classifier(model: nn.Module, images: Tensor, classes: int | None = None) -> Tensor:
    """Refuse a model that does not map these images to logits, and return the logits."""
    with unfit_as_bad_input(images):
        logits = logits_of(model, images)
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
    if logits.shape[1] == 2 and not logits[:, 0].any() and ((logits >= 0) & (logits <= 1)).all():
        require(not _ends_in_sigmoid(model, images), "the model returns a probability, not a logit: remove its sigmoid")
    return logits


def _ends_in_sigmoid(model: nn.Module, images: Tensor) -> bool:
    """A logit does not stay between 0 and 1 when the input grows a thousandfold either way, unless it saturates."""
    noise = probe_images(images.shape[1:]).to(images)
    outputs = logits_of(model, 1000 * torch.cat([noise, -noise, noise - 0.5]))
    return bool(((outputs >= 0) & (outputs <= 1)).all())
