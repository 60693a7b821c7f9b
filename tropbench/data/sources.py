"""The options of `data=`."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from filelock import FileLock

from tropbench.data.dataset import Dataset, Split, as_dataset, as_split
from tropbench.data.formats import read_dataset
from tropbench.errors import InputError, first_line, require
from tropbench.settings import Choice

_DOWNLOAD_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class Data(Choice):
    def load(self) -> Dataset:
        raise NotImplementedError


@dataclass(frozen=True)
class Mnist(Data):
    """Bundled with the package, so that the default needs no network."""

    name = "mnist"

    def load(self) -> Dataset:
        return read_dataset(Path(__file__).parent / "mnist")


@dataclass(frozen=True)
class Files(Data):
    name = "files"
    path: Path | None = None

    def __post_init__(self) -> None:
        require(self.path, "path is needed with data=files: an .npz file, or a folder of IDX files or images")

    def load(self) -> Dataset:
        assert self.path
        return read_dataset(self.path)


@dataclass(frozen=True)
class _Downloaded(Data):
    """A data set that torchvision fetches into `cache` once."""

    torchvision_name: ClassVar[str]
    files: ClassVar[str]
    """What a machine without a network needs, relative to `cache`."""

    cache: Path = Path("~/.cache/tropbench")

    def load(self) -> Dataset:
        cache = self.cache.expanduser()
        usual_timeout = socket.getdefaulttimeout()
        # torchvision sets no timeout, and a cluster's firewall may never answer.
        socket.setdefaulttimeout(_DOWNLOAD_PATIENCE_SECONDS)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / f"{self.name}.lock"):
                return as_dataset(self._split(cache, train=True), self._split(cache, train=False))
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"cannot get {self.name} ({first_line(error).rstrip(':')}): offline, put {self.files} under {cache}"
            ) from error
        finally:
            socket.setdefaulttimeout(usual_timeout)

    def _split(self, cache: Path, train: bool) -> Split:
        loaded = self._fetch(cache, train=train)
        return as_split(np.asarray(loaded.data), np.asarray(loaded.targets))

    def _fetch(self, cache: Path, **which: Any) -> Any:
        import torchvision  # Takes seconds, which the bundled data should not pay.

        return getattr(torchvision.datasets, self.torchvision_name)(cache, download=True, **which)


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
class Svhn(_Downloaded):
    name = "svhn"
    torchvision_name = "SVHN"
    files = "train_32x32.mat and test_32x32.mat"

    def _split(self, cache: Path, train: bool) -> Split:
        loaded = self._fetch(cache, split="train" if train else "test")
        return as_split(loaded.data, loaded.labels)
