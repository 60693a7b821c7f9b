"""Folders of pictures: which are the training and the test set, and which class each picture has."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from tropbench.data.dataset import UNLABELLED, Dataset, Split
from tropbench.data.pictures import Framing, Pictures, open_file
from tropbench.errors import require

_LITTER = re.compile(r"\.|__MACOSX$|Thumbs\.db$|desktop\.ini$", re.IGNORECASE)
"""What operating systems and notebooks drop into folders."""
_TRAIN = re.compile(r"(.*[-_ ])?train(ing)?([-_ ]?(set|data|images)|\d*)", re.IGNORECASE)
_TESTS = [
    re.compile(rf"(.*[-_ ])?({name})([-_ ]?(set|data|images)|\d*)", re.IGNORECASE)
    for name in ("test|testing", "val|valid|validation", "eval|evaluation|dev")
]
_UNREADABLE_PICTURES = {".heic", ".heif", ".jxl", ".svg", ".dcm", ".dng", ".cr2", ".nef"}
_NOT_PICTURES = {".h5", ".hdf", ".pdf", ".mpg", ".mpeg", ".bufr", ".grib"}
"""Pillow knows these, but cannot read them."""


def entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not _LITTER.match(entry.name))


def read_picture_folders(root: Path, framing: Framing) -> Dataset:
    passed_over: list[str] = []
    train, test = _parts(root, passed_over)
    found = [_by_class(folder, passed_over) for folder in (train, test) if folder]
    require(all(found), f"{root} holds neither IDX files, nor CIFAR's batch files, nor pictures")
    names = [name for name in found[0] if name]
    for name in found[-1]:
        require(
            name in found[0], f"class {name!r} in {test} has no training images" if name else f"{test} has no classes"
        )
    names = sorted(names, key=int) if all(map(str.isdecimal, names)) else names
    numbers = {name: number for number, name in enumerate(names)} | {"": UNLABELLED}
    by_split = [
        [(path, numbers[name]) for name in sorted(own, key=numbers.__getitem__) for path in own[name]] for own in found
    ]
    paths, labels = zip(*(pair for pairs in by_split for pair in pairs), strict=True)
    whole = Split(
        Pictures.of(np.array(paths, object), open_file, framing), torch.tensor(labels), np.array(paths, object)
    )
    first = len(by_split[0]) if len(found) == 2 else 0
    return Dataset(
        whole.subset(slice(first)),
        whole.subset(slice(first, None)),
        tuple(names),
        is_undivided=len(found) == 1 and (train is not None or test == root),
        passed_over=tuple(passed_over),
    )


def read_pictures(folder: Path, framing: Framing) -> tuple[Pictures, list[str]]:
    """All the pictures below a folder, and the files that are none."""
    passed_over: list[str] = []
    paths = list(_pictures_below(folder, passed_over))
    require(paths, f"{folder} holds no pictures, and no adversarial.npz of an attack")
    return Pictures.of(np.array(paths, object), open_file, framing), passed_over


def _parts(root: Path, passed_over: list[str]) -> tuple[Path | None, Path | None]:
    """The training and the test folder. Without either, the root is one set. A class may be named train, too."""
    classes = {
        folder: {each.name for each in entries(folder) if each.is_dir()} for folder in entries(root) if folder.is_dir()
    }
    train = next((folder for folder, own in classes.items() if own and _TRAIN.fullmatch(folder.name)), None)
    others = [folder for folder in classes if folder != train and (not train or classes[folder] & classes[train])]
    named = [folder for pattern in _TESTS for folder in others if classes[folder] and pattern.fullmatch(folder.name)]
    is_a_class = (
        train and not others and not all(any(p.fullmatch(f.name) for p in _TESTS) for f in classes if f != train)
    )
    if is_a_class or not (train or (named and len(named) == len(classes))):
        return None, root
    require(
        named or len(others) < 2,
        f"cannot tell which of {', '.join(each.name for each in others)} in {root} is the test set: name it test",
    )
    test = next(iter(named or others), None)
    passed_over += [str(entry) for entry in entries(root) if entry not in (train, test)]
    return train, test


def _by_class(folder: Path, passed_over: list[str]) -> dict[str, list[str]]:
    """Pictures that lie in no class's folder have the empty name."""
    inside = entries(folder)
    found = {entry.name: list(_pictures_below(entry, passed_over)) for entry in inside if entry.is_dir()}
    loose = [str(entry) for entry in inside if not entry.is_dir() and _is_picture(str(entry), passed_over)]
    if loose and not any(found.values()):
        return {"": loose}
    for name, paths in found.items():
        require(paths, f"{folder / name} holds no pictures")
    passed_over += loose
    return found


def _pictures_below(folder: Path, passed_over: list[str]) -> Iterator[str]:
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = sorted(name for name in folders if not _LITTER.match(name))
        paths = (f"{parent}{os.sep}{name}" for name in sorted(files) if not _LITTER.match(name))
        yield from (path for path in paths if _is_picture(path, passed_over))


def _raise(error: OSError) -> None:
    raise error


def _is_picture(path: str, passed_over: list[str]) -> bool:
    """By its ending where that tells, since opening every file of a large folder takes too long."""
    suffix = "." + path.rpartition(".")[2].lower()
    require(
        suffix not in _UNREADABLE_PICTURES or suffix in Image.registered_extensions(),
        f"Pillow cannot read {path}: convert it",
    )
    if suffix not in _NOT_PICTURES:
        if suffix in Image.registered_extensions():
            return True
        try:
            with Image.open(path):
                return True
        except UnidentifiedImageError:
            pass
    passed_over.append(path)
    return False
