"""Finding a blueprint's checkpoint in the store, and training it where none applies."""

import glob
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

import torch
from filelock import FileLock
from torch import nn

from tropbench.data import Dataset
from tropbench.errors import InputError, reading
from tropbench.models import Standardise, accuracy
from tropbench.models.bases import Shape
from tropbench.models.inference import require_classifier
from tropbench.progress import Progress, silent
from tropbench.settings import as_dict, describes
from tropbench.store import Evidence, changed, code_digests, key
from tropbench.training import checkpoints as files
from tropbench.training.blueprint import Blueprint
from tropbench.training.checkpoints import ANSWERS, Checkpoint, Header, answers
from tropbench.training.loop import Epoch, Trainer


def trained(
    blueprint: Blueprint,
    dataset: Dataset,
    store: Path | str,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> Checkpoint:
    """The store's checkpoint for this blueprint. A missing one is trained, from where it was interrupted."""
    checkpoint = stored_checkpoint(blueprint, dataset, store)
    if not checkpoint:
        path = Path(store, "checkpoints", blueprint.file_name(dataset))
        path.parent.mkdir(parents=True, exist_ok=True)
        # Of two jobs that need one checkpoint, the second waits here and then finds it.
        with FileLock(path.with_suffix(".lock")):
            checkpoint = stored_checkpoint(blueprint, dataset, store) or _train(
                blueprint, dataset, path, device, progress
            )
    checkpoint.model.to(device)
    return checkpoint


def stored_checkpoint(blueprint: Blueprint, dataset: Dataset, store: Path | str) -> Checkpoint | None:
    """One that was trained with these settings on this data, and that the present code still bears out."""
    pattern = glob.escape(f"{blueprint.model.name}-{blueprint.top.name}-") + "*.safetensors"
    for path in sorted(Path(store, "checkpoints").glob(pattern)):
        with suppress(InputError), reading(path, "checkpoint"):
            header = files.read_plain_header(path)
            written = header["blueprint"] | {"data": as_dict(blueprint.data)}
            if describes(written, blueprint) and path.name.startswith(Path(blueprint.file_name(dataset, written)).stem):
                history = tuple(Epoch(**epoch) for epoch in header["history"])
                if checkpoint := _borne_out(_header(blueprint, dataset, history), dataset, path):
                    return checkpoint
    return None


def _header(blueprint: Blueprint, dataset: Dataset, history: Sequence[Epoch]) -> Header:
    return Header(blueprint, dataset.shape, dataset.classes, tuple(history), dataset.class_names, dataset.is_held_out)


def _borne_out(header: Header, dataset: Dataset, path: Path) -> Checkpoint | None:
    model = header.blueprint.build(header.shape, header.classes)
    stored = {name: value for name, value in files.read_evidence(path).items() if name != ANSWERS}
    if stored and changed(stored, _before_training(header.blueprint, model, header.shape)):
        return None
    files.load_weights(model, header.shape, path)
    if not stored:
        if not all(weight.requires_grad for weight in model.parameters()):
            return None  # 0.2.0 let the batch statistics of frozen layers drift.
        # All that such a checkpoint has of its own answers is its validation accuracy.
        train = header.blueprint.train
        kept = train.kept(header.history)
        validation = train.divide(dataset.train)[1]
        if abs(accuracy(model, validation) - kept.validation_accuracy) > 1.5 / len(validation):
            return None
    return Checkpoint(**vars(header), model=model, path=path)


def _before_training(blueprint: Blueprint, model: nn.Module, shape: Shape) -> Evidence:
    """What decides where a training ends, and need not show in the trained model's answers."""
    return {
        "the user's code": key(code_digests(blueprint.modules())),
        "the frozen weights": key([weight.requires_grad for weight in model.parameters()]),
        "the untrained model's answers": answers(model, shape, training=True),
    }


def _train(
    blueprint: Blueprint, dataset: Dataset, path: Path, device: torch.device | str, progress: Progress
) -> Checkpoint:
    model = blueprint.build(dataset.shape, dataset.classes)
    require_classifier(model, dataset.train.images(slice(2)), dataset.classes)
    evidence = _before_training(blueprint, model, dataset.shape)
    trainer = Trainer(model.to(device), dataset.train, blueprint.train, blueprint.seed, blueprint.objective, progress)
    if isinstance(model, nn.Sequential) and isinstance(model[0], Standardise):
        model[0].fit(trainer.train)
    unfinished = path.with_suffix(".unfinished")
    with suppress(InputError):
        if not changed(files.read_evidence(unfinished), evidence):
            history = [Epoch(**epoch) for epoch in files.read_plain_header(unfinished)["history"]]
            trainer.restore(files.read_tensors(unfinished), history)

    def header() -> Header:
        return _header(blueprint, dataset, trainer.history)

    trainer.run(progress, after_epoch=lambda: files.write_checkpoint(unfinished, trainer.state(), header(), evidence))
    # A checkpoint that no longer applies stays, since the code that it belongs to may come back.
    names = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    free = next(name for name in names if not name.exists())
    evidence = {**evidence, ANSWERS: answers(model.cpu(), dataset.shape)}
    files.write_checkpoint(free, model.state_dict(), header(), evidence)
    unfinished.unlink()
    return Checkpoint(**vars(header()), model=model, path=free)
