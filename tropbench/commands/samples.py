"""The per-image files that attack and audit write."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from tropbench.attacks import AttackResult
from tropbench.attacks.selection import Selection
from tropbench.commands.setup import Setup
from tropbench.files import replacing, write_arrays
from tropbench.report.figures import draw_examples
from tropbench.report.tables import write_csv
from tropbench.threat import L2

_SHOWN = 10


def save_samples(
    folder: Path,
    setup: Setup,
    chosen: Selection,
    images: Tensor,
    distance: Tensor,
    norm: str,
    more: Mapping[str, Tensor],
) -> dict[str, str]:
    """Write samples.csv with `more` columns, adversarial.npz and a picture. Returns the picture's caption."""
    success, predictions = distance.isfinite(), setup.victim.logits(images).argmax(1)
    l2 = L2.size((images - chosen.images).flatten(1)).where(success, torch.inf)
    columns = {"index": chosen.indices, "label": chosen.labels, "prediction": predictions, "success": success, "l2": l2}
    columns |= {**more, "distance": distance}
    write_csv(
        folder / "samples.csv", list(columns), zip(*(column.tolist() for column in columns.values()), strict=True)
    )
    arrays = {"images": images, "originals": chosen.images, "labels": chosen.labels, "success": success}
    write_arrays(folder / "adversarial.npz", {name: tensor.numpy() for name, tensor in arrays.items()})

    names = setup.dataset.class_names
    before = [names[label] for label in chosen.labels[:_SHOWN]]
    after = [names[predictions[row]] if success[row] else "failed" for row in range(len(before))]
    sizes = [f"{norm} {size:.3g}" if math.isfinite(size) else "" for size in distance[:_SHOWN].tolist()]
    pictures = chosen.images[:_SHOWN].numpy(), images[:_SHOWN].numpy()
    draw_examples(folder / "examples.png", *pictures, before, after, sizes)
    return {
        "examples.png": "The first images and their attacks, under the model's prediction. The change is amplified."
    }


def save_pictures(folder: Path, chosen: Selection, targets: Tensor | None, result: AttackResult) -> None:
    """Each success, which lies on the 8-bit grid, as a PNG file in the folder of its true class."""
    for row in result.success.nonzero()[:, 0].tolist():
        name = f"{chosen.indices[row]}" + ("" if targets is None else f"-to-{targets[row]}")
        pixels = (255 * result.images[row]).round().byte().permute(1, 2, 0).squeeze(2)
        with replacing(folder / str(int(chosen.labels[row])) / f"{name}.png") as file:
            Image.fromarray(pixels.numpy()).save(file, "PNG")
