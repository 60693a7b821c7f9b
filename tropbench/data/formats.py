"""The files that users bring: IDX, .npz and folders of pictures as data sets, and arrays of images."""

import gzip
import re
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from numpy.lib.npyio import NpzFile
from torch import Tensor

from tropbench.data.cifar import is_batch, read_batches
from tropbench.data.dataset import Dataset, Split, as_dataset, as_images, as_split
from tropbench.data.folders import entries, read_picture_folders
from tropbench.data.pictures import Framing
from tropbench.errors import InputError, reading, require

MAX_BYTES = 16 * 2**30

_IDX_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d", re.IGNORECASE)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_dataset(path: Path, framing: Framing) -> Dataset:
    with reading(path, "data"):
        files = [path] if path.is_file() else entries(path)
        if batches := list(filter(is_batch, files)):
            return read_batches(batches)
        if path.is_file():
            return _read_npz(path)
        if any(_IDX_NAME.search(file.name) for file in files):
            return _read_idx_folder(path)
        return read_picture_folders(path, framing)


def holds_data_files(path: Path) -> bool:
    """As opposed to pictures."""
    return path.is_file() or any(is_batch(file) or _IDX_NAME.search(file.name) for file in entries(path))


def read_images(path: Path) -> dict[str, Tensor]:
    """`images`, and perhaps their `originals` and `labels`, from a .npy or .npz file. Empty if it is a data set."""
    with reading(path, "images"):
        if is_batch(path):
            return {}
        require(path.suffix.lower() in (".npy", ".npz"), f"images {path} must be a folder, a .npy or a .npz file")
        arrays = _images_in_npz(path) if path.suffix.lower() == ".npz" else {"images": _read_npy(path)}
    try:
        labels = arrays.pop("labels", None)
        found = {name: as_images(array[None] if array.ndim == 2 else array) for name, array in arrays.items()}
        require(len({each.shape for each in found.values()}) < 2, "images and originals differ in shape")
        return found if labels is None else found | {"labels": as_split(found["images"].numpy(), labels).labels}
    except InputError as error:
        raise InputError(f"images {path}: {error}") from None


def open_npz(path: Path) -> NpzFile:
    """Unlike np.load, this does not take a damaged archive for a pickle."""
    arrays = NpzFile(path.open("rb"), own_fid=True)
    size = sum(member.file_size for member in arrays.zip.infolist()) if arrays.zip else 0
    require(size <= MAX_BYTES, f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
    return arrays


def _read_npy(path: Path) -> np.ndarray:
    array = open_memmap(path, "r")
    require(array.nbytes <= MAX_BYTES, f"{path} is over the limit of {MAX_BYTES >> 30} GiB")
    return array


def _images_in_npz(path: Path) -> dict[str, np.ndarray]:
    with open_npz(path) as arrays:
        if "images" in arrays:
            return {name: arrays[name] for name in ("images", "originals", "labels") if name in arrays}
        if {"x_test", "x_train"} & set(arrays) and len(arrays) > 1:
            return {}
        require(len(arrays) == 1, f"images {path} must hold one array, or one named images; it holds {arrays.files}")
        return {"images": arrays[arrays.files[0]]}


def _read_npz(path: Path) -> Dataset:
    require(path.suffix.lower() == ".npz", f"data {path} must be an .npz file, a batch file of CIFAR, or a folder")
    with open_npz(path) as arrays:

        def split(images: str, labels: str) -> Split | None:
            return as_split(arrays[images], arrays[labels]) if images in arrays or labels in arrays else None

        train, test = split("x_train", "y_train"), split("x_test", "y_test")
        if train is None and test is None:
            train = split("images", "labels")
        require(
            train is not None or test is not None,
            f"data {path} must hold x_test and y_test, perhaps with x_train and y_train, or images and labels; "
            f"it holds {', '.join(arrays) or 'nothing'}",
        )
        return as_dataset(train, test)


def _read_idx_folder(folder: Path) -> Dataset:
    def split(part: str) -> Split | None:
        is_there = any((found := _IDX_NAME.search(file.name)) and found[1].lower() in part for file in entries(folder))
        return (
            as_split(*(_read_idx(_find_idx(folder, part, kind)) for kind in ("images", "labels"))) if is_there else None
        )

    return as_dataset(split("train"), split("t10k|test"))


def _find_idx(folder: Path, part: str, content: str) -> Path:
    name = re.compile(rf"({part})[-_.]{content}[-_.]idx\d", re.IGNORECASE)
    found = [file for file in entries(folder) if file.is_file() and name.search(file.name)]
    require(found, f"{folder} has no IDX file named like {part.partition('|')[0]}-{content}-idx…-ubyte")
    distinct = {file.name.removesuffix(".gz") for file in found}
    require(len(distinct) == 1, f"{folder} holds several data sets ({', '.join(sorted(distinct))}): keep one")
    return found[0]


def _read_idx(path: Path) -> np.ndarray:
    with reading(path, "IDX file"):
        raw = path.read_bytes()
        # Browsers unpack a download and leave its name, so the name does not tell.
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        require(len(raw) > 3 and raw[:2] == b"\0\0" and raw[2] in _IDX_TYPES, f"{path} is not an IDX file")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        values = np.frombuffer(raw, _IDX_TYPES[raw[2]], offset=4 + shape.nbytes)
        require(values.size == shape.prod(), f"{path} holds {values.size:,} of its {shape.prod():,} values")
        return values.reshape(shape)
