"""Images and labels in one form, however they were stored."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropbench.data.pictures import Framing, Pictures, open_file, open_row
from tropbench.errors import require
from tropbench.store import file_digest, key

MAX_CLASSES = 10_000
TEST_SHARE = 0.2
"""Held out for testing where the files name no test set."""
UNLABELLED = -1

_CHANNEL_COUNTS = (1, 3)
_PIXELS_AT_ONCE, _PIXELS_IN_MEMORY = 2**22, 2**29


@dataclass(frozen=True)
class Split:
    """`pixels` is (count, channels, height, width): 8-bit where that loses nothing, else float32."""

    pixels: Tensor | Pictures
    labels: Tensor
    sources: np.ndarray | None = None
    """Each image's file, or its row in its file, where that differs from its place here."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[1:])

    def images(self, index: Any = slice(None)) -> Tensor:
        """The chosen images as float32 in [0, 1]."""
        return _unit_range(self.pixels[index])

    def batches(self) -> tuple[Tensor, ...]:
        """All indices, in parts that are small enough to read at once."""
        return torch.arange(len(self)).split(max(1, _PIXELS_AT_ONCE // int(np.prod(self.shape))))

    def subset(self, index: Any) -> Split:
        rows = torch.arange(len(self))[index]
        pixels = self.pixels.subset(rows) if isinstance(self.pixels, Pictures) else self.pixels[index]
        return Split(pixels, self.labels[rows], None if self.sources is None else self.sources[rows.numpy()])

    def in_memory(self, device: torch.device | None = None) -> Split:
        """Decoded once and for all, if it is small enough."""
        if self.pixels.numel() > _PIXELS_IN_MEMORY:
            return self
        return replace(self, pixels=self.pixels[:].to(device), labels=self.labels.to(device))

    def framed(self, framing: Framing) -> Split:
        is_changed = framing.size or framing.channels not in (None, self.shape[0])
        if isinstance(self.pixels, Pictures) or not is_changed or not len(self):
            return self
        require(self.pixels.dtype == torch.uint8, "data.size and data.channels need 8-bit images, and these are finer")
        framing = replace(framing, channels=framing.channels or (3 if self.shape[0] == 3 else 1))
        return replace(self, pixels=Pictures.of(np.arange(len(self)), partial(open_row, self.pixels), framing))

    def mixed(self) -> Split:
        """If it is sorted by class: in an order whose first images cover the classes, in their proportions."""
        labels = self.labels.numpy()
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        by_chance = len(labels) - counts @ counts / len(labels)
        if len(counts) in (1, len(labels)) or np.count_nonzero(np.diff(labels)) >= max(len(counts), by_chance / 2):
            return self
        random = np.random.default_rng(0)
        ranks = np.argsort(np.lexsort((random.random(len(labels)), classes))) - (counts.cumsum() - counts)[classes]
        order = np.argsort((ranks + random.random(len(counts))[classes] / 2) / counts[classes], kind="stable")
        sources = np.arange(len(self)) if self.sources is None else self.sources
        return replace(self, sources=sources).subset(torch.from_numpy(order))

    def contents(self) -> list[bytes]:
        """For each image, a digest that depends on nothing else."""
        if self._files is not None:
            return [file_digest(Path(path), "image").encode() for path in self._files]
        return [hashlib.sha256(image.numpy()).digest() for rows in self.batches() for image in self.pixels[rows]]

    def digest(self) -> str:
        if isinstance(self.pixels, Tensor):
            return digest_of(self.pixels, self.labels)
        if self.pixels.framing.size and self._files is not None:  # Decoding every photo would take too long.
            return key(
                self.pixels.framing, digest_of(self.labels), hashlib.sha256(b"".join(self.contents())).hexdigest()
            )
        digest = hashlib.sha256(f"{torch.uint8}{self.pixels.shape}".encode())
        for rows in self.batches():
            digest.update(self.pixels[rows].numpy().data)
        return digest_of(self.labels, start=digest)

    def stamp(self) -> str:
        """Like `digest`, but it knows a file by its name, size and time, and so reads none."""
        if self._files is None:
            return self.digest()
        stats = ((path, (stat := Path(path).stat()).st_size, stat.st_mtime_ns) for path in self._files)
        return key(zlib.crc32(repr(list(stats)).encode()), digest_of(self.labels))

    @property
    def _files(self) -> np.ndarray | None:
        return self.pixels.sources if isinstance(self.pixels, Pictures) and self.pixels.open is open_file else None


@dataclass(frozen=True)
class Dataset:
    train: Split
    """Empty where the files have none."""
    test: Split
    class_names: tuple[str, ...]
    is_undivided: bool = False
    """The files name no test set, so all images stand in `test` until some are needed for training."""
    is_held_out: bool = False
    """They named none, and `test` was set aside from them."""
    passed_over: tuple[str, ...] = ()
    """Files and folders beside the data that are no part of it."""

    def __post_init__(self) -> None:
        is_alike = not len(self.train) or self.train.shape == self.shape
        require(is_alike, f"training images are {self.train.shape}, but test images are {self.shape}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.test.shape

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @cached_property
    def digest(self) -> str:
        """Identifies what a model learns from, wherever the files lie."""
        return self.train.digest()

    def divided(self, by_place: bool = False) -> Dataset:
        """With a training set. An image's side depends on its content alone, so adding files moves none.

        Release 0.2.0 divided `by_place`, and its checkpoints must be tested on what they did not see.
        """
        whole = self.test
        require(self.class_names, "these pictures lie in no class's folder, so nothing can be trained on them")
        require(self.classes >= 2, "the data has only one class")
        if not self.is_undivided:
            return self
        if by_place:
            order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))
            test, train = order.tensor_split([round(TEST_SHARE * len(whole))])
        else:
            is_tested = torch.tensor([zlib.crc32(content) < TEST_SHARE * 2**32 for content in whole.contents()])
            train, test = (~is_tested).nonzero()[:, 0], is_tested.nonzero()[:, 0]
        require(len(train) and len(test), f"{len(whole)} images are too few to split into a training and a test set")
        whole = replace(whole, sources=np.arange(len(whole))) if whole.sources is None else whole
        return replace(self, train=whole.subset(train), test=whole.subset(test), is_undivided=False, is_held_out=True)

    def named(self, names: Sequence[str]) -> Dataset:
        return replace(self, class_names=tuple(names))

    def renumbered(self, names: Sequence[str]) -> Dataset:
        """With these classes, among which are all its own."""
        if tuple(names) == self.class_names:
            return self
        places = {name: place for place, name in reversed(list(enumerate(names)))}
        numbers = torch.tensor([*(places[name] for name in self.class_names), UNLABELLED])
        train, test = (replace(split, labels=numbers[split.labels]) for split in (self.train, self.test))
        return replace(self, train=train, test=test, class_names=tuple(names))


def digest_of(*tensors: Tensor, start: Any = None) -> str:
    digest = start or hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(
            tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()


def as_images(array: np.ndarray) -> Tensor:
    """A stack of 8-bit or [0, 1] images, with the channel axis first, last or absent, as float32 (N, C, H, W)."""
    return _unit_range(_as_pixels(array))


def as_split(images: np.ndarray, labels: np.ndarray) -> Split:
    pixels, numbers = _as_pixels(images), _as_labels(labels)
    require(len(pixels) == len(numbers), f"there are {len(pixels)} images but {len(numbers)} labels")
    return Split(pixels, numbers)


def as_dataset(train: Split | None, test: Split | None, names: Sequence[str] | None = None) -> Dataset:
    """Without `names`, the classes are the labels that occur. One set alone goes into `test`."""
    first = train if test is None else test
    assert first is not None
    both = (first.subset(slice(0)) if train is None or test is None else train), first
    labels = torch.cat([split.labels for split in both]).unique()
    if names:
        require(labels[-1] < len(names), f"label {labels[-1]} has no name among the {len(names)} classes")
        return Dataset(*both, tuple(names), test is None)
    train, first = (replace(split, labels=torch.searchsorted(labels, split.labels)) for split in both)
    return Dataset(train, first, tuple(map(str, labels.tolist())), test is None)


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
