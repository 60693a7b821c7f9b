"""The one reading of a user's model: its logits, its final tropical layer if it has one, and its graph."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from tropbench.models.graph import trace
from tropbench.models.inference import as_logits, frozen_copy, probe_images
from tropbench.models.tops import TropicalLayer, tropical_distance


@dataclass(frozen=True)
class Outputs:
    logits: Tensor
    features: Tensor
    """The input of the final tropical layer. Without one, the logits again."""


class Classifier:
    """A frozen copy of a model, read for images of the shape, type and device of `like`. The model is not changed."""

    def __init__(self, model: nn.Module, like: Tensor) -> None:
        self.module, self._unwatched = frozen_copy(model), frozen_copy(model)
        # Fixed images, so that what is learnt here is the same for every batch.
        self.probe = probe_images(like.shape[1:]).to(like)
        self.centres: Tensor | None = None
        """The final tropical layer's weights, if the model ends in one."""
        self.scale = 1.0
        """Logits per unit of tropical distance."""
        self._seen = threading.local()
        for layer in reversed(list(self.module.modules())):
            if self.centres is None and isinstance(layer, TropicalLayer):
                self._try_as_final(layer)

    def __call__(self, images: Tensor, module: nn.Module | None = None) -> Outputs:
        """`module` may be a copy of `self.module`, or a rewriting of its graph."""
        # The copy keeps a model that normalises in place from changing the images.
        logits = as_logits((self.module if module is None else module)(images.clone()), len(images))
        return Outputs(logits, vars(self._seen).pop("features", logits))

    def graph(self) -> fx.GraphModule:
        """A new graph, to read or to rewrite. A model that cannot be traced is refused with the layer named."""
        return trace(self._unwatched)

    def _try_as_final(self, layer: TropicalLayer) -> None:
        """It is final if the logits are minus its tropical distances, up to a positive factor and a shift."""
        seen = self._seen

        def remember(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.features = (*args, *kwargs.values())[0]

        hook = layer.register_forward_pre_hook(remember, with_kwargs=True)
        with torch.no_grad():
            outputs = self(self.probe)
        logits, weight = outputs.logits.double(), layer.weight.detach()
        if (*outputs.features.shape, logits.shape[-1]) == (len(logits), *weight.shape[::-1]):
            own = -tropical_distance(outputs.features[:, None], weight).double()
            gaps, own_gaps = (values - values.mean(1, keepdim=True) for values in (logits, own))
            scale = float(gaps.norm() / own_gaps.norm())
            if (gaps - scale * own_gaps).norm() < 1e-4 * gaps.norm() + 1e-6 * logits.norm():
                self.centres, self.scale = weight, scale
                return
        hook.remove()
