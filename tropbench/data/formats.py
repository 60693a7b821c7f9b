"""The files that users bring: IDX, .npz and folders of pictures as data sets, and arrays of images."""

import gzip
import re
from pathlib import Path

import numpy as np
import torch
from numpy.lib.format import open_memmap
from numpy.lib.npyio import NpzFile
from PIL import Image, ImageOps
from torch import Tensor

from tropbench.data.dataset import Dataset, Split, as_dataset, as_images, as_split
from tropbench.errors import InputError, reading, require

MAX_BYTES = 16 * 2**30
TEST_SHARE = 0.2
"""Held out for testing where the files name no test set."""

_IDX_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d", re.IGNORECASE)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


def read_dataset(path: Path) -> Dataset:
    with reading(path, "data"):
        if path.is_file():
            return _read_npz(path)
        if any(_IDX_NAME.search(file.name) for file in _entries(path)):
            return _read_idx_folder(path)
        return _read_picture_folders(path)


def read_images(path: Path) -> dict[str, Tensor]:
    """`images`, from a .npy file or from a .npz file that holds them or one array. An attack's has `originals` too."""
    with reading(path, "images"):
        require(path.suffix.lower() in (".npy", ".npz"), f"images {path} must be a run folder, a .npy or a .npz file")
        arrays = _images_in_npz(path) if path.suffix.lower() == ".npz" else {"images": _read_npy(path)}
    try:
        return {name: as_images(array[None] if array.ndim == 2 else array) for name, array in arrays.items()}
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
        if {"images", "originals", "success"} <= set(arrays):
            return {name: arrays[name] for name in ("images", "originals")}
        names = ["images"] if "images" in arrays else arrays.files
        require(len(names) == 1, f"images {path} must hold one array, or one named images; it holds {names}")
        return {"images": arrays[names[0]]}


def _entries(folder: Path) -> list[Path]:
    """Leave out what operating systems and notebooks drop into folders."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def _hold_out(whole: Split) -> tuple[Split, Split]:
    require(len(whole) >= 5, f"{len(whole)} images are too few to split into a training and a test set")
    order = _fixed_shuffle(len(whole))
    tested = round(TEST_SHARE * len(whole))
    return whole.subset(order[tested:]), whole.subset(order[:tested])


def _fixed_shuffle(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _read_npz(path: Path) -> Dataset:
    require(path.suffix.lower() == ".npz", f"data {path} must be an .npz file or a folder")
    with open_npz(path) as arrays:
        if {"x_train", "y_train", "x_test", "y_test"} <= set(arrays):
            return as_dataset(*(as_split(arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test")))
        require(
            {"images", "labels"} <= set(arrays),
            f"data {path} must hold x_train, y_train, x_test and y_test, or images and labels; "
            f"it holds {', '.join(arrays) or 'nothing'}",
        )
        return as_dataset(*_hold_out(as_split(arrays["images"], arrays["labels"])))


def _read_idx_folder(folder: Path) -> Dataset:
    return as_dataset(
        *(
            as_split(_read_idx(_find_idx(folder, part, "images")), _read_idx(_find_idx(folder, part, "labels")))
            for part in ("train", "t10k|test")
        )
    )


def _find_idx(folder: Path, part: str, content: str) -> Path:
    name = re.compile(rf"({part})[-_.]{content}[-_.]idx\d", re.IGNORECASE)
    found = [file for file in _entries(folder) if file.is_file() and name.search(file.name)]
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


def _read_picture_folders(root: Path) -> Dataset:
    folders = {entry.name.lower(): entry for entry in _entries(root) if entry.is_dir()}
    train = folders.get("train") or folders.get("training")
    test = next((folders[name] for name in ("test", "testing", "val", "valid", "validation") if name in folders), None)
    names = _class_names(train or root)
    require(names, f"{root} holds neither IDX files nor a folder of PNG or JPEG images for each class")
    if train and test:
        files = [_labelled_files(folder, names) for folder in (train, test)]
        whole = _read_pictures(files[0] + files[1])
        # Attacks take the first test images, which should not all be of the first class.
        tested = len(files[0]) + _fixed_shuffle(len(files[1]))
        return Dataset(whole.subset(slice(len(files[0]))), whole.subset(tested), names)
    return Dataset(*_hold_out(_read_pictures(_labelled_files(train or root, names))), names)


def _class_names(folder: Path) -> tuple[str, ...]:
    names = [entry.name for entry in _entries(folder) if entry.is_dir()]
    return tuple(sorted(names, key=int) if all(map(str.isdecimal, names)) else names)


def _labelled_files(folder: Path, names: tuple[str, ...]) -> list[tuple[Path, int]]:
    files = []
    for name in _class_names(folder):
        require(name in names, f"class {name!r} in {folder} has no training images")
        pictures = [file for file in _entries(folder / name) if file.suffix.lower() in _PICTURE_SUFFIXES]
        require(pictures, f"{folder / name} holds no PNG or JPEG images")
        files += [(file, names.index(name)) for file in pictures]
    require(files, f"{folder} holds no folder of images for any class")
    return files


def _read_pictures(files: list[tuple[Path, int]]) -> Split:
    first = _read_picture(files[0][0])
    size = len(files) * first.nbytes
    require(size <= MAX_BYTES, f"the images need {size >> 30} GiB, over the limit of {MAX_BYTES >> 30}")
    stack = np.empty((len(files), *first.shape), np.uint8)
    for row, (file, _) in enumerate(files):
        picture = _read_picture(file)
        if picture.shape != first.shape:
            raise InputError(f"{file} is {picture.shape[:2]} pixels, but {files[0][0]} is {first.shape[:2]}")
        stack[row] = picture
    is_grey = all((picture == picture[..., :1]).all() for picture in stack)
    return as_split(stack[..., 0] if is_grey else stack, np.array([label for _, label in files]))


def _read_picture(path: Path) -> np.ndarray:
    """(height, width, 3), upright and 8-bit."""
    with reading(path, "image"), Image.open(path) as opened:
        picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I"):
            # Pillow would clip 16-bit grey at 255, not scale it.
            picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
        colours = np.asarray(picture.convert("RGBA"))
    require(colours[..., 3].min() == 255, f"{path} has transparent pixels: save it on a background")
    return colours[..., :3]
