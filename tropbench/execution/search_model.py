"""A classifier as a search runs it: with faster kernels, in passes that fit the processor, and with soft ReLUs."""

import copy
import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tropbench.errors import InputError, first_line
from tropbench.execution.devices import Number, half_precision, rows_per_pass
from tropbench.execution.rewrites import with_kernels
from tropbench.models.classifier import Classifier, Outputs
from tropbench.models.inference import frozen_copy, unfit_as_bad_input

_RELUS = (F.relu, torch.relu, Tensor.relu)
_IN_PLACE_RELUS = (torch.relu_, Tensor.relu_)
_SHALLOW_RELUS = 6
_WORTH_HALVING = 2**16
"""Bytes of activations for each image. Below this, a step's time goes elsewhere."""


class SearchModel:
    """Prepared once, and then called from any thread, on rows of flattened images."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.centres, self.scale = classifier, classifier.centres, classifier.scale
        self.shape = classifier.probe.shape[1:]
        *channels, height, width = 1, 1, *self.shape
        self.planes = math.prod(channels), height, width
        """The shape as channels, height and width, whatever its number of axes."""
        self._threads = threading.local()
        with torch.no_grad(), _Survey(len(classifier.probe)) as survey:
            self.classes = classifier(classifier.probe).logits.shape[1]
        # The errors of soft gradients multiply from layer to layer, and in a deep network would mislead.
        self._softness_share = min(1, _SHALLOW_RELUS / survey.relus) ** 2 if survey.relus else 0
        weights = sum(weight.nbytes for weight in classifier.module.parameters())
        self._bytes_each = survey.nbytes() // len(classifier.probe)
        self.rows = rows_per_pass(self._bytes_each, weights, classifier.probe.device)
        # A processor's attention is three times as slow in half precision, while its convolutions gain.
        self._gains_by_halving = survey.convolutions > survey.dense_layers
        self._half: torch.dtype | None = None
        self._rewritten = with_kernels(classifier.module, classifier.probe, is_frozen=True)

    def __call__(self, points: Tensor, softness: Number | None = None) -> Outputs:
        """`softness` lets gradients through ReLUs that are nearly active. The outputs stay exact."""
        with ExitStack() as modes:
            if softness is not None and self._softness_share:
                modes.enter_context(_SoftRelus(softness * self._softness_share))
            if self._half:
                modes.enter_context(torch.autocast(points.device.type, self._half, cache_enabled=False))
            outputs = self.classifier(points.view(-1, *self.shape), self._rewritten or self._own_copy())
        return Outputs(outputs.logits, outputs.features.to(outputs.logits.dtype))

    @cached_property
    def rough(self) -> SearchModel | None:
        """The same in half precision, if that runs and should be quicker."""
        twin, probe = copy.copy(self), self.classifier.probe
        twin._half = half_precision(probe.device)
        is_worth_it = self._gains_by_halving and self._bytes_each >= _WORTH_HALVING
        if twin._half and probe.dtype == torch.float32 and is_worth_it:
            with suppress(InputError), unfit_as_bad_input(probe):
                twin.slopes(probe[:2])
                return twin
        return None

    def use_fewer_rows(self, images: int) -> None:
        """After a search of so many images ran out of memory."""
        self.rows = max(1, min(self.rows, images) // 2)
        vars(self).pop("rough", None)

    @torch.enable_grad()
    def slopes(self, images: Tensor) -> Tensor:
        """The gradient of the gap between each image's two largest logits, flattened, or 0 where it is not finite."""
        found = []
        for points in images.flatten(1).split(self.rows):
            points = points.detach().requires_grad_()
            try:
                leaders = self(points).logits.topk(2).values
                (gradient,) = torch.autograd.grad((leaders[:, 0] - leaders[:, 1]).sum(), points)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise InputError(f"the model has no gradient with respect to its input: {first_line(error)}") from error
            found.append(gradient.nan_to_num(0, 0, 0))
        return torch.cat(found)

    def _own_copy(self) -> nn.Module:
        """A model may keep its activations in attributes, which threads must not share."""
        if not hasattr(self._threads, "module"):
            self._threads.module = frozen_copy(self.classifier.module)
        return self._threads.module


class _Survey(TorchFunctionMode):
    """Watches one pass. It sees functions, so how the model's layers are written plays no part."""

    def __init__(self, images: int) -> None:
        super().__init__()
        self.images, self.relus, self.convolutions, self.dense_layers = images, 0, 0, 0
        self.activations: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        self.convolutions += func is F.conv2d
        self.dense_layers += func in (F.linear, F.multi_head_attention_forward)
        if func in (*_RELUS, *_IN_PLACE_RELUS):
            self.relus += 1
        elif isinstance(output, Tensor) and output.layout == torch.strided and output.shape[:1] == (self.images,):
            self.activations.append(output)
        return output

    def nbytes(self) -> int:
        return sum({each.untyped_storage().data_ptr(): each.nbytes for each in self.activations}.values())


class _SoftRelus(TorchFunctionMode):
    """Gives each ReLU a sigmoid for its derivative, as wide as `softness` times the spread of its inputs."""

    def __init__(self, softness: Number) -> None:
        super().__init__()
        self.softness = softness

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        x = (args or [kwargs.get("input")])[0] if func in _RELUS or func in _IN_PLACE_RELUS else None
        if x is None or not x.requires_grad or x.ndim < 2 or x[0].numel() < 2:
            return func(*args, **kwargs)
        fixed = x.detach()
        spread = torch.linalg.vector_norm(fixed, dim=tuple(range(1, x.ndim)), keepdim=True) / x[0].numel() ** 0.5
        width = (self.softness / 2 * spread).to(x.dtype).clamp(min=torch.finfo(x.dtype).tiny)
        gate = (fixed / width).sigmoid_()
        return _GatedRelu.apply(x, gate, func in _IN_PLACE_RELUS or kwargs.get("inplace", False))


class _GatedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, in_place: bool) -> Tensor:
        ctx.save_for_backward(gate)
        if in_place:
            ctx.mark_dirty(x)
        return x.relu_() if in_place else x.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None
