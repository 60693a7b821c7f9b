"""The default detector: does what a denoiser takes off an image look aimed at the network?

An attack lines its change up with the network's gradient, and harmless noise does not. So taking the change off costs
the predicted class its margin, and the part taken off resembles the gradient at the denoised image.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tropbench.detectors.base import Batch, Clean, Detector, State
from tropbench.detectors.denoiser import denoised, with_mixed_noise
from tropbench.errors import require, require_range
from tropbench.threat import Goal
from tropbench.topology import Network

_CLASSES_TRIED, _NEIGHBOURHOOD = 5, 5
_USUAL_NOISE = 0.12
"""The usual values of the signals are those of the clean images, and of copies with up to this much noise."""
_TINY = 1e-12


@dataclass(frozen=True)
class DenoisedMargin(Detector):
    """A baseline: the margin that the predicted class loses when the image is denoised."""

    name = "denoised_margin"
    needs_graphs = False
    steps: int = 1000
    """Of the denoiser's training."""

    def __post_init__(self) -> None:
        require_range("steps", self.steps, 1, 10**6)

    def fit(self, clean: Clean) -> State:
        require(clean.images.ndim == 4, f"{self.name} needs images of shape (channels, height, width)")
        return clean.denoiser(self.steps)

    @torch.no_grad()
    def score(self, state: State, batch: Batch) -> np.ndarray:
        return self.differentiable_score(state, batch.network, batch.images).numpy()

    def differentiable_score(self, state: State, network: Network, images: Tensor) -> Tensor:
        before, after = _margins(network.logits(images), network.logits(denoised(state, images)))
        return before - after


@dataclass(frozen=True)
class Denoising(DenoisedMargin):
    """A sum of surprises, each minus the logarithm of a modelled tail probability."""

    name = "denoising"

    @torch.no_grad()
    def fit(self, clean: Clean) -> State:
        state, images = super().fit(clean), clean.images.cpu().float()
        noisy, _ = with_mixed_noise(images, _USUAL_NOISE, torch.Generator().manual_seed(clean.seed))
        parts = torch.cat([images, noisy]).split(clean.network.rows)
        state = state | {"faint": np.array(0.01 * images[0].numel() ** 0.5, np.float32)}
        signals = torch.cat([self.signals(state, clean.network, part) for part in parts])
        middle, high = signals.quantile(torch.tensor([0.5, 0.95]), dim=0).numpy()
        return state | {"middle": middle, "spread": high - middle + _TINY}

    def differentiable_score(self, state: State, network: Network, images: Tensor) -> Tensor:
        signals, (middle, spread) = self.signals(state, network, images), (state["middle"], state["spread"])
        # Logistic tails, with 5% beyond the usual 95th percentile.
        surprises = F.softplus(np.log(19) * (signals - torch.from_numpy(middle)) / torch.from_numpy(spread))
        near_a_tie = (1 / (signals[:, 0] / (middle[0] + _TINY) + 1e-4)).log1p()
        return near_a_tie + surprises[:, 1:].sum(1)

    def signals(self, state: State, network: Network, images: Tensor) -> Tensor:
        """(images, signals): the margin, and then those that are high for an attack."""
        restored = denoised(state, images)
        removed = images - restored
        before, after = _margins(network.logits(images), network.logits(restored))
        # Louder noise moves a margin more, though by chance and either way.
        drop = (before - after) / (removed.flatten(1).norm(dim=1) + float(state["faint"])).sqrt()
        return torch.stack([before, drop, _alignment(network, restored.detach(), removed)], 1)


def _margins(logits: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Of the class that `logits` predict, in both."""
    goal = Goal(logits.argmax(1), False, logits.new_zeros(len(logits)))
    return goal.margin(logits), goal.margin(others)


def _alignment(network: Network, restored: Tensor, removed: Tensor) -> Tensor:
    """The cosine between the removed part and a one-step attack on one of the restored image's likely classes."""
    with torch.inference_mode(False), torch.enable_grad():
        logits = network.logits(points := restored.clone().requires_grad_())
        attacks: list[Tensor] = []
        for classes in logits.topk(min(_CLASSES_TRIED, logits.shape[1])).indices.T:
            own, others = Goal(classes, False, classes).own_and_others(logits)
            attacks += torch.autograd.grad((others.logsumexp(1) - own).sum(), points, retain_graph=True)
    # Noise on a black ground only ever brightens it, which is no sign of an aim.
    detail = removed - F.avg_pool2d(removed, _NEIGHBOURHOOD, 1, _NEIGHBOURHOOD // 2, count_include_pad=False)
    return F.cosine_similarity(torch.stack(attacks).sign().flatten(2), detail.flatten(1), 2).amax(0)
