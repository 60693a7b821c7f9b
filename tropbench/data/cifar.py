"""CIFAR's batch files, in their Python and their binary version."""

import codecs
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from tropbench.data.dataset import Dataset, Split, as_dataset, as_split
from tropbench.errors import InputError, reading

_TRAIN, _TEST = re.compile(r"(data_batch_\d+|train)(\.bin)?"), re.compile(r"(test_batch|test)(\.bin)?")
_PIXELS = 3 * 32 * 32


class _ArraysOnly(pickle.Unpickler):
    """The Python version is pickled. Nothing but arrays may be built from it, so that no code runs."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"ndarray": np.ndarray, "dtype": np.dtype, "_reconstruct": np.empty(0).__reduce__()[0]}
        allowed["_frombuffer"] = np.empty(0).__reduce_ex__(5)[0]
        if module.partition(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: codecs.latin_1_encode(text)[0]
        raise InputError(f"a batch file may hold only arrays, but this one names {module}.{name}")


def is_batch(path: Path) -> bool:
    return path.is_file() and bool(_TRAIN.fullmatch(path.name) or _TEST.fullmatch(path.name))


def read_batches(files: list[Path]) -> Dataset:
    train, test = (_joined([file for file in files if pattern.fullmatch(file.name)]) for pattern in (_TRAIN, _TEST))
    return as_dataset(train, test, _names(files[0].parent))


def _joined(files: list[Path]) -> Split | None:
    if not files:
        return None
    pixels, labels = map(np.concatenate, zip(*map(_read, files), strict=True))
    return as_split(pixels, labels)


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with reading(path, "batch file"):
        if path.suffix == ".bin":
            # A record of CIFAR-100 has a coarse label before the fine one.
            records = np.fromfile(path, np.uint8).reshape(-1, _PIXELS + (1 if "batch" in path.name else 2))
            return records[:, -_PIXELS:].reshape(-1, 3, 32, 32), records[:, -_PIXELS - 1]
        batch = _unpickled(path)
        return batch["data"].reshape(-1, 3, 32, 32), np.array(batch.get("fine_labels") or batch["labels"])


def _names(folder: Path) -> list[str] | None:
    for path in filter(
        Path.is_file, map(folder.joinpath, ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt"))
    ):
        with reading(path, "class names"):
            if path.suffix == ".txt":
                return path.read_text("utf-8").split()
            meta = _unpickled(path)
            return list(map(_text, meta.get("fine_label_names") or meta["label_names"]))
    return None


def _unpickled(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {_text(key): value for key, value in _ArraysOnly(file, encoding="latin1").load().items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
