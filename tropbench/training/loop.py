"""The training loop, with the tropical paper's schedule."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tropbench.data import Split
from tropbench.errors import require, require_positive, require_range
from tropbench.execution.rewrites import with_kernels
from tropbench.models.inference import accuracy, device_of, probe_images, seeded
from tropbench.progress import Progress

REVISION = 1
"""Raise it when the same settings would train other weights, so that stored checkpoints are trained anew."""


@dataclass(frozen=True)
class Training:
    epochs: int = 32
    batch_size: int = 64
    rate: float = 0.001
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

    def __post_init__(self) -> None:
        require_range("epochs", self.epochs, 1, 100_000)
        require_range("batch_size", self.batch_size, 1, 65_536)
        require_positive("rate", self.rate)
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

    def next_rate(self, history: list["Epoch"]) -> float | None:
        """The learning rate after these epochs, or None once training is over."""
        best, stale, cuts = -1.0, 0, 0
        for epoch in history:
            stale = 0 if epoch.validation_accuracy > best else stale + 1
            best = max(best, epoch.validation_accuracy)
            if stale == self.patience:
                stale, cuts = 0, cuts + 1
        return None if cuts > self.cuts or len(history) >= self.epochs else self.rate * self.cut**cuts


@dataclass(frozen=True)
class Epoch:
    rate: float
    loss: float
    validation_accuracy: float


class Trainer:
    """Trains a model in place, an epoch at a time. `history` and `state()` are all that resuming needs."""

    def __init__(self, model: nn.Module, split: Split, settings: Training, seed: int) -> None:
        self.model, self.settings, self.seed = model, settings, seed
        self.train, self.validation = settings.divide(split)
        # The graph of a hand-written layer would repeat whatever its Python happened to do when it was traced.
        is_plain = all(type(layer).__module__.startswith(("torch.nn.", "tropbench.")) for layer in model.modules())
        probe = probe_images(split.pixels.shape[1:]).to(device_of(model))
        self.fast = {mode: with_kernels(model.train(mode), probe) if is_plain else None for mode in (False, True)}
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        require(parameters, "the model has no parameters to train")
        self.optimiser = torch.optim.Adam(parameters, settings.rate, fused=True)
        self.history: list[Epoch] = []
        self.best: dict[str, Tensor] = {}

    def run(self, progress: Progress, after_epoch: Callable[[], None]) -> None:
        while (rate := self.settings.next_rate(self.history)) is not None:
            loss = self.epoch(rate, progress)
            score = accuracy(self.network(training=False), self.validation)
            if not self.settings.keep_best or all(score > past.validation_accuracy for past in self.history):
                self.best = {key: value.clone() for key, value in self.model.state_dict().items()}
            self.history.append(Epoch(rate, loss, score))
            after_epoch()
        self.model.load_state_dict(self.best)
        self.model.eval().zero_grad()

    def network(self, training: bool) -> nn.Module:
        self.model.train(training)
        return (self.fast[training] or self.model).train(training)

    def epoch(self, rate: float, progress: Progress) -> float:
        """One pass over the training images. Returns the mean loss."""
        device, done, size = device_of(self.model), len(self.history), self.settings.batch_size
        network = self.network(training=True)
        self.optimiser.param_groups[0]["lr"] = rate
        total = torch.zeros((), device=device)
        # Seeded per epoch, so that a resumed training draws what an unbroken one would.
        with seeded(hash((self.seed, done)), device):
            # Batches of near-equal size: batch normalisation cannot train on a last batch of one.
            batches = torch.randperm(len(self.train)).tensor_split(-(-len(self.train) // size))
            for step, batch in enumerate(batches, 1):
                images = _shifted(self.train.images(batch), self.settings.shift).to(device)
                loss = F.cross_entropy(network(images), self.train.labels[batch].to(device))
                require(loss.requires_grad, "the model has no gradient: its output is detached from its weights")
                self.optimiser.zero_grad()
                loss.backward()
                self.optimiser.step()
                total += loss.detach()
                progress("training", done * len(batches) + step, self.settings.epochs * len(batches))
        require(total.isfinite(), f"training diverged at a rate of {rate:g}: lower train.rate")
        return float(total) / len(batches)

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


def _shifted(images: Tensor, reach: int) -> Tensor:
    if not reach:
        return images
    count, _, height, width = images.shape
    windows = F.pad(images, [reach] * 4).unfold(2, height, 1).unfold(3, width, 1)
    down, right = torch.randint(2 * reach + 1, (2, count))
    return windows[torch.arange(count), :, down, right]
