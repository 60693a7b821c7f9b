"""`audit`: several attacks on the same images, each image's best, and tests for hidden gradients."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tropbench.attacks import checks
from tropbench.attacks import hidden_gradients as hidden
from tropbench.attacks.carlini_wagner import Altered, Plain
from tropbench.attacks.ddn import Ddn
from tropbench.attacks.facet import LEAST_EFFORT, MOST_EFFORT, Facet
from tropbench.attacks.pgd import Pgd
from tropbench.attacks.problem import Method
from tropbench.attacks.rays import along_rays, random_noise
from tropbench.attacks.response import is_steplike
from tropbench.attacks.run import attack
from tropbench.attacks.secant import Secant
from tropbench.attacks.square import Square
from tropbench.attacks.victim import Victim
from tropbench.errors import InputError, require_range
from tropbench.execution.precision import strict_float32
from tropbench.models.inference import evaluating
from tropbench.progress import Progress, silent
from tropbench.threat import L2, Goal, norm_named

_CLEARLY_NEARER = 0.9
"""An attack that needs a radius gets this share of each image's best distance so far."""
_GLANCE, _LONG_LOOK = Square(steps=100), Square(steps=3000)


@dataclass(frozen=True)
class AuditResult:
    """One entry per image, on the images' device."""

    images: Tensor
    """The nearest success of any attack, or the original where all failed."""
    distance: Tensor
    """0 where the model was already wrong. Infinite where every attack failed, which with `eps` is within `eps`."""
    misclassified: Tensor
    attacks: dict[str, Tensor]
    """Each attack's own distances. With `eps`, an attack sees only the images that those before it left."""
    flat: Tensor
    """Where the model is right, and its gradient is zero or missing."""
    findings: list[hidden.Finding]

    @property
    def success(self) -> Tensor:
        return self.distance.isfinite()

    @property
    def verdict(self) -> str:
        return hidden.verdict(self.findings)


@torch.inference_mode(False)
@strict_float32()
def audit(
    model: Any,
    images: Any,
    labels: Any,
    norm: str = "l2",
    eps: float | None = None,
    *,
    effort: float = Facet.effort,
    twin: nn.Module | Victim | None = None,
    seed: int = 0,
    store: Path | str | None = None,
    progress: Progress = silent,
) -> AuditResult:
    """Find each image's nearest success over all attacks or, with `eps`, any success within that distance.

    Robust accuracy at a radius is `(result.distance > radius).float().mean()`.
    `twin` is another model for the same task, whose adversarial changes are tried on this one.
    """
    require_effort(effort)
    images = checks.checked_images(images)
    victim = Victim.of(model, images, labels)
    own = _Audit(victim, images, labels, norm, eps, {"seed": seed, "store": store, "progress": progress})
    with evaluating(victim.model):
        flat = own.flat()
        if has_gradients := not flat.all() or own.has_gradients():
            own.run(Facet(effort=effort))
            for name, method in _second_opinions(victim, norm, eps, effort).items():
                own.run(method, name)
        if twin is not None:
            own.transfer(twin, Facet(effort=effort))
        if eps is None:
            own.add_noise(seed)
        own.run(_GLANCE)
        # The searches that need no gradient are slow, so they run in full only where something is amiss.
        is_amiss = not has_gradients or any(each.is_sign for each in own.findings(flat))
        if len(own.open) and (is_amiss or is_steplike(victim.network)):
            own.run(Secant())
            own.run(_LONG_LOOK)
    home, everywhere = images.device, torch.zeros_like(own.right).masked_scatter(own.right, flat)
    attacks = {name: distance.to(home) for name, distance in own.attacks.items()}
    return AuditResult(
        own.best.to(home), own.distance.to(home), ~own.right.to(home), attacks, everywhere.to(home), own.findings(flat)
    )


def require_effort(effort: float) -> None:
    require_range("effort", effort, LEAST_EFFORT, MOST_EFFORT / 2)


def _second_opinions(victim: Victim, norm: str, eps: float | None, effort: float) -> dict[str, Method]:
    methods: list[Method] = [Pgd(steps=30)]
    if eps is not None:
        return {method.name: method for method in methods}
    if norm == L2.name:
        methods = [Ddn(), Plain(), *([] if victim.network.centres is None else [Altered()])]
    return {hidden.DOUBLED: Facet(effort=2 * effort)} | {method.name: method for method in methods}


class _Audit:
    """Each image's best so far. Attacks see only the images that are still open."""

    def __init__(
        self, victim: Victim, images: Tensor, labels: Any, norm: str, eps: float | None, options: dict[str, Any]
    ):
        self.victim, self.images = victim, images.to(victim.device, victim.dtype, copy=True)
        self.options: dict[str, Any] = options | {"norm": norm}
        logits, labels = checks.checked_answers(victim, self.images, labels)
        self.goal = Goal(
            labels, False, victim.allowance(logits), norm_named(norm), checks.checked_eps(eps, self.images)
        )
        self.right = logits.argmax(1) == labels
        self.best, self.distance = (
            self.images.clone(),
            torch.zeros_like(self.goal.lead).masked_fill(self.right, torch.inf),
        )
        self.attacks: dict[str, Tensor] = {}

    @property
    def open(self) -> Tensor:
        return (self.right if self.goal.eps is None else self.distance.isinf()).nonzero()[:, 0]

    def flat(self) -> Tensor:
        """For each image that the model gets right, whether its gradient is zero or missing."""
        with suppress(InputError):
            if self.right.any():
                return ~torch.cat(
                    [self.victim.network.slopes(part).any(1) for part in self.images[self.right].split(256)]
                )
        return self.right[self.right]

    def has_gradients(self) -> bool:
        with suppress(InputError):
            return self.victim.has_gradients(self.images)
        return False

    def run(self, method: Method, name: str = "") -> None:
        if len(rows := self.open):
            goal, eps = self.goal[rows], self.goal[rows].eps
            if eps is None and method.needs_eps:
                farthest = goal.norm.size(torch.full_like(self.images[0].flatten(), 0.5))
                eps = (_CLEARLY_NEARER * self.distance[rows]).clamp(min=1e-6).minimum(farthest)
            found = attack(self.victim, self.images[rows], goal.classes, gd=method, eps=eps, **self.options)
            self._keep(name or method.name, rows, found.images, found.distance)

    def transfer(self, twin: nn.Module | Victim, method: Method) -> None:
        if len(rows := self.open):
            images, goal = self.images[rows], self.goal[rows]
            directions = attack(twin, images, goal.classes, gd=method, **self.options).images - images
            self._keep(hidden.TRANSFER, rows, *along_rays(self.victim, images, goal, directions))

    def add_noise(self, seed: int) -> None:
        if len(rows := self.open):
            self._keep(hidden.NOISE, rows, *random_noise(self.victim, self.images[rows], self.goal[rows], seed))

    def findings(self, flat: Tensor) -> list[hidden.Finding]:
        distances = {name: distance[self.right].cpu().numpy() for name, distance in self.attacks.items()}
        return hidden.findings(distances, flat.cpu().numpy(), self.goal.eps is not None)

    def _keep(self, name: str, rows: Tensor, images: Tensor, distance: Tensor) -> None:
        own = self.attacks.setdefault(name, torch.zeros_like(self.distance).masked_fill(self.right, torch.inf))
        own[rows] = own[rows].minimum(distance)
        better = distance < self.distance[rows]
        self.best[rows[better]], self.distance[rows[better]] = images[better], distance[better]
