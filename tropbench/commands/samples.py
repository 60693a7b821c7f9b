"""The per-image files that attack and audit write."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from tropbench.attacks.selection import Selection
from tropbench.commands.setup import Setup
from tropbench.files import write_arrays
from tropbench.report.figures import draw_examples
from tropbench.report.tables import write_csv

_SHOWN = 10


def save_samples(
    folder: Path, setup: Setup, chosen: Selection, images: Tensor, l2: Tensor, more: Mapping[str, Tensor]
) -> dict[str, str]:
    """Write samples.csv with `more` columns, adversarial.npz and a picture. Returns the picture's caption."""
    success, predictions = l2.isfinite(), setup.victim.logits(images).argmax(1)
    columns = {"index": chosen.indices, "label": chosen.labels, "prediction": predictions, "success": success, "l2": l2}
    columns |= more
    write_csv(
        folder / "samples.csv", list(columns), zip(*(column.tolist() for column in columns.values()), strict=True)
    )
    arrays = {"images": images, "originals": chosen.images, "labels": chosen.labels, "success": success}
    write_arrays(folder / "adversarial.npz", {name: tensor.numpy() for name, tensor in arrays.items()})

    names = setup.dataset.class_names
    before = [names[label] for label in chosen.labels[:_SHOWN]]
    after = [names[predictions[row]] if success[row] else "failed" for row in range(len(before))]
    draw_examples(folder / "examples.png", chosen.images[:_SHOWN].numpy(), images[:_SHOWN].numpy(), before, after)
    return {
        "examples.png": "The first images and their attacks, under the model's prediction. The change is amplified."
    }
