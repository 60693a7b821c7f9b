"""What a training minimises: the options of `objective=`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tropbench.attacks.pgd import worst_case
from tropbench.certify import network as bounds
from tropbench.data import Split
from tropbench.errors import require, require_positive, require_range
from tropbench.execution.devices import Number
from tropbench.models.inference import as_logits, device_of, frozen
from tropbench.settings import Choice, Radius
from tropbench.threat.norms import NormName, norm_named

Network = Callable[[bool], nn.Module]
"""Gives the model in training mode, or in evaluation mode."""

_VALIDATION_STEPS, _VALIDATION_BATCH = 20, 250
_GUESSING_LOSS = 2.0


@dataclass(frozen=True)
class Objective(Choice):
    needs_graph: ClassVar[bool] = False
    """Whether `network` must give the model's graph, without faster kernels."""
    measure: ClassVar[str] = ""
    """What `robust_accuracy` is, in words."""

    def loss(self, network: Network, images: Tensor, labels: Tensor, done: Number) -> Tensor:
        """`done` is the share of `train.epochs` that lies behind."""
        raise NotImplementedError

    def robust_accuracy(self, model: nn.Module, validation: Split) -> float | None:
        """If there is one, it chooses the best epoch."""
        return None

    def is_settled(self, done: float) -> bool:
        """Whether the loss no longer changes, so that a plateau means something."""
        return True


@dataclass(frozen=True)
class Standard(Objective):
    name = "standard"

    def loss(self, network: Network, images: Tensor, labels: Tensor, done: Number) -> Tensor:
        return F.cross_entropy(_logits(network(True), images), labels)


@dataclass(frozen=True)
class _WithinRadius(Objective):
    norm: NormName = "linf"
    eps: Radius = 0.3
    ramp: float = 0.4
    """The radius grows from 0 to `eps` over this share of the epochs."""
    validation: int = 1000
    """How many of the validation images are tried at that radius after each epoch."""

    def __post_init__(self) -> None:
        norm_named(self.norm)
        require_positive("eps", self.eps)
        require_range("ramp", self.ramp, 0, 1)
        require_range("validation", self.validation, 1)

    def standing(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def robust_accuracy(self, model: nn.Module, validation: Split) -> float:
        batches, device = torch.arange(min(self.validation, len(validation))).split(_VALIDATION_BATCH), device_of(model)
        found = [
            self.standing(model, validation.images(rows).to(device), validation.labels[rows].to(device))
            for rows in batches
        ]
        return int(torch.cat(found).sum()) / sum(map(len, found))

    def is_settled(self, done: float) -> bool:
        return done >= self.ramp

    def grown(self, done: Number) -> Number:
        share = done / self.ramp if self.ramp else 1
        return share.clamp(max=1) if isinstance(share, Tensor) else min(share, 1)


@dataclass(frozen=True)
class PgdTraining(_WithinRadius):
    """The cross-entropy at the worst images that PGD finds (Madry et al., 2018)."""

    name = "pgd"
    measure = "under PGD"
    steps: int = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("steps", self.steps, 1, 1000)

    def loss(self, network: Network, images: Tensor, labels: Tensor, done: Number) -> Tensor:
        worst = self._worst(network(False), images, partial(F.cross_entropy, target=labels, reduction="sum"), done)
        return F.cross_entropy(_logits(network(True), worst), labels)

    def standing(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        loss = partial(F.cross_entropy, target=labels, reduction="sum")
        worst = self._worst(model, images, loss, 1, max(self.steps, _VALIDATION_STEPS))
        with torch.no_grad():
            return (_logits(model, images).argmax(1) == labels) & (_logits(model, worst).argmax(1) == labels)

    def _worst(
        self, model: nn.Module, images: Tensor, loss: Callable[[Tensor], Tensor], done: Number, steps: int = 0
    ) -> Tensor:
        norm, eps = norm_named(self.norm), self.eps * self.grown(done)
        with frozen(model):
            return worst_case(lambda points: loss(_logits(model, points)), images, norm, eps, steps or self.steps)


@dataclass(frozen=True)
class Trades(PgdTraining):
    """The clean cross-entropy, plus `beta` times the most that the prediction can diverge (Zhang et al., 2019)."""

    name = "trades"
    beta: float = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("beta", self.beta)

    def loss(self, network: Network, images: Tensor, labels: Tensor, done: Number) -> Tensor:
        model = network(False)
        with torch.no_grad():
            clean = _logits(model, images)
        worst = self._worst(model, images, partial(_divergence, clean), done)
        clean, attacked = (_logits(network(True), points) for points in (images, worst))
        return F.cross_entropy(clean, labels) + self.beta * _divergence(clean, attacked) / len(images)


@dataclass(frozen=True)
class IntervalTraining(_WithinRadius):
    """The cross-entropy of the worst logits that intervals allow (Gowal et al., 2018)."""

    name = "interval"
    needs_graph = True
    measure = "proved by intervals"
    ramp: float = 0.2
    beyond: float = 0.15
    """The training radius exceeds `eps` by this share."""
    sparsity: float = 1e-5
    """The price of the weights' absolute values, which are what widens an interval."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.norm == "linf", f"norm must be linf with objective=interval, got {self.norm}: intervals are boxes")
        require_range("beyond", self.beyond, 0)
        require_range("sparsity", self.sparsity, 0)

    def loss(self, network: Network, images: Tensor, labels: Tensor, done: Number) -> Tensor:
        own, grown = bounds.Network.around(graph := network(True), images), self.grown(done)
        box = own.feature_box((1 + self.beyond) * self.eps * grown**2)
        temperature = own.top.steepness()
        worst = F.cross_entropy(-own.top.leads_to_train_on(box, labels) / temperature, labels)
        # While intervals are wide their loss is huge, and the quickest way down is to switch the network off.
        worst = worst / (worst.detach() / _GUESSING_LOSS).clamp(min=1)
        weights = [weight for weight in graph.parameters() if weight.ndim > 1 and weight is not own.top.weight]
        blend = worst.lerp(F.cross_entropy(own.top.centre / temperature, labels), 1 - grown)
        return blend + self.sparsity * sum(weight.abs().sum() for weight in weights)

    @torch.no_grad()
    def standing(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return bounds.Network.around(model, images).least_leads(self.eps, labels) > 0


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    return F.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="sum", log_target=True)


def _logits(model: nn.Module, images: Tensor) -> Tensor:
    return as_logits(model(images.clone()), len(images))
