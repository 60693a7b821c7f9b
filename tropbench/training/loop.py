"""The training loop. Its defaults are the tropical paper's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tropbench.data import Split
from tropbench.errors import require, require_positive, require_range
from tropbench.execution.devices import Number
from tropbench.execution.precision import repeatable
from tropbench.execution.rewrites import with_kernels
from tropbench.models import AsymmetricTropicalLayer, TropicalLayer
from tropbench.models.graph import trace
from tropbench.models.inference import accuracy, device_of, logits_of, probe_images, seeded, set_training
from tropbench.progress import Progress, silent
from tropbench.training.objectives import Objective, Standard

REVISION = 1
"""Raise it when the same settings would train other weights, so that stored checkpoints are trained anew."""
_PLAIN = ("torch.nn.", "torchvision.", "tropbench.")


@dataclass(frozen=True)
class Training:
    epochs: int = 32
    batch_size: int = 64
    rate: float | None = None
    """By default 0.001 for Adam, and 0.02 for SGD."""
    patience: int = 5
    """Epochs without a better validation accuracy before the rate is multiplied by `cut`."""
    cut: float = 0.1
    cuts: int = 3
    """The plateau after this many cuts ends the training."""
    shift: int = 2
    """Each training image moves by up to this many pixels each way, anew in each epoch."""
    keep_best: bool = True
    """End with the weights of the best validation accuracy, not the last ones."""
    validation: float = 1 / 12
    images: int | None = None
    """Use only this many of the training images, validation included."""
    optimiser: Literal["adam", "sgd"] = "adam"
    schedule: Literal["plateau", "cosine"] = "plateau"
    """The rate is cut at each plateau, or falls to 0 along half a cosine."""
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require_range("epochs", self.epochs, 1, 100_000)
        require_range("batch_size", self.batch_size, 1, 65_536)
        if self.rate is None:
            object.__setattr__(self, "rate", 0.02 if self.optimiser == "sgd" else 0.001)
        require_positive("rate", self.rate or 0)
        require_range("weight_decay", self.weight_decay, 0)
        require_range("patience", self.patience, 1)
        require(0 < self.cut <= 1, f"cut must be above 0 and at most 1, got {self.cut}")
        require_range("cuts", self.cuts, 0)
        require_range("shift", self.shift, 0, 64)
        require(0 < self.validation < 1, f"validation must be a share between 0 and 1, got {self.validation}")
        if self.images is not None:
            require_range("images", self.images, 2)

    def divide(self, split: Split) -> tuple[Split, Split]:
        """Training and validation images. The seed plays no part, so that all models share one validation set."""
        order = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[: self.images]
        held = max(1, round(self.validation * len(order)))
        require(held < len(order), f"{len(order)} images leave none to train on after validation")
        return split.subset(order[held:]), split.subset(order[:held])

    def optimiser_for(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if self.optimiser == "sgd":
            return torch.optim.SGD(parameters, momentum=0.9, weight_decay=self.weight_decay, fused=True)
        return torch.optim.Adam(parameters, weight_decay=self.weight_decay, fused=True)

    def next_rate(self, history: list[Epoch], objective: Objective | None = None) -> float | None:
        """The learning rate after these epochs, before any cosine, or None once training is over."""
        assert self.rate
        best, stale, cuts = (-1.0, -1.0), 0, 0
        for done, epoch in enumerate(history if self.schedule == "plateau" else []):
            is_stale = epoch.score <= best and (not objective or objective.is_settled(done / self.epochs))
            best, stale = max(best, epoch.score), (stale + 1) * is_stale
            if stale == self.patience:
                stale, cuts = 0, cuts + 1
        return None if cuts > self.cuts or len(history) >= self.epochs else self.rate * self.cut**cuts

    def kept(self, history: Sequence[Epoch]) -> Epoch:
        """The epoch whose weights the training ends with."""
        return max(history, key=lambda epoch: epoch.score) if self.keep_best else history[-1]

    def decay(self, done: float) -> float:
        """The factor on the rate after this share of the epochs."""
        return (1 + math.cos(math.pi * done)) / 2 if self.schedule == "cosine" else 1.0


@dataclass(frozen=True)
class Epoch:
    rate: float
    loss: float
    validation_accuracy: float
    robust_accuracy: float | None = None

    @property
    def score(self) -> tuple[float, float]:
        return self.robust_accuracy or 0, self.validation_accuracy


class Trainer:
    """Trains a model in place, an epoch at a time. `history` and `state()` are all that resuming needs."""

    def __init__(
        self,
        model: nn.Module,
        split: Split,
        settings: Training,
        seed: int,
        objective: Objective | None = None,
        progress: Progress = silent,
    ) -> None:
        self.model, self.settings, self.seed, self.objective = model, settings, seed, objective or Standard()
        self.train, self.validation = (part.in_memory() for part in settings.divide(split))
        self.shift = settings.shift
        self.learner: Any = model
        if isinstance(self.objective, Standard) and (depth := _frozen_depth(model)):
            # What frozen layers make of an image never changes, so it is computed once, without shifts.
            layers = list(model.children())
            frozen, self.learner, self.shift = nn.Sequential(*layers[:depth]), nn.Sequential(*layers[depth:]), 0
            self.train, self.validation = (_features(frozen, part, progress) for part in (self.train, self.validation))
            _start_at_class_means(self.learner, self.train)
        self.train = self.train.in_memory(device_of(model))
        # The graph of a hand-written layer would repeat whatever its Python happened to do when it was traced.
        self.is_plain = all(type(layer).__module__.startswith(_PLAIN) for layer in self.learner.modules())
        probe = probe_images(self.train.shape).to(device_of(model))
        prepare = trace if self.objective.needs_graph else partial(with_kernels, probe=probe) if self.is_plain else None
        self.fast = {mode: prepare and prepare(set_training(self.learner, mode)) for mode in (False, True)}
        """By mode. Each is a copy that shares the model's tensors."""
        set_training(self.learner, True)
        self.is_training = True
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        require(parameters, "the model has no parameters to train")
        self.optimiser = settings.optimiser_for(parameters)
        self.history: list[Epoch] = []
        self.best: dict[str, Tensor] = {}
        self._total_loss = torch.zeros((), device=device_of(model))

    @repeatable()
    def run(self, progress: Progress, after_epoch: Callable[[], None]) -> None:
        while (rate := self.settings.next_rate(self.history, self.objective)) is not None:
            first_rate = rate * self.settings.decay(len(self.history) / self.settings.epochs)
            loss = self.epoch(rate, progress)
            with seeded(self.seed, device_of(self.model)):
                robust = self.objective.robust_accuracy(self.network(False), self.validation)
            epoch = Epoch(first_rate, loss, accuracy(self.network(False), self.validation), robust)
            self.history.append(epoch)
            if self.settings.kept(self.history) is epoch:
                self.best = {key: value.clone() for key, value in self.model.state_dict().items()}
            after_epoch()
        self.model.load_state_dict(self.best)
        self.model.eval().zero_grad()

    def network(self, training: bool) -> nn.Module:
        if self.is_training != training:
            self.is_training = training
            set_training(self.learner, training)
        return self.fast[training] or self.learner

    def epoch(self, rate: float, progress: Progress) -> float:
        """One pass over the training images. Returns the mean loss."""
        device, done, size = device_of(self.model), len(self.history), self.settings.batch_size
        total = self._total_loss.zero_()
        # Seeded per epoch, so that a resumed training draws what an unbroken one would.
        with seeded(hash((self.seed, done)), device):
            order = torch.randperm(len(self.train), device=self.train.labels.device)
            # Batches of near-equal size: batch normalisation cannot train on a last batch of one.
            batches = order.tensor_split(-(-len(order) // size))
            for step, batch in enumerate(batches, 1):
                steps_done, steps = done * len(batches) + step, self.settings.epochs * len(batches)
                images, labels = self.train.images(batch).to(device), self.train.labels[batch].to(device)
                self.step(images, labels, rate * self.settings.decay((steps_done - 1) / steps), steps_done / steps)
                progress("training", steps_done, steps)
        require(total.isfinite(), f"training diverged at a rate of {rate:g}: lower train.rate")
        return float(total) / len(batches)

    def step(self, images: Tensor, labels: Tensor, rate: Number, done: Number) -> None:
        loss = self.objective.loss(self.network, _shifted(images, self.shift), labels, done)
        require(loss.requires_grad, "the model has no gradient: its output is detached from its weights")
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self._total_loss += loss.detach()

    def state(self) -> dict[str, Tensor]:
        groups = {"model": self.model.state_dict(), "best": self.best}
        groups |= {str(index): own for index, own in self.optimiser.state_dict()["state"].items()}
        return {f"{group}/{key}": value for group, tensors in groups.items() for key, value in tensors.items()}

    def restore(self, state: dict[str, Tensor], history: list[Epoch]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for name, value in state.items():
            group, _, key = name.partition("/")
            groups.setdefault(group, {})[key] = value
        self.model.load_state_dict(groups.pop("model"))
        self.best, self.history = groups.pop("best"), history
        by_weight = {int(index): own for index, own in groups.items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": by_weight})


def _frozen_depth(model: nn.Module) -> int:
    """How many layers lie below the first that learns, if there are weights among them."""
    layers = list(model) if type(model) is nn.Sequential else []
    depth = next((place for place, layer in enumerate(layers) if any(w.requires_grad for w in layer.parameters())), 0)
    return depth if any(list(layer.parameters()) for layer in layers[:depth]) else 0


@torch.no_grad()
def _start_at_class_means(learner: nn.Sequential, features: Split) -> None:
    """Frozen features cannot move towards random centres, and a small data set gives the centres few steps to come."""
    if isinstance(top := learner[-1], TropicalLayer | AsymmetricTropicalLayer):
        inputs, labels = logits_of(learner[:-1], features.images()), features.labels
        for label in labels.unique():
            top.weight[label] = inputs[labels == label].mean(0)


def _features(frozen: nn.Module, split: Split, progress: Progress) -> Split:
    parts = []
    for rows in split.batches():
        parts.append(logits_of(frozen, split.images(rows)))
        progress("features", int(rows[-1]) + 1, len(split))
    return Split(torch.cat(parts), split.labels)


def _shifted(images: Tensor, reach: int) -> Tensor:
    if not reach:
        return images
    count, _, height, width = images.shape
    windows = F.pad(images, [reach] * 4).unfold(2, height, 1).unfold(3, width, 1)
    down, right = torch.randint(2 * reach + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, down, right]
