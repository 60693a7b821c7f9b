"""Images and labels in one form, however they were stored."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropbench.errors import require

MAX_CLASSES = 10_000
_CHANNEL_COUNTS = (1, 3)


@dataclass(frozen=True)
class Split:
    """`pixels` is (count, channels, height, width): 8-bit where that loses nothing, else float32."""

    pixels: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, index: Any = slice(None)) -> Tensor:
        """The chosen images as float32 in [0, 1]."""
        return _unit_range(self.pixels[index])

    def subset(self, index: Any) -> "Split":
        return Split(self.pixels[index], self.labels[index])


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    class_names: tuple[str, ...]

    def __post_init__(self) -> None:
        test_shape = tuple(self.test.pixels.shape[1:])
        require(self.shape == test_shape, f"training images are {self.shape}, but test images are {test_shape}")
        require(self.classes >= 2, "the data has only one class")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train.pixels.shape[1:])

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @cached_property
    def digest(self) -> str:
        """Identifies what a model learns from, wherever the files lie."""
        return digest_of(self.train.pixels, self.train.labels)


def digest_of(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def as_images(array: np.ndarray) -> Tensor:
    """A stack of 8-bit or [0, 1] images, with the channel axis first, last or absent, as float32 (N, C, H, W)."""
    return _unit_range(_as_pixels(array))


def as_split(images: np.ndarray, labels: np.ndarray) -> Split:
    pixels, numbers = _as_pixels(images), _as_labels(labels)
    require(len(pixels) == len(numbers), f"there are {len(pixels)} images but {len(numbers)} labels")
    return Split(pixels, numbers)


def as_dataset(train: Split, test: Split) -> Dataset:
    """A data set whose classes are named by their numbers."""
    classes = int(max(train.labels.max(), test.labels.max())) + 1
    return Dataset(train, test, tuple(map(str, range(classes))))


def _unit_range(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def _as_pixels(array: np.ndarray) -> Tensor:
    require(array.dtype.kind in "buif", f"images must be numbers, got {array.dtype}")
    require(array.size > 0, "there are no images")
    array = _channels_first(array)
    low, high = array.min(), array.max()
    if array.dtype.kind in "ui":
        require(low >= 0 and high <= 255, f"whole-number pixels must lie in 0..255, got {low}..{high}")
        require(high != 1, "whole-number pixels are read as 0..255, but these are 0 or 1: save them as floats")
        return torch.from_numpy(np.array(array, np.uint8, order="C"))
    require(low >= 0 and high <= 1, f"float pixels must lie in [0, 1], got {low:g} to {high:g}")
    pixels = torch.from_numpy(np.array(array, np.float32, order="C"))
    # 8-bit images saved as floats become 8-bit again, so that both files give the very same result.
    if all((255 * part - (255 * part).round()).abs().max() < 1e-4 for part in pixels.split(1024)):
        return pixels.mul_(255).round_().to(torch.uint8)
    return pixels


def _channels_first(array: np.ndarray) -> np.ndarray:
    require(
        array.ndim in (3, 4),
        f"images must be (count, height, width), with or without channels, got {array.shape}",
    )
    if array.ndim == 3:
        return array[:, None]
    first, last = array.shape[1] in _CHANNEL_COUNTS, array.shape[3] in _CHANNEL_COUNTS
    require(first != last, f"cannot tell which axis of {array.shape} holds the 1 or 3 channels")
    return array if first else array.transpose(0, 3, 1, 2)


def _as_labels(labels: np.ndarray) -> Tensor:
    require(labels.dtype.kind in "buif", f"labels must be class numbers, got {labels.dtype}")
    if labels.ndim == 2 and labels.shape[1] > 1:
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
        require(one_hot, f"labels of shape {labels.shape} must be one-hot rows")
        labels = labels.argmax(1)
    labels = labels.reshape(-1).astype(np.float64)
    whole = (labels == labels.round()) & (labels >= 0) & (labels < MAX_CLASSES)
    require(whole.all(), f"labels must be whole numbers from 0 to {MAX_CLASSES - 1:,}, got {labels[~whole][:1]}")
    return torch.from_numpy(labels).long()
