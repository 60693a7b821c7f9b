"""The model and the data that a command works on, and the settings that choose them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from tropbench.attacks import AttackResult, Victim, attack
from tropbench.attacks.selection import Selection
from tropbench.commands.base import Context, Experiment
from tropbench.data import Dataset
from tropbench.data.dataset import digest_of
from tropbench.errors import Inapplicable, require
from tropbench.execution.devices import device_named
from tropbench.files import require_writable
from tropbench.models import Custom, NoTop
from tropbench.models.inference import require_classifier
from tropbench.progress import Progress
from tropbench.settings import Choice, as_dict
from tropbench.store import Evidence, code_digests, file_digest
from tropbench.training import Blueprint, Checkpoint, Standard, load_checkpoint, stored_checkpoint, trained
from tropbench.training.checkpoints import answers, read_header, require_named_code

_TRAINING_GROUPS = ("train", "objective")


@dataclass(frozen=True)
class ModelExperiment(Experiment, Blueprint):
    checkpoint: Path | None = None
    device: str = "auto"
    store: Path = Path("outputs/store")

    @property
    def blueprint(self) -> Blueprint:
        return Blueprint(**{field.name: getattr(self, field.name) for field in fields(Blueprint)})

    @property
    def names(self) -> str:
        objective = "" if isinstance(self.objective, Standard) else f" objective={self.objective.name}"
        return f"model={self.model.name} top={self.top.name} data={self.data.name}{objective}"

    @property
    def needs_training(self) -> bool:
        """A whole custom classifier that came with its weights is taken as it is."""
        return not (isinstance(self.model, Custom) and self.model.weights and isinstance(self.top, NoTop))

    def resolved(self, given: Collection[str]) -> Self:
        """A checkpoint brings its own model, top, training and, unless the user names other data, its data."""
        settings = replace(self, store=self.store.absolute())
        if not self.checkpoint:
            is_idle = isinstance(self.top, NoTop) and "top.features" in given and self.top.features
            require(not is_idle, "top.features is the width of a top, and top=none has none")
            return settings
        require("model.weights" not in given, "checkpoint and model.weights both give the weights: drop one")
        stored = read_header(self.checkpoint).blueprint
        for key in given:
            group, _, field = key.partition(".")
            if group in ("model", "top", *_TRAINING_GROUPS):
                asked, found = (as_dict(getattr(side, group)).get(field or "name") for side in (self, stored))
                require(asked == found, f"{key}={asked} contradicts checkpoint {self.checkpoint}, which has {found}")
        require_named_code(self.checkpoint, stored.model, isinstance(self.model, Custom))
        model = self.model if isinstance(self.model, Custom) else stored.model
        data = self.data if any(key.partition(".")[0] == "data" for key in given) else stored.data
        return replace(settings, model=model, top=stored.top, train=stored.train, objective=stored.objective, data=data)

    def input_files(self) -> dict[str, Path | None]:
        return {"checkpoint": self.checkpoint, "model.weights": getattr(self.model, "weights", None)}

    def evidence(self) -> Evidence:
        dataset = self.data.load()
        return _evidence(self, dataset, _existing(self, dataset)[0])


@dataclass(frozen=True)
class Setup:
    settings: ModelExperiment
    model: nn.Module
    dataset: Dataset
    checkpoint: Checkpoint | None
    """None for a custom classifier that came with its weights."""
    evidence: Evidence
    progress: Progress

    @cached_property
    def victim(self) -> Victim:
        return Victim(self.model, self.dataset.test.images(slice(8)))

    def attack(self, images: Tensor, labels: Tensor, **options: Any) -> AttackResult:
        """`attacks.attack` with the run's seed. Each finished batch stays in the store."""
        return attack(self.victim, images, labels, **self.search_options() | options)

    def search_options(self) -> dict[str, Any]:
        require_writable(self.settings.store / "attacks", "store")
        return {"seed": self.settings.seed, "store": self.settings.store / "attacks", "progress": self.progress}

    def first_correct(self, n: int, leave_out: int | None = None) -> Selection:
        return Selection.first_correct(self.victim, self.dataset.test, n, leave_out)


def load_setup(
    settings: ModelExperiment, context: Context, vet: Callable[[nn.Module, Tensor], object] | None = Victim
) -> Setup:
    """Find or train the model. `vet(model, images)` may refuse it before it is trained."""
    device, dataset = device_named(settings.device), settings.data.load()
    sample = dataset.test.images(slice(8))
    model, checkpoint = _existing(settings, dataset)
    if model is None:
        require_writable(settings.store, "store")
        untrained = settings.build(dataset.shape, dataset.classes)
        require_classifier(untrained, sample, dataset.classes)
        if vet:
            vet(untrained, sample)
        context.say(f"No checkpoint for model={settings.model.name} top={settings.top.name} yet: training it.")
        checkpoint = trained(settings.blueprint, dataset, settings.store, device, context.progress)
        model = checkpoint.model
    require_classifier(model.to(device).eval(), sample, dataset.classes)
    return Setup(settings, model, dataset, checkpoint, _evidence(settings, dataset, model), context.progress)


def _existing(settings: ModelExperiment, dataset: Dataset) -> tuple[nn.Module | None, Checkpoint | None]:
    """The model, unless it has yet to be trained, and its checkpoint."""
    checkpoint: Checkpoint | None
    if settings.checkpoint:
        checkpoint = load_checkpoint(
            settings.checkpoint, settings.model if isinstance(settings.model, Custom) else None
        )
        require(
            checkpoint.shape == dataset.shape,
            f"checkpoint {checkpoint.path} takes images of {checkpoint.shape}, but the data's are {dataset.shape}",
        )
    elif settings.needs_training:
        checkpoint = stored_checkpoint(settings.blueprint, dataset, settings.store)
    elif not isinstance(settings.objective, Standard):
        raise Inapplicable("objective has no effect on weights that are used as they are: train, then pass checkpoint=")
    else:
        return settings.build(dataset.shape, dataset.classes), None
    return checkpoint.model if checkpoint else None, checkpoint


def _evidence(settings: ModelExperiment, dataset: Dataset, model: nn.Module | None) -> Evidence:
    modules = [name for value in vars(settings).values() if isinstance(value, Choice) for name in value.modules()]
    evidence: dict[str, Any] = {key: file_digest(path, key) for key, path in settings.input_files().items() if path}
    evidence |= code_digests(modules)
    evidence["the data"] = digest_of(dataset.test.pixels, dataset.test.labels) + dataset.digest
    if model is not None:
        evidence["the model's weights"] = digest_of(*model.parameters(), *model.buffers())
        evidence["the model's answers"] = answers(model, dataset.shape)
    return evidence
