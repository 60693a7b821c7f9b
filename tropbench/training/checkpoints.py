"""Trained models on disk: safetensors files that carry their own settings, and some of their own answers."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from tropbench.data.dataset import digest_of
from tropbench.errors import reading, require
from tropbench.execution.precision import strict_float32
from tropbench.files import FORMAT, require_known_format, write_atomically
from tropbench.models import Custom, Model
from tropbench.models.bases import Shape
from tropbench.models.inference import as_logits, device_of, frozen_copy, probe_images, seeded
from tropbench.models.weights import load_state
from tropbench.settings import as_dict, from_dict
from tropbench.store import Evidence, agree
from tropbench.training.blueprint import Blueprint
from tropbench.training.loop import Epoch

ANSWERS = "the trained model's answers"


@dataclass(frozen=True)
class Header:
    blueprint: Blueprint
    shape: Shape
    classes: int
    history: tuple[Epoch, ...]
    class_names: tuple[str, ...] = ()
    held_out: bool = False
    """Whether its test images were set aside from the files that it was trained on."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Header):
    model: nn.Module
    path: Path


@torch.no_grad()
@strict_float32()
def answers(model: nn.Module, shape: Shape, training: bool = False) -> list[list[float]]:
    """The logits of a few fixed images. They change with nearly any change to the weights or to the code."""
    probe = probe_images(shape).to(device_of(model))
    with seeded(0, probe.device):
        return as_logits(frozen_copy(model).train(training)(probe), len(probe)).nan_to_num(0, 0, 0).tolist()


def load_checkpoint(path: Path | str, custom: Custom | None = None) -> Checkpoint:
    """A checkpoint of a custom model needs `custom`."""
    path = Path(path)
    header = read_header(path)
    require_named_code(path, header.blueprint.model, custom is not None)
    blueprint = header.blueprint
    if custom and isinstance(blueprint.model, Custom):
        blueprint = replace(blueprint, model=blueprint.model.with_code_of(custom))
    model = blueprint.build(header.shape, header.classes)
    load_weights(model, header.shape, path)
    return Checkpoint(**vars(header), model=model, path=path)


def load_weights(model: nn.Module, shape: Shape, path: Path) -> None:
    load_state(model.eval(), read_tensors(path), path)
    stored = read_evidence(path).get(ANSWERS)
    require(
        stored is None or agree(stored, answers(model, shape)),
        f"checkpoint {path} no longer gives the answers that it gave when it was trained: the model's code has changed",
    )


def require_named_code(path: Path, stored: Model, is_named: bool, key: str = "model=custom model.factory") -> None:
    """Code is imported only when the user names it, never because a file does."""
    if isinstance(stored, Custom):
        arguments = "".join(f" model.args.{name}={value}" for name, value in stored.args.items())
        require(is_named, f"{path} holds a custom model: add {key}={stored.factory}{arguments}")


def is_checkpoint(path: Path) -> bool:
    """As opposed to a user's own weights."""
    with reading(path, "checkpoint"):
        return path.suffix.lower() == ".safetensors" and "tropbench" in _metadata(path)


def read_header(path: Path) -> Header:
    with reading(path, "checkpoint"):
        stored = read_plain_header(path)
        data = stored["blueprint"].get("data", {})
        if "held_out" not in stored and data.get("name") == "files":  # As 0.2.0 wrote it.
            stored["held_out"], data["split"] = True, "place"
        return from_dict(Header, stored)


def read_plain_header(path: Path) -> dict[str, Any]:
    with reading(path, "checkpoint"):
        stored = json.loads(_metadata(path).get("tropbench", "{}"))
        require_known_format(stored.pop("format", None), path)
        return stored


def read_evidence(path: Path) -> Evidence:
    """Empty for a checkpoint of 0.2.0, and for one whose checksum was dropped because its weights were edited."""
    with reading(path, "checkpoint"):
        metadata = _metadata(path)
        return json.loads(metadata.get("evidence", "{}")) if "sha256" in metadata else {}


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(path, "checkpoint"):
        tensors, stored = safetensors.torch.load_file(path), _metadata(path).get("sha256")
    require(stored in (None, _checksum(tensors)), f"checkpoint {path} is damaged: its weights fail their checksum")
    return tensors


def write_checkpoint(path: Path, tensors: dict[str, Tensor], header: Header, evidence: Evidence) -> None:
    # Copies, because safetensors refuses tied weights and strided tensors.
    plain = {key: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, value in tensors.items()}
    metadata = {"tropbench": json.dumps({"format": FORMAT} | as_dict(header)), "evidence": json.dumps(evidence)}
    write_atomically(path, safetensors.torch.save(plain, metadata | {"sha256": _checksum(plain)}))


def _metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def _checksum(tensors: dict[str, Tensor]) -> str:
    return digest_of(*(tensors[key] for key in sorted(tensors)))
