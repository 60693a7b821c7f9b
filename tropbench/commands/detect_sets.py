"""The images of `tropbench detect`: clean ones, attacks and their controls, and a user's own."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropbench.attacks import Method
from tropbench.attacks.goal import Goal
from tropbench.attacks.verify import fools, rounded
from tropbench.commands.subject import Selection, Subject
from tropbench.data import as_images
from tropbench.data.formats import MAX_BYTES
from tropbench.detectors.noise import with_noise
from tropbench.errors import InputError, reading, require, require_range
from tropbench.models import logits_of


@dataclass(frozen=True)
class CleanCounts:
    """How many clean images fit the detectors, set their thresholds, and measure their false positives."""

    fit: int = 550
    threshold: int = 2000
    test: int = 450

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            require_range(name, count, 1)

    def draw(self, subject: Subject, taken: Tensor, avoided: Sequence[int] = ()) -> list[Tensor]:
        """Disjoint random indices into the test set, in the order of the fields.

        None is among `taken`, and none among `avoided` while others are left.
        """
        counts = [self.fit, self.threshold, self.test]
        order = torch.randperm(
            len(subject.dataset.test), generator=torch.Generator().manual_seed(subject.settings.seed)
        )
        free = order[~torch.isin(order, taken)]
        require(
            sum(counts) <= len(free),
            f"too few clean images: clean.fit, clean.threshold and clean.test ask for {sum(counts):,}, "
            f"but the test set has {len(free):,} beside the attacked ones",
        )
        free = free[np.argsort(np.isin(free.numpy(), avoided), kind="stable")]
        return list(free[: sum(counts)].split(counts))


@dataclass(frozen=True)
class ImageSet:
    """`sources` are the test images that these came from. Those of the `tried` that did not qualify are left out."""

    kind: str
    kappa: float | None
    sources: Tensor
    images: Tensor
    l2: Tensor
    tried: int

    @classmethod
    def of(
        cls, kind: str, kappa: float | None, sources: Tensor, originals: Tensor, images: Tensor, qualifies: Tensor
    ) -> "ImageSet":
        l2 = (images - originals).flatten(1).norm(dim=1)
        return cls(kind, kappa, sources[qualifies], images[qualifies], l2[qualifies], len(images))


def attacked_sets(subject: Subject, chosen: Selection, gd: Method, kappa: float, clean: ImageSet) -> list[ImageSet]:
    """Attacks on each chosen image towards every other class, and their three controls."""
    rows, targets = (torch.arange(subject.dataset.classes) != chosen.labels[:, None]).nonzero(as_tuple=True)
    aimed = chosen[rows]
    whole, inked = (
        subject.attack(aimed.images, aimed.labels, gd=gd, targets=targets, kappa=kappa, mask=mask)
        for mask in (None, aimed.images > 0)
    )
    # A rounded image that lost some of its lead still fools the model.
    eight_bit = rounded(whole.images)
    survives = whole.success & fools(subject.model, eight_bit, Goal(targets, True, torch.zeros(len(targets))))
    return [
        ImageSet.of("attack", kappa, aimed.indices, aimed.images, whole.images, whole.success),
        ImageSet.of("rounded", kappa, aimed.indices, aimed.images, eight_bit, survives),
        ImageSet.of("ink", kappa, aimed.indices, aimed.images, inked.images, inked.success),
        _noisy(subject, clean, kappa, whole.l2[whole.success]),
    ]


def _noisy(subject: Subject, clean: ImageSet, kappa: float, sizes: Tensor) -> ImageSet:
    """Noise as large as the attacks, on the clean test images. It is harmless where the prediction stays."""
    if not len(sizes):
        return ImageSet("noise", kappa, clean.sources[:0], clean.images[:0], sizes, 0)
    evenly = torch.linspace(0, len(sizes) - 1, len(clean.images)).round().long()
    noisy = with_noise(clean.images, sizes[evenly], torch.Generator().manual_seed(subject.settings.seed))
    before, after = (logits_of(subject.model, images).argmax(1) for images in (clean.images, noisy))
    return ImageSet.of("noise", kappa, clean.sources, clean.images, noisy, before == after)


def read_images(path: Path) -> Tensor:
    """From an attack's run folder, a .npy file, or a .npz file that holds `images` or a single array."""
    if path.is_dir():
        require(
            (path / "adversarial.npz").exists(), f"images {path} is no attack's run folder: it has no adversarial.npz"
        )
        path = path / "adversarial.npz"
    with reading(path, "images"):
        require(path.suffix.lower() in (".npy", ".npz"), f"images {path} must be a run folder, a .npy or a .npz file")
        loaded = np.load(path)
        array = loaded if isinstance(loaded, np.ndarray) else _images_in(loaded, path)
    try:
        return as_images(array[None] if array.ndim == 2 else array)
    except InputError as error:
        raise InputError(f"images {path}: {error}") from None


def attacked_indices(path: Path) -> list[int]:
    """The test images that an attack's run folder began from. Other images' sources are unknown."""
    samples = path / "samples.csv"
    if not samples.exists():
        return []
    with reading(samples, "the attack's samples"), samples.open(newline="") as file:
        return [int(row["index"]) for row in csv.DictReader(file)]


def _images_in(archive: Any, path: Path) -> np.ndarray:
    with archive:
        size = sum(member.file_size for member in archive.zip.infolist())
        require(size <= MAX_BYTES, f"images {path} unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
        names = ["images"] if "images" in archive else list(archive)
        require(len(names) == 1, f"images {path} must hold one array, or one named images; it holds {names}")
        return archive[names[0]]
