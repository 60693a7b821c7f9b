"""What a training minimises: the options of `objective=`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tropbench.attacks.pgd import worst_case
from tropbench.data import Split
from tropbench.errors import require_positive, require_range
from tropbench.models.inference import as_logits, device_of
from tropbench.settings import Choice, Radius
from tropbench.threat.norms import NormName, norm_named

Network = Callable[[bool], nn.Module]
"""Gives the model in training mode, or in evaluation mode."""

_VALIDATION_STEPS, _VALIDATION_BATCH = 20, 250


@dataclass(frozen=True)
class Objective(Choice):
    def loss(self, network: Network, images: Tensor, labels: Tensor, done: float) -> Tensor:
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

    def loss(self, network: Network, images: Tensor, labels: Tensor, done: float) -> Tensor:
        return F.cross_entropy(_logits(network(True), images), labels)


@dataclass(frozen=True)
class PgdTraining(Objective):
    """The cross-entropy at the worst images that PGD finds (Madry et al., 2018)."""

    name = "pgd"
    norm: NormName = "linf"
    eps: Radius = 0.3
    steps: int = 7
    ramp: float = 0.4
    """The radius grows from 0 to `eps` over this share of the epochs."""
    validation: int = 1000
    """How many of the validation images are attacked after each epoch."""

    def __post_init__(self) -> None:
        norm_named(self.norm)
        require_positive("eps", self.eps)
        require_range("steps", self.steps, 1, 1000)
        require_range("ramp", self.ramp, 0, 1)
        require_range("validation", self.validation, 1)

    def loss(self, network: Network, images: Tensor, labels: Tensor, done: float) -> Tensor:
        worst = self._worst(network(False), images, partial(F.cross_entropy, target=labels, reduction="sum"), done)
        return F.cross_entropy(_logits(network(True), worst), labels)

    def robust_accuracy(self, model: nn.Module, validation: Split) -> float:
        standing, device = [], device_of(model)
        for rows in torch.arange(min(self.validation, len(validation))).split(_VALIDATION_BATCH):
            images, labels = validation.images(rows).to(device), validation.labels[rows].to(device)
            loss = partial(F.cross_entropy, target=labels, reduction="sum")
            worst = self._worst(model, images, loss, 1, max(self.steps, _VALIDATION_STEPS))
            with torch.no_grad():
                standing.append(
                    (_logits(model, images).argmax(1) == labels) & (_logits(model, worst).argmax(1) == labels)
                )
        return int(torch.cat(standing).sum()) / sum(map(len, standing))

    def is_settled(self, done: float) -> bool:
        return done >= self.ramp

    def _worst(
        self, model: nn.Module, images: Tensor, loss: Callable[[Tensor], Tensor], done: float, steps: int = 0
    ) -> Tensor:
        eps = self.eps if self.is_settled(done) else self.eps * done / self.ramp
        return worst_case(
            lambda points: loss(_logits(model, points)), images, norm_named(self.norm), eps, steps or self.steps
        )


@dataclass(frozen=True)
class Trades(PgdTraining):
    """The clean cross-entropy, plus `beta` times the most that the prediction can diverge (Zhang et al., 2019)."""

    name = "trades"
    beta: float = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("beta", self.beta)

    def loss(self, network: Network, images: Tensor, labels: Tensor, done: float) -> Tensor:
        model = network(False)
        with torch.no_grad():
            clean = _logits(model, images)
        worst = self._worst(model, images, partial(_divergence, clean), done)
        clean, attacked = (_logits(network(True), points) for points in (images, worst))
        return F.cross_entropy(clean, labels) + self.beta * _divergence(clean, attacked) / len(images)


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    return F.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="sum", log_target=True)


def _logits(model: nn.Module, images: Tensor) -> Tensor:
    return as_logits(model(images.clone()), len(images))
