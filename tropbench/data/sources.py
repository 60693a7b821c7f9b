"""The options of `data=`."""

import socket
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from filelock import FileLock

from tropbench.data.classes import Classes, in_given_order
from tropbench.data.dataset import Dataset, as_dataset, as_split
from tropbench.data.formats import read_dataset
from tropbench.data.pictures import Framing
from tropbench.errors import InputError, first_line, require
from tropbench.settings import Choice

_DOWNLOAD_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class Data(Choice, Framing):
    classes: Classes = field(default=None, kw_only=True)

    @property
    def framing(self) -> Framing:
        return Framing(**{each.name: getattr(self, each.name) for each in fields(Framing)})

    def read(self) -> Dataset:
        """As the files have it."""
        raise NotImplementedError

    def load(self) -> Dataset:
        return self.prepared(self.read(), for_training=True)

    def prepared(self, dataset: Dataset, for_training: bool) -> Dataset:
        """Where the files name no test set, some images are held out `for_training`, and otherwise all are tested."""
        require(self.size or (self.crop, self.squash) == (1, False), "data.crop and data.squash need data.size")
        dataset = in_given_order(self.divided(dataset) if for_training else dataset, self.classes)
        return replace(
            dataset, train=dataset.train.framed(self.framing), test=dataset.test.mixed().framed(self.framing)
        )

    def divided(self, dataset: Dataset) -> Dataset:
        return dataset.divided()


@dataclass(frozen=True)
class Mnist(Data):
    """Bundled with the package, so that the default needs no network."""

    name = "mnist"

    def read(self) -> Dataset:
        return read_dataset(Path(__file__).parent / "mnist", self.framing)


@dataclass(frozen=True)
class Files(Data):
    name = "files"
    path: Path | None = None
    split: Literal["content", "place"] = "content"
    """What decides which images are held out. Checkpoints of 0.2.0 bring `place`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.path, "path is needed with data=files: an .npz file, or a folder of pictures or of data files")

    def read(self) -> Dataset:
        assert self.path
        return read_dataset(Path(self.path), self.framing)

    def divided(self, dataset: Dataset) -> Dataset:
        return dataset.divided(by_place=self.split == "place")


@dataclass(frozen=True)
class _Downloaded(Data):
    """A data set that torchvision fetches into `cache` once."""

    torchvision_name: ClassVar[str]
    files: ClassVar[str]
    """What a machine without a network needs, relative to `cache`."""
    labels: ClassVar[str] = "targets"

    cache: Path = Path("~/.cache/tropbench")

    def read(self) -> Dataset:
        cache = self.cache.expanduser()
        with suppress(OSError, RuntimeError):  # The files may be there, in a folder that cannot be written to.
            return self._dataset(cache, download=False)
        usual_timeout = socket.getdefaulttimeout()
        # torchvision sets no timeout, and a cluster's firewall may never answer.
        socket.setdefaulttimeout(_DOWNLOAD_PATIENCE_SECONDS)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / f"{self.name}.lock"):
                return self._dataset(cache, download=True)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"cannot get {self.name} ({first_line(error).rstrip(':')}): offline, put {self.files} under {cache}"
            ) from error
        finally:
            socket.setdefaulttimeout(usual_timeout)

    def _dataset(self, cache: Path, download: bool) -> Dataset:
        import torchvision  # Takes seconds, which the bundled data should not pay.

        kind = getattr(torchvision.datasets, self.torchvision_name)
        parts = [kind(cache, download=download, **self._part(train)) for train in (True, False)]
        train, test = (as_split(np.asarray(part.data), np.asarray(getattr(part, self.labels))) for part in parts)
        return as_dataset(train, test, getattr(parts[0], "classes", None))

    def _part(self, train: bool) -> dict[str, Any]:
        return {"train": train}


_IDX_FILES = "{train,t10k}-{images-idx3,labels-idx1}-ubyte (four files, unpacked)"


@dataclass(frozen=True)
class FashionMnist(_Downloaded):
    name = "fashion_mnist"
    torchvision_name = "FashionMNIST"
    files = f"FashionMNIST/raw/{_IDX_FILES}"


@dataclass(frozen=True)
class Kmnist(_Downloaded):
    name = "kmnist"
    torchvision_name = "KMNIST"
    files = f"KMNIST/raw/{_IDX_FILES}"


@dataclass(frozen=True)
class Cifar10(_Downloaded):
    name = "cifar10"
    torchvision_name = "CIFAR10"
    files = "cifar-10-python.tar.gz"


@dataclass(frozen=True)
class Cifar100(_Downloaded):
    name = "cifar100"
    torchvision_name = "CIFAR100"
    files = "cifar-100-python.tar.gz"


@dataclass(frozen=True)
class Svhn(_Downloaded):
    name = "svhn"
    torchvision_name = "SVHN"
    files = "train_32x32.mat and test_32x32.mat"
    labels = "labels"

    def _part(self, train: bool) -> dict[str, Any]:
        return {"split": "train" if train else "test"}
