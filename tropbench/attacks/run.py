"""`attack`: divides images into batches and starts, runs the searches, and keeps each image's best."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tropbench.attacks import checks
from tropbench.attacks.problem import Method
from tropbench.attacks.search import Found, Plan, Search
from tropbench.attacks.verify import require_holding, rounded
from tropbench.attacks.victim import Victim
from tropbench.errors import require, require_range
from tropbench.execution.devices import batch_size
from tropbench.execution.precision import strict_float32
from tropbench.execution.threads import in_order
from tropbench.models.inference import evaluating
from tropbench.progress import Progress, silent
from tropbench.threat.goal import Goal, require_reachable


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


@torch.inference_mode(False)
@torch.enable_grad()
@strict_float32()
def attack(
    model: nn.Module | Victim,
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
    store: Path | str | None = None,
    progress: Progress = silent,
) -> AttackResult:
    """Find for each image in [0, 1] the nearest one in L2 that the model gets wrong by a logit margin of `kappa`.

    `targets` names the class to reach, for all images or for each. `mask` is true where a pixel may change.
    `msp` is the number of starts, and `batch` the number of images in one search.
    `store` is a folder that keeps finished searches.
    """
    method = Method.named(gd)() if isinstance(gd, str) else gd
    checks.require_settings(kappa, msp)
    images = checks.checked_images(images)
    home = images.device
    victim = model if isinstance(model, Victim) else Victim(model, images)
    images = images.to(victim.device, copy=images.is_inference())
    logits = victim.logits(images)
    require(logits.isfinite().all(), "the model's outputs are not finite numbers")
    labels = checks.checked_classes("labels", labels, logits)
    classes = labels if targets is None else checks.checked_classes("targets", targets, logits)
    require(targets is None or (classes != labels).all(), "targets must differ from the images' labels")
    goal = Goal(classes, targets is not None, kappa + victim.allowance(logits))
    free = checks.checked_mask(mask, images)
    checks.require_attackable(victim, method, images)
    if victim.network.centres is not None:
        require_reachable(goal, kappa, victim.network.centres, victim.network.scale)
    size = batch_size(images, images.device) if batch is None else batch
    require_range("batch", size, 1)

    plan = Plan(victim, method, float(kappa), seed, Path(store) if store else None)
    batches = [slice(first, first + size) for first in range(0, len(images), size)]
    searches = [
        (rows, Search(plan, images[rows], free[rows], goal[rows], start)) for rows in batches for start in range(msp)
    ]
    best, l2 = images.clone(), images.new_full((len(images),), torch.inf).masked_fill(goal.is_met(logits), 0)
    passes, events = torch.zeros_like(labels), torch.zeros_like(labels)

    def keep(rows: slice, found: Found) -> None:
        better = found.l2 < l2[rows]
        best[rows][better], l2[rows][better] = found.images[better], found.l2[better]
        passes[rows] += found.passes
        events[rows] += found.events

    with evaluating(victim.model):
        missing = []
        for rows, search in searches:
            if found := search.stored():
                keep(rows, found)
            else:
                missing.append((rows, search))
        works, units = [search.run for _, search in missing], 100 * len(missing)
        ledgers = in_order(works, images.is_cpu, lambda done: progress(f"gd={method.name}", round(100 * done), units))
        for (rows, search), ledger in zip(missing, ledgers, strict=True):
            keep(rows, search.conclude(ledger))
    success = l2.isfinite()
    require_holding(victim, best[success], goal[success], kappa)
    survives = success & torch.cat([goal[rows].is_met(victim.logits(rounded(best[rows]))) for rows in batches])
    best, l2, passes, events = (tensor.to(home) for tensor in (best, l2, passes, events))
    misclassified, reused = (logits.argmax(1) != labels).to(home), (len(searches) - len(missing)) / len(searches)
    return AttackResult(best, l2, passes, survives.to(home), misclassified, events, reused)
