"""The trained model that a command works on, and the settings that choose it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from tropbench.attacks import AttackResult, attack
from tropbench.commands.base import Context, Experiment
from tropbench.data import Dataset
from tropbench.data.dataset import digest_of
from tropbench.errors import InputError, require
from tropbench.files import require_writable
from tropbench.models import Blueprint, Checkpoint, Custom, NoTop, load_checkpoint, logits_of, trained
from tropbench.models.checkpoints import checkpoint_path, read_header, require_named_code
from tropbench.models.inference import require_classifier
from tropbench.progress import Progress
from tropbench.settings import as_dict, fingerprint

_SCANNED_AT_ONCE = 500


@dataclass(frozen=True)
class ModelExperiment(Experiment, Blueprint):
    checkpoint: Path | None = None
    device: str = "auto"
    store: Path = Path("outputs/store")

    @property
    def blueprint(self) -> Blueprint:
        return Blueprint(**{field.name: getattr(self, field.name) for field in fields(Blueprint)})

    def resolved(self, given: Collection[str]) -> Self:
        """A checkpoint brings its own model, top, training and, unless the user names other data, its data."""
        settings = replace(self, store=self.store.absolute())
        if not self.checkpoint:
            return settings
        stored = read_header(self.checkpoint).blueprint
        for key in given:
            group, _, field = key.partition(".")
            if group in ("model", "top", "train") and field != "weights":
                asked, found = (as_dict(getattr(side, group)).get(field or "name") for side in (self, stored))
                require(asked == found, f"{key}={asked} contradicts checkpoint {self.checkpoint}, which has {found}")
        require_named_code(self.checkpoint, stored.model, isinstance(self.model, Custom))
        model = self.model if isinstance(self.model, Custom) else stored.model
        data = self.data if any(key.partition(".")[0] == "data" for key in given) else stored.data
        return replace(settings, model=model, top=stored.top, train=stored.train, data=data)


@dataclass(frozen=True)
class Selection:
    """Test images that the model gets right, and how many it got wrong on the way to them."""

    indices: Tensor
    images: Tensor
    labels: Tensor
    misclassified: int

    def __getitem__(self, rows: Any) -> "Selection":
        return Selection(self.indices[rows], self.images[rows], self.labels[rows], self.misclassified)

    def towards_every_other(self, classes: int) -> tuple["Selection", Tensor]:
        """Each image once for every class but its own, and those classes."""
        rows, targets = (torch.arange(classes) != self.labels[:, None]).nonzero(as_tuple=True)
        return self[rows], targets

    def caveat(self, classes: int) -> str:
        """A sentence if the model is hardly better than guessing, and otherwise nothing."""
        right = len(self.indices.unique())
        share = right / (right + self.misclassified)
        if share > 1.3 / classes:
            return ""
        return f"The model gets only {share:.0%} of these images right: it may not fit this data or its scaling."


@dataclass(frozen=True)
class Subject:
    settings: ModelExperiment
    model: nn.Module
    dataset: Dataset
    checkpoint: Checkpoint | None
    """None for a custom classifier that came with its weights."""
    progress: Progress

    @cached_property
    def key(self) -> str:
        """Changes with the model's weights, layers or code."""
        weights = digest_of(*self.model.state_dict().values())
        model, top = self.settings.model, self.settings.top
        return fingerprint(model, model.digest() + top.digest(), top, weights)

    def attack(self, images: Tensor, labels: Tensor, **options: Any) -> AttackResult:
        """`attacks.attack` with the run's seed. Each finished batch stays in the store."""
        store = self.settings.store / "attacks" / self.key
        require_writable(store, "store")
        defaults: dict[str, Any] = {"seed": self.settings.seed, "store": store, "progress": self.progress}
        return attack(self.model, images, labels, **(defaults | options))

    def first_correct(self, n: int, leave_out: int | None = None) -> Selection:
        """The first n test images that the model gets right, or all there are, apart from one class."""
        test = self.dataset.test
        candidates = torch.arange(len(test))
        if leave_out is not None:
            candidates = candidates[test.labels != leave_out]
        right = torch.zeros(0, dtype=torch.bool)
        for batch in candidates.split(_SCANNED_AT_ONCE):
            if right.sum() < n and len(batch):
                right = torch.cat([right, logits_of(self.model, test.images(batch)).argmax(1) == test.labels[batch]])
        require(right.any(), "the model gets no test image right, so it does not fit this data")
        places = right.nonzero()[:n, 0]
        scanned = int(places[-1]) + 1 if len(places) == n else len(right)
        indices = candidates[places]
        return Selection(indices, test.images(indices), test.labels[indices], scanned - len(places))


def load_subject(
    settings: ModelExperiment, context: Context, fine_tune: bool = False, vet: Callable[..., object] | None = None
) -> Subject:
    """Find or train the model. A custom classifier's own weights are used as they are, unless to `fine_tune`.

    `vet(model, image_shape)` may refuse a model before it is trained.
    """
    device = _device(settings.device)
    dataset = settings.data.load()
    custom = settings.model if isinstance(settings.model, Custom) else None
    checkpoint = None
    if settings.checkpoint:
        checkpoint = load_checkpoint(settings.checkpoint, custom)
        require(
            checkpoint.shape == dataset.shape,
            f"checkpoint {checkpoint.path} takes images of {checkpoint.shape}, but the data's are {dataset.shape}",
        )
    elif fine_tune or not (custom and custom.weights and isinstance(settings.top, NoTop)):
        if not checkpoint_path(settings.blueprint, dataset, settings.store).exists():
            require_writable(settings.store, "store")
            untrained = settings.build(dataset.shape, dataset.classes)
            require_classifier(untrained, dataset.test.images(slice(8)), dataset.classes)
            if vet:
                vet(untrained, dataset.shape)
            context.say(f"No checkpoint for model={settings.model.name} top={settings.top.name} yet: training it.")
        checkpoint = trained(settings.blueprint, dataset, settings.store, device, context.progress)
    model = checkpoint.model if checkpoint else settings.build(dataset.shape, dataset.classes)
    require_classifier(model.to(device).eval(), dataset.test.images(slice(8)), dataset.classes)
    return Subject(settings, model, dataset, checkpoint, context.progress)


def _device(name: str) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name == "auto":
        return best
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device must be auto, cpu, or a torch device such as cuda:0, got {name!r}") from None
    present = device.type == "cpu" or (
        device.type == best.type and (device.index or 0) < torch.accelerator.device_count()
    )
    require(present, f"device {name} is not available here; device=auto would use {best}")
    return device
