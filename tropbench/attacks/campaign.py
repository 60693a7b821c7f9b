"""`attack`: divides images into batches and starts, runs the searches, and keeps each image's best."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tropbench.attacks import checks
from tropbench.attacks.goal import Goal, require_reachable, rounding_allowance
from tropbench.attacks.network import Network
from tropbench.attacks.problem import Method
from tropbench.attacks.search import Search
from tropbench.attacks.verify import fools, rounded, verify
from tropbench.attacks.workers import in_order
from tropbench.errors import require, require_range
from tropbench.models.inference import device_of, require_classifier
from tropbench.progress import Progress, silent


@dataclass(frozen=True)
class AttackResult:
    """One entry per image, on the images' device."""

    images: Tensor
    """The smallest verified success, or the original where the attack failed."""
    l2: Tensor
    """Infinite where the attack failed."""
    passes: Tensor
    """Passes through the network that the search spent, most of them forward and backward."""
    success_8bit: Tensor
    """Whether the image still succeeds after rounding to 8 bits."""
    misclassified: Tensor
    """Whether the model was wrong before the attack. An image that met the goal as it was has an l2 of 0."""
    events: Tensor
    """What the method counts. For `altered`: how often τ shrank."""
    reused: float
    """The share of the searches that came from the store."""

    @property
    def success(self) -> Tensor:
        return self.l2.isfinite()


def batch_size(images: Tensor, device: torch.device) -> int:
    """Searches, stored work and shards all divide the images at multiples of this."""
    # Large batches spread the cost of each step's Python; small ones give a small job work for every core.
    most = 250 if len(images) >= 1000 else 100
    return max(1, min(most, 2**20 // images[0].numel())) * (1 if device.type == "cpu" else 10)


@torch.inference_mode(False)
@torch.enable_grad()
def attack(
    model: nn.Module,
    images: Tensor,
    labels: Any,
    *,
    gd: str | Method = "facet",
    targets: Any = None,
    kappa: float = 0.0,
    msp: int = 1,
    mask: Any = None,
    seed: int = 0,
    batch: int | None = None,
    store: Path | None = None,
    progress: Progress = silent,
) -> AttackResult:
    """Find for each image in [0, 1] the nearest one in L2 that the model gets wrong by a logit margin of `kappa`.

    `targets` names the class to reach, for all images or for each. `mask` is true where a pixel may change.
    `msp` is the number of starts, and `batch` the number of images in one search.
    `store` is a folder, for this one model, that keeps finished searches.
    """
    method = Method.named(gd)() if isinstance(gd, str) else gd
    checks.require_settings(kappa, msp)
    images = checks.checked_images(images)
    home = images.device
    images = images.to(device_of(model, home), copy=images.is_inference())
    logits = require_classifier(model, images)
    labels = checks.checked_classes("labels", labels, logits)
    classes = labels if targets is None else checks.checked_classes("targets", targets, logits)
    require(targets is None or (classes != labels).all(), "targets must differ from the images' labels")
    goal = Goal(classes, targets is not None, kappa + rounding_allowance(logits))
    free = checks.checked_mask(mask, images)
    network = Network(model, images)
    checks.require_attackable(network, method, images)
    if network.centres is not None:
        require_reachable(goal, kappa, network.centres, network.scale)

    search = Search(model, method, float(kappa), seed, store)
    size = batch_size(images, images.device) if batch is None else batch
    require_range("batch", size, 1)
    tasks = [(slice(first, first + size), start) for first in range(0, len(images), size) for start in range(msp)]
    works = [partial(search.run, images[rows], free[rows], goal[rows], start) for rows, start in tasks]
    units = 100 * len(works)
    searches = in_order(works, images.is_cpu, lambda done: progress(f"gd={method.name}", round(100 * done), units))

    best, l2 = images.clone(), images.new_full((len(images),), torch.inf).masked_fill(goal.margin(logits) < 0, 0)
    passes, events, reused = torch.zeros_like(labels), torch.zeros_like(labels), 0
    for (rows, _), found in zip(tasks, searches, strict=True):
        verified, distances = verify(model, images[rows], found.points, free[rows], goal[rows])
        better = distances < l2[rows]
        best[rows][better], l2[rows][better] = verified[better], distances[better]
        passes[rows] += found.passes
        events[rows] += found.events
        reused += found.reused
    survives = torch.cat([fools(model, rounded(best[rows]), goal[rows]) for rows, start in tasks if not start])
    best, l2, passes, events = (tensor.to(home) for tensor in (best, l2, passes, events))
    misclassified = (logits.argmax(1) != labels).to(home)
    return AttackResult(best, l2, passes, survives.to(home) & l2.isfinite(), misclassified, events, reused / len(tasks))
