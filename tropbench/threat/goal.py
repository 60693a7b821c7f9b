"""What counts as fooling the model."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tropbench.errors import InputError
from tropbench.models import tropical_distance
from tropbench.threat.norms import L2, Norm


@dataclass(frozen=True)
class Goal:
    classes: Tensor
    """Per image: the class to reach if `targeted`, else the class to leave."""
    targeted: bool
    lead: Tensor
    """Per image: by how much the wrong class's logit must lead."""
    norm: Norm = L2
    eps: Tensor | None = None
    """Per image: any success within this distance will do, and none beyond. None asks for the nearest."""

    def __getitem__(self, rows: Any) -> Goal:
        eps = None if self.eps is None else self.eps[rows]
        return replace(self, classes=self.classes[rows], lead=self.lead[rows], eps=eps)

    def own_and_others(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logit of each image's class, and all logits with that one at -inf."""
        index = self.classes[:, None]
        return logits.gather(1, index)[:, 0], logits.scatter(1, index, -torch.inf)

    def margin(self, logits: Tensor) -> Tensor:
        """Equation 39 plus κ, before its floor: below zero exactly where the goal is met."""
        own, others = self.own_and_others(logits)
        gap = own - others.amax(1)
        return (-gap if self.targeted else gap) + self.lead

    def is_met(self, logits: Tensor) -> Tensor:
        return self.margin(logits) < 0

    def distance(self, originals: Tensor, images: Tensor) -> Tensor:
        """Infinite beyond `eps`."""
        distance = self.norm.size((images - originals).flatten(1))
        if self.eps is None:
            return distance
        # A change of exactly 8/255 is a little more or less than that in float32.
        return distance.minimum(self.eps).where(distance <= self.eps + 1e-7, torch.inf)


def require_reachable(goal: Goal, kappa: float, centres: Tensor, scale: float) -> None:
    """By the triangle inequality, two logits differ by at most the distance between their classes' weights."""
    if not kappa:
        return
    for own in goal.classes.unique().tolist():
        distances = scale * tropical_distance(centres[own], centres)
        distances = distances[torch.arange(len(centres)) != own]
        cap = float(distances.min() if goal.targeted else distances.max())
        if kappa >= cap:
            way = "towards" if goal.targeted else "away from"
            raise InputError(f"kappa={kappa:g} is out of reach: {way} class {own}, the cap is {cap:.3f}")
