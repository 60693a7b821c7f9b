"""The attacked model as a search sees it: a frozen copy that also shows a tropical layer's features."""

import copy
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tropbench.errors import InputError, first_line
from tropbench.models import TropicalLayer
from tropbench.models.shortcuts import with_shortcuts

_MOST_ROWS = 256
_CPU_CACHE_BYTES = 24 * 2**20
_GPU_BYTES = 2**30


@dataclass(frozen=True)
class Outputs:
    logits: Tensor
    features: Tensor
    """The input of the final tropical layer. Without one, the logits again."""


class Network:
    """One thread's own view of a model. It shares the weights, and changes nothing in the model."""

    def __init__(self, model: nn.Module, like: Tensor) -> None:
        """`like` is a batch of images, of which only the shape, type and device count."""
        self.shape = like.shape[1:]
        self._model = _frozen_copy(model)
        self._seen: tuple[Tensor, Tensor] | None = None
        # Fixed images, so that what is learnt here is the same for every batch.
        probe = torch.rand(4, *self.shape, generator=torch.Generator().manual_seed(0)).to(like)
        self.rows = self._rows_per_pass(probe)
        self.centres: Tensor | None = None
        """The final tropical layer's weights, if the model ends in one."""
        self.scale = 1.0
        """Logits per unit of tropical distance."""
        self._find_tropical_layer(probe)
        if like.ndim == 4:
            self._model = with_shortcuts(self._model)
        self._relus = _replace_relus(self._model)

    def soften_relus(self, softness: float) -> None:
        """Let gradients through ReLUs that are nearly active. The outputs stay exact."""
        for relu in self._relus:
            relu.softness = softness

    def __call__(self, points: Tensor) -> Outputs:
        # The copy keeps a model that normalises in place from changing the points.
        logits = self._model(points.view(-1, *self.shape).clone())
        return Outputs(logits, self._seen[0] if self._seen and self.centres is not None else logits)

    def has_slope(self, images: Tensor) -> Tensor:
        """Whether the gap between each image's two largest logits has a finite gradient that is not zero."""
        found = []
        for points in images.flatten(1).split(self.rows):
            points = points.detach().requires_grad_()
            try:
                leaders = self(points).logits.topk(2).values
                (gradient,) = torch.autograd.grad((leaders[:, 0] - leaders[:, 1]).sum(), points)
            except RuntimeError as error:
                raise InputError(f"the model has no gradient with respect to its input: {first_line(error)}") from error
            found.append(gradient.nan_to_num(0, 0, 0).any(1))
        return torch.cat(found)

    def _rows_per_pass(self, probe: Tensor) -> int:
        """As many images as keep the activations in the processor's cache, or in a GPU's memory."""
        sizes = [probe.nbytes]
        leaves = [layer for layer in self._model.modules() if _is_hookable_leaf(layer)]
        hooks = [
            layer.register_forward_hook(lambda _, __, output: sizes.append(getattr(output, "nbytes", 0)))
            for layer in leaves
        ]
        self._model(probe.clone())
        for hook in hooks:
            hook.remove()
        each = sum(sizes) // len(probe)
        return max(1, min(_MOST_ROWS, _CPU_CACHE_BYTES // each) if probe.is_cpu else _GPU_BYTES // each)

    def _find_tropical_layer(self, probe: Tensor) -> None:
        """A tropical layer is final if the logits are its outputs, up to a positive factor and a shift."""
        layers = [layer for layer in self._model.modules() if isinstance(layer, TropicalLayer)]
        if not layers:
            return
        layers[-1].register_forward_hook(self._remember)
        logits = self._model(probe.clone())
        if not self._seen or self._seen[1].shape != logits.shape:
            return
        gaps, own_gaps = (values - values.mean(1, keepdim=True) for values in (logits, self._seen[1]))
        scale = float(gaps.norm() / own_gaps.norm())
        if (gaps - scale * own_gaps).norm() < 1e-2 * gaps.norm():
            self.centres, self.scale = layers[-1].weight, scale

    def _remember(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self._seen = (inputs[0], output)


class _SoftRelu(nn.Module):
    """A ReLU with a sigmoid for its derivative, as wide as `softness` times the spread of the image's activations."""

    softness = 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.softness and x.requires_grad and x[0].numel() > 1):
            return x.relu()
        fixed = x.detach()
        width = (self.softness / 2 * fixed.square().mean(tuple(range(1, x.ndim)), keepdim=True).sqrt()).clamp(min=1e-30)
        return torch.addcmul(fixed.relu(), x - fixed, (fixed / width).sigmoid_())


def _replace_relus(model: nn.Module) -> list[_SoftRelu]:
    """A ReLU that works in place may be called for that effect, unless it stands in a Sequential."""
    relus = []
    for parent in list(model.modules()):
        for name, layer in list(parent._modules.items()):
            if (
                type(layer) is nn.ReLU
                and not layer._forward_hooks
                and (not layer.inplace or type(parent) is nn.Sequential)
            ):
                relus.append(_SoftRelu())
                setattr(parent, name, relus[-1])
    return relus


def _is_hookable_leaf(layer: nn.Module) -> bool:
    return not any(True for _ in layer.children()) and not isinstance(layer, torch.jit.ScriptModule)


def _frozen_copy(model: nn.Module) -> nn.Module:
    # Activations that a model keeps from its last pass cannot be deep-copied, so they are shared too.
    kept = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    shared: dict[int, Any] = {id(tensor): tensor.detach() for tensor in chain(model.buffers(), kept)}
    shared |= {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, shared).eval()
