"""Trained models on disk: safetensors files that carry their own settings."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor, nn

from tropbench.data import Dataset
from tropbench.data.dataset import digest_of
from tropbench.errors import reading, require
from tropbench.files import FORMAT, require_known_format, write_atomically
from tropbench.models.bases import Model, Shape, Standardise
from tropbench.models.blueprint import Blueprint
from tropbench.models.custom import Custom, load_state
from tropbench.models.inference import require_classifier
from tropbench.models.training import Epoch, Trainer
from tropbench.progress import Progress, silent
from tropbench.settings import as_dict, from_dict


@dataclass(frozen=True)
class Header:
    blueprint: Blueprint
    shape: Shape
    classes: int
    history: tuple[Epoch, ...]


@dataclass(frozen=True)
class Checkpoint(Header):
    model: nn.Module
    path: Path


def checkpoint_path(blueprint: Blueprint, dataset: Dataset, store: Path) -> Path:
    return store / "checkpoints" / blueprint.file_name(dataset)


def trained(
    blueprint: Blueprint,
    dataset: Dataset,
    store: Path,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> Checkpoint:
    """The store's checkpoint for this blueprint. A missing one is trained, from where it was interrupted."""
    path = checkpoint_path(blueprint, dataset, store)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Of two jobs that need one checkpoint, the second waits here and then finds it.
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _train(blueprint, dataset, path, device, progress)
    checkpoint = load_checkpoint(path, blueprint.model if isinstance(blueprint.model, Custom) else None)
    checkpoint.model.to(device)
    return checkpoint


def load_checkpoint(path: Path | str, custom: Custom | None = None) -> Checkpoint:
    """A checkpoint of a custom model needs `custom`."""
    path = Path(path)
    header = read_header(path)
    blueprint = header.blueprint
    require_named_code(path, blueprint.model, custom is not None)
    if custom and isinstance(blueprint.model, Custom):
        blueprint = replace(blueprint, model=replace(custom, weights=None))
    model = blueprint.build(header.shape, header.classes)
    load_state(model, _read_tensors(path), path)
    return Checkpoint(**vars(header), model=model.eval(), path=path)


def require_named_code(path: Path, stored: Model, is_named: bool, key: str = "model=custom model.factory") -> None:
    """Code is imported only when the user names it, never because a file does."""
    if isinstance(stored, Custom):
        require(is_named, f"{path} holds a custom model: add {key}={stored.factory}")


def read_header(path: Path) -> Header:
    with reading(path, "checkpoint"), safetensors.safe_open(path, "pt") as file:
        stored: dict[str, Any] = json.loads((file.metadata() or {}).get("tropbench", "{}"))
        require_known_format(stored.pop("format", None), path)
        return from_dict(Header, stored)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(path, "checkpoint"), safetensors.safe_open(path, "pt") as file:
        tensors, stored = safetensors.torch.load_file(path), file.metadata().get("sha256")
    require(stored in (None, _checksum(tensors)), f"checkpoint {path} is damaged: its weights fail their checksum")
    return tensors


def _checksum(tensors: dict[str, Tensor]) -> str:
    return digest_of(*(tensors[key] for key in sorted(tensors)))


def _write(path: Path, tensors: dict[str, Tensor], header: Header) -> None:
    # Copies, because safetensors refuses tied weights and strided tensors.
    plain = {key: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, value in tensors.items()}
    metadata = {"tropbench": json.dumps({"format": FORMAT} | as_dict(header)), "sha256": _checksum(plain)}
    write_atomically(path, safetensors.torch.save(plain, metadata))


def _train(blueprint: Blueprint, dataset: Dataset, path: Path, device: torch.device | str, progress: Progress) -> None:
    model = blueprint.build(dataset.shape, dataset.classes)
    require_classifier(model, dataset.train.images(slice(8)), dataset.classes)
    trainer = Trainer(model.to(device), dataset.train, blueprint.train, blueprint.seed)
    if isinstance(model, nn.Sequential) and isinstance(model[0], Standardise):
        model[0].fit(trainer.train)
    unfinished = path.with_suffix(".unfinished")
    if unfinished.exists():
        trainer.restore(_read_tensors(unfinished), list(read_header(unfinished).history))

    def header() -> Header:
        return Header(blueprint, dataset.shape, dataset.classes, tuple(trainer.history))

    trainer.run(progress, after_epoch=lambda: _write(unfinished, trainer.state(), header()))
    _write(path, model.state_dict(), header())
    unfinished.unlink()
