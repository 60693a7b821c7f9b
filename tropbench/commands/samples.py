"""The per-image files that attack and audit write. Images go to disk batch by batch."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from PIL import Image
from torch import Tensor

from tropbench.attacks.selection import Selection
from tropbench.commands.setup import Setup
from tropbench.files import replacing
from tropbench.report.figures import draw_examples
from tropbench.report.tables import write_csv
from tropbench.threat import L2, Norm

_SHOWN = 10


@contextmanager
def collecting(folder: Path, setup: Setup, norm: Norm) -> Iterator[Samples]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as images, tempfile.TemporaryFile(dir=folder) as originals:
        yield Samples(folder, setup, norm, {"images": images, "originals": originals})


class Samples:
    def __init__(self, folder: Path, setup: Setup, norm: Norm, spools: Mapping[str, IO[bytes]]) -> None:
        self.folder, self.setup, self.norm, self.spools = folder, setup, norm, spools
        self.parts: list[dict[str, Tensor]] = []

    def add(self, chosen: Selection, images: Tensor, distance: Tensor, more: Mapping[str, Tensor]) -> None:
        success, predictions = distance.isfinite(), self.setup.victim.logits(images).argmax(1)
        l2 = L2.size((images - chosen.images).flatten(1)).where(success, torch.inf)
        columns = {"index": chosen.indices, "label": chosen.labels, "prediction": predictions, "success": success}
        self.parts.append({**columns, "l2": l2, **more, "distance": distance})
        for spool, pixels in zip(self.spools.values(), (images, chosen.images), strict=True):
            spool.write(pixels.float().contiguous().numpy().data)

    def columns(self) -> dict[str, Tensor]:
        """A column that only some parts have holds distances, which are infinite in the others."""
        names = dict.fromkeys(name for part in self.parts for name in part)
        blanks = [part["distance"].where(part["distance"] == 0, torch.inf) for part in self.parts]
        return {
            name: torch.cat([part.get(name, blank) for part, blank in zip(self.parts, blanks, strict=True)])
            for name in names
        }

    def save(self) -> dict[str, str]:
        """Write samples.csv, adversarial.npz and a picture. Returns the picture's caption."""
        tensors, dataset = self.columns(), self.setup.dataset
        columns = {name: column.tolist() for name, column in tensors.items()}
        columns |= {
            f"{name}_name": [dataset.class_names[each] for each in columns[name]] for name in ("label", "prediction")
        }
        if dataset.test.sources is not None:
            columns["source"] = dataset.test.sources[columns["index"]].tolist()
        write_csv(self.folder / "samples.csv", list(columns), zip(*columns.values(), strict=True))
        self._save_archive(tensors["label"].numpy(), tensors["success"].numpy())

        shown = min(_SHOWN, len(columns["index"]))
        images, originals = (self._first(spool, shown) for spool in self.spools.values())
        after = [
            name if success else "failed"
            for name, success in zip(columns["prediction_name"], columns["success"], strict=True)
        ]
        sizes = [f"{self.norm.label} {size:.3g}" if math.isfinite(size) else "" for size in columns["distance"][:shown]]
        draw_examples(
            self.folder / "examples.png", originals, images, columns["label_name"][:shown], after[:shown], sizes
        )
        return {
            "examples.png": "The first images and their attacks, under the model's prediction. The change is amplified."
        }

    def _first(self, spool: IO[bytes], count: int) -> np.ndarray:
        spool.seek(0)
        shape = self.setup.dataset.shape
        return np.frombuffer(spool.read(4 * count * math.prod(shape)), np.float32).reshape(count, *shape)

    def _save_archive(self, labels: np.ndarray, success: np.ndarray) -> None:
        header = {
            "descr": np.dtype(np.float32).str,
            "fortran_order": False,
            "shape": (len(labels), *self.setup.dataset.shape),
        }
        with replacing(self.folder / "adversarial.npz") as file, zipfile.ZipFile(file, "w") as archive:
            for name, spool in self.spools.items():
                spool.seek(0)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, header)
                    shutil.copyfileobj(spool, member)
            for name, array in {"labels": labels, "success": success}.items():
                with archive.open(f"{name}.npy", "w") as member:
                    npy.write_array(member, array)


def save_pictures(folder: Path, chosen: Selection, targets: Tensor | None, images: Tensor, success: Tensor) -> None:
    """Each success, which lies on the 8-bit grid, as a PNG file in the folder of its true class."""
    for row in success.nonzero()[:, 0].tolist():
        name = f"{chosen.indices[row]}" + ("" if targets is None else f"-to-{targets[row]}")
        pixels = (255 * images[row]).round().byte().permute(1, 2, 0).squeeze(2)
        with replacing(folder / str(int(chosen.labels[row])) / f"{name}.png") as file:
            Image.fromarray(pixels.numpy()).save(file, "PNG")
