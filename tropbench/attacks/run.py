"""`attack`: divides images into batches and starts, runs the searches, and keeps each image's best."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tropbench.attacks import checks
from tropbench.attacks.problem import Method
from tropbench.attacks.search import Plan, Search, completed
from tropbench.attacks.verify import require_holding, rounded
from tropbench.attacks.victim import Victim
from tropbench.errors import require, require_range
from tropbench.execution.devices import batch_size
from tropbench.execution.precision import strict_float32
from tropbench.models.inference import evaluating
from tropbench.progress import Progress, silent
from tropbench.threat import L2, norm_named
from tropbench.threat.goal import Goal, require_reachable


@dataclass(frozen=True)
class AttackResult:
    """One entry per image, on the images' device."""

    reused: float
    """The share of the searches that came from the store."""
    images: Tensor
    """The smallest verified success, or the original where the attack failed."""
    distance: Tensor
    """In the attack's norm. Infinite where the attack failed."""
    l2: Tensor
    """The Euclidean length of the change, whatever the norm. Infinite where the attack failed."""
    passes: Tensor
    """Passes through the network that the search spent, most of them forward and backward."""
    success_8bit: Tensor
    """Whether the image still succeeds after rounding to 8 bits."""
    misclassified: Tensor
    """Whether the model was wrong before the attack. An image that met the goal as it was has an l2 of 0."""
    events: Tensor
    """What the method counts. For `altered`: how often τ shrank."""

    @property
    def success(self) -> Tensor:
        return self.distance.isfinite()


@torch.inference_mode(False)
@torch.enable_grad()
@strict_float32()
def attack(
    model: Any,
    images: Any,
    labels: Any,
    *,
    gd: str | Method = "facet",
    norm: str = "l2",
    eps: Any = None,
    bits: int | None = None,
    targets: Any = None,
    kappa: float = 0.0,
    msp: int = 1,
    mask: Any = None,
    seed: int = 0,
    batch: int | None = None,
    store: Path | str | None = None,
    progress: Progress = silent,
) -> AttackResult:
    """Find for each image in [0, 1] the nearest one that the model gets wrong by a logit margin of `kappa`.

    `model` is an `nn.Module`, a function or a `Victim`, and `images` a tensor or an array.
    `norm` is "l2", "linf" or "l1". With `eps`, one number or one for each image, any success within that distance will
    do, and none beyond it counts. With `bits`, results lie on the grid of that many bits.
    `targets` names the class to reach, for all images or for each. `mask` is true where a pixel may change.
    `msp` is the number of starts, and `batch` the number of images in one search.
    `store` is a folder that keeps finished searches.
    """
    method = Method.named(gd)() if isinstance(gd, str) else gd
    checks.require_settings(kappa, msp, bits)
    method.require_fit(norm_named(norm).name, eps is not None)
    images = checks.checked_images(images)
    home = images.device
    victim = Victim.of(model, images, labels)
    images = images.to(victim.device, victim.dtype, copy=images.is_inference())
    logits, labels = checks.checked_answers(victim, images, labels)
    classes = labels if targets is None else checks.checked_classes("targets", targets, logits)
    require(targets is None or (classes != labels).all(), "targets must differ from the images' labels")
    goal = Goal(
        classes,
        targets is not None,
        kappa + victim.allowance(logits),
        norm_named(norm),
        checks.checked_eps(eps, images),
    )
    free = checks.checked_mask(mask, images)
    checks.require_attackable(victim, method, images)
    if victim.network.centres is not None:
        require_reachable(goal, kappa, victim.network.centres, victim.network.scale)
    size = batch_size(len(images), images[0].numel(), images.device) if batch is None else batch
    require_range("batch", size, 1)

    plan = Plan(victim, method, float(kappa), bits, seed, Path(store) if store else None)
    batches = [slice(first, first + size) for first in range(0, len(images), size)]
    places = torch.arange(len(images), device=images.device)
    best, distance = images.clone(), images.new_full((len(images),), torch.inf)
    if bits is None:
        distance[goal.is_met(logits)] = 0
    passes, events, reused = torch.zeros_like(labels), torch.zeros_like(labels), []
    # Within eps, a later start is only for the images that the earlier ones left.
    for starts in [range(msp)] if eps is None else [range(start, start + 1) for start in range(msp)]:
        left: list[Any] = [places[rows][distance[rows].isinf()] for rows in batches] if starts[0] else batches
        parts = [(places[rows], images[rows], free[rows], goal[rows]) for rows in left if len(places[rows])]
        searches = [Search(plan, *part, start) for part in parts for start in starts]
        with evaluating(victim.model):
            for found in completed(searches, progress):
                rows, better = found.rows, found.distance < distance[found.rows]
                best[rows[better]], distance[rows[better]] = found.images[better], found.distance[better]
                passes[rows] += found.passes
                events[rows] += found.events
                reused.append(found.reused)
    success = distance.isfinite()
    require_holding(victim, best[success], goal[success], kappa)
    survives = success & torch.cat([goal[rows].is_met(victim.logits(rounded(best[rows]))) for rows in batches])
    l2 = L2.size((best - images).flatten(1)).where(success, torch.inf)
    tensors = (best, distance, l2, passes, survives, logits.argmax(1) != labels, events)
    return AttackResult(sum(reused) / len(reused), *(tensor.to(home) for tensor in tensors))
