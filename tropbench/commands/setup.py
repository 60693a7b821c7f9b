"""The model and the data that a command works on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tropbench.attacks import AttackResult, Victim, attack
from tropbench.attacks.selection import Selection
from tropbench.commands.base import Context, Outcome
from tropbench.commands.loading import find
from tropbench.commands.model_settings import ModelExperiment
from tropbench.data import Dataset
from tropbench.data.dataset import digest_of
from tropbench.errors import require
from tropbench.execution.devices import device_named
from tropbench.files import require_writable
from tropbench.models import NoTop
from tropbench.models.inference import require_classifier
from tropbench.progress import Progress
from tropbench.report.tables import percent
from tropbench.settings import Choice
from tropbench.store import Evidence, code_digests, file_digest
from tropbench.training import Checkpoint, trained
from tropbench.training.checkpoints import answers

MAX_PIXELS = 2**33
"""In all the attacked images together. Their file then has 64 GiB."""

_PASSED_OVER_SHOWN, _ANSWERS_KEPT = 3, 20


@dataclass(frozen=True)
class Setup:
    settings: ModelExperiment
    model: nn.Module
    dataset: Dataset
    checkpoint: Checkpoint | None
    """None for a custom classifier that came with its weights."""
    is_labelled: bool
    """Otherwise the labels are the model's own predictions."""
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

    def described(self, outcome: Outcome, images: int, clean_accuracy: float) -> Outcome:
        """The outcome with what was evaluated, in its metrics and in a sentence."""
        settings, dataset = self.settings, self.dataset
        article = "an" if settings.top.name[0] in "aeiou" else "a"
        top = "" if isinstance(settings.top, NoTop) else f" under {article} {settings.top.name} top"
        facts: dict[str, Any] = {
            "model": settings.model.label() + top,
            "data": str(getattr(settings.data, "path", settings.data.name)),
            "trained_by_tropbench": self.checkpoint is not None,
            "input_scaling": settings.model.scaling(),
            "shape": dataset.shape,
            "images": images,
            "test_images": len(dataset.test),
            "clean_accuracy": clean_accuracy if self.is_labelled else None,
            "class_names": dataset.class_names,
            "passed_over": dataset.passed_over,
        }
        origin = "trained by tropbench" if self.checkpoint else "with the weights that it came with"
        accuracy = f"clean accuracy {percent(clean_accuracy)}" if self.is_labelled else "labelled by the model itself"
        sentence = (
            f"Evaluated {facts['model']}, {origin}, on {images:,} {'held-out ' * dataset.is_held_out}images "
            f"of {facts['data']} ({'×'.join(map(str, dataset.shape))}; {facts['input_scaling']}): {accuracy}."
        )
        if skipped := dataset.passed_over:
            shown = ", ".join(skipped[:_PASSED_OVER_SHOWN]) + ", …" * (len(skipped) > _PASSED_OVER_SHOWN)
            sentence += f" Passed over {len(skipped):,} files or folders that hold no picture of a class: {shown}."
        metrics = {**outcome.metrics, "clean_accuracy": facts["clean_accuracy"], "evaluated": facts}
        return replace(
            outcome, metrics=metrics, summary=f"{outcome.summary}\n{sentence}".strip(), evidence=self.evidence
        )

    def first(self, n: int) -> Selection:
        chosen = Selection(self.dataset.test, torch.arange(min(n, len(self.dataset.test))))
        require_few_pixels(chosen.pixels)
        return chosen

    def first_correct(self, n: int, leave_out: int | None = None) -> Selection:
        return Selection.first_correct(self.victim, self.dataset.test, n, leave_out)


def require_few_pixels(pixels: int) -> None:
    require(pixels <= MAX_PIXELS, f"these attacks hold {pixels:,} pixels, over the limit of {MAX_PIXELS:,}: lower n")


def load_setup(
    settings: ModelExperiment, context: Context, vet: Callable[[nn.Module, Tensor], object] | None = Victim
) -> Setup:
    """Find or train the model. `vet(model, images)` may refuse it before it is trained."""
    device, found = device_named(settings.device), find(settings)
    dataset, model, checkpoint = found.dataset, found.model, found.checkpoint
    if model is None:
        require_writable(settings.store, "store")
        untrained, sample = settings.build(dataset.shape, dataset.classes), dataset.test.images(slice(8))
        require_classifier(untrained, sample, dataset.classes)
        if vet:
            vet(untrained, sample)
        context.say(f"No checkpoint for model={settings.model.name} top={settings.top.name} yet: training it.")
        checkpoint = trained(settings.blueprint, dataset, settings.store, device, context.progress)
        model = checkpoint.model
    evidence = _evidence(settings, dataset, model.to(device).eval())
    return Setup(settings, model, dataset, checkpoint, found.is_labelled, evidence, context.progress)


def present_evidence(settings: ModelExperiment) -> Evidence:
    found = find(settings)
    return _evidence(settings, found.dataset, found.model)


def _evidence(settings: ModelExperiment, dataset: Dataset, model: nn.Module | None) -> Evidence:
    modules = [name for value in vars(settings).values() if isinstance(value, Choice) for name in value.modules()]
    evidence: dict[str, Any] = {key: file_digest(path, key) for key, path in settings.input_files().items() if path}
    evidence |= code_digests(modules)
    evidence["the data"] = dataset.test.stamp()
    if model is not None:
        evidence["the model's weights"] = digest_of(*model.parameters(), *model.buffers())
        evidence["the model's answers"] = [row[:_ANSWERS_KEPT] for row in answers(model, dataset.shape)]
    return evidence
