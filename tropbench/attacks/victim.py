"""The model under attack, checked and prepared once for any number of attacks."""

import math
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropbench.data.dataset import digest_of
from tropbench.errors import InputError, first_line, require
from tropbench.execution.precision import rounding_allowance, strict_float32
from tropbench.execution.search_model import SearchModel
from tropbench.models import Classifier, logits_of
from tropbench.models.adapters import as_module, dtype_of, with_one_output
from tropbench.models.inference import (
    as_logits,
    device_of,
    evaluating,
    frozen_copy,
    random_state,
    require_classifier,
    seeded,
)
from tropbench.store import code_digests, key

IS_RANDOM = "the model is random: the same images gave other logits. Look for dropout or noise that eval() leaves on"
DEPENDS_ON_BATCH = (
    "an image's logits depend on the rest of its batch. Look for batch normalisation without running statistics, "
    "or scaling by the batch's own"
)

_ROUNDING = 1e-3
"""A logit that moves by more than this share of the logits' spread was not moved by rounding."""
_REPEATS = 64
_LARGE = 2**14
"""On images of so many pixels a pass is dear, and the checks make do with two."""
_USABLE_SPREADS = (1e-10, 1e10)
"""Beyond these, squares of gradients leave the range of float32."""


class Victim:
    """Refuses a model on which no success would hold. `images` are some of those that it will be attacked on."""

    @torch.inference_mode(False)
    @strict_float32()
    def __init__(self, model: Any, images: Tensor, labels: Any = None) -> None:
        """`labels` tell which output is the logits, if there are several."""
        model = as_module(model)
        self.device, self.dtype = device_of(model, images.device), dtype_of(model)
        images = images[: 8 if images[0].numel() < _LARGE else 2].to(self.device, self.dtype, copy=True)
        # At least two, since a model that leans on its batch may not run on one.
        images = images.repeat_interleave(2, 0) if len(images) == 1 else images
        with seeded(0, self.device):
            model = with_one_output(model, images, partial(_agreement, labels), "wrap it in a function that picks one")
        self.model = model
        with evaluating(model), seeded(0, self.device):
            logits = require_classifier(model, images)
            self.classifier = Classifier(model, images)
            self._require_steady(images, logits)
            self.network = SearchModel(self.classifier)
            self.noise = self._measure_noise()
            """How far another batch size, other kernels or another processor may move a gap between two logits."""
        spread = float(_spread(logits).max())
        require(
            not spread or _USABLE_SPREADS[0] < spread < _USABLE_SPREADS[1],
            f"the model's logits differ by about {spread:.0e}, which float32 cannot differentiate: rescale them",
        )
        require(
            not spread or float(self.allowance(logits).min()) < 0.05 * spread,
            "rounding blurs the model's logits too much to tell which leads: look for half precision or a large offset",
        )

    @classmethod
    def of(cls, model: Any, images: Tensor, labels: Any = None) -> Victim:
        return model if isinstance(model, Victim) else cls(model, images, labels)

    @strict_float32()
    def logits(self, images: Tensor, batch: int = 100) -> Tensor:
        """Of the user's own model, not of the copy that is searched."""
        return logits_of(self.model, images, batch)

    def allowance(self, logits: Tensor) -> Tensor:
        """Per image, by how much a success must clear the boundary to hold in any arithmetic."""
        return rounding_allowance(logits).clamp(min=self.noise)

    def has_gradients(self, images: Tensor) -> bool:
        # A few images can lie on flat spots of a sound model, so points between them and noise are tried too.
        noise = torch.rand(32, *images.shape[1:], generator=torch.Generator().manual_seed(0)).to(images)
        tried = (images[:8], noise.lerp(images[0], 0.5), noise.round())
        return any(self.network.slopes(points.to(self.device)).any() for points in tried)

    @cached_property
    def key(self) -> str:
        """Changes with the model's tensors, and with the user's files that define its layers."""
        tensors = digest_of(*chain(self.model.parameters(), self.model.buffers()))
        return key(tensors, code_digests({type(layer).__module__ for layer in self.model.modules()}))

    @cached_property
    def slopes(self) -> Tensor:
        """A sample of the gradients at the probe, which can change while all logits stay."""
        slopes = self.network.slopes(self.classifier.probe)
        return slopes[:, :: 1 + slopes.shape[1] // 64]

    def _require_steady(self, images: Tensor, logits: Tensor) -> None:
        def is_same(found: Tensor) -> bool:
            return not ((found - logits[: len(found)]).abs() > tolerance).any()

        tolerance = _ROUNDING * _spread(logits).max() + 10 * rounding_allowance(logits).max()
        # Randomness that strikes only now and then still draws its numbers at every pass.
        before = random_state()
        require(is_same(self.logits(images)), IS_RANDOM)
        repeats = _REPEATS * (random_state() != before)
        require(all(is_same(self.logits(images)) for _ in range(repeats)), IS_RANDOM)
        probe = self.classifier.probe
        dim = 0.1 + probe[3:] / 2
        beside_dim, beside_bright = (self.logits(torch.cat([dim, mates]))[0] for mates in (dim.flip(-1), probe))
        require(not ((beside_dim - beside_bright).abs() > tolerance).any(), DEPENDS_ON_BATCH)
        require(is_same(self.logits(torch.cat([images, probe]))[: len(images)]), DEPENDS_ON_BATCH)
        try:
            alone = self.logits(images[:1])
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"the model fails on a batch of one image: {first_line(error)}") from error
        require(is_same(alone), DEPENDS_ON_BATCH)

    @torch.no_grad()
    def _measure_noise(self) -> float:
        """Against other batches, other kernels, double precision, and pixels moved by their last bits."""
        probe = 0.01 + 0.98 * self.classifier.probe
        usual, nudge = self.logits(probe), 2 * torch.finfo(probe.dtype).eps * probe * (probe.flip(0) - 0.5).sign()
        others = [self.logits(probe, 1), self.network(probe.flatten(1)).logits]
        others.append((self.logits(probe + nudge) + self.logits(probe - nudge)) / 2)
        with suppress(RuntimeError, TypeError):  # Not every model, and not every device, has double precision.
            others.append(logits_of(frozen_copy(self.model).double(), probe.double()).to(usual))
        leading = usual >= usual.median(1, keepdim=True).values
        noise = 4 * float((torch.stack(others) - usual).where(leading, 0).nan_to_num(0, 0, 0).abs().max())
        # A power of 4, so that the number of threads, which moves the measure a little, seldom moves the allowance.
        return 4.0 ** math.ceil(math.log(noise, 4)) if noise > float(rounding_allowance(usual).max()) else 0.0


def _agreement(labels: Any, rows: Tensor) -> float:
    if labels is None:
        return 0
    given = np.resize(labels.cpu() if isinstance(labels, Tensor) else labels, len(rows))
    return float((as_logits(rows, len(rows)).argmax(1).cpu().numpy() == given).sum())


def _spread(logits: Tensor) -> Tensor:
    return logits.amax(1) - logits.median(1).values
