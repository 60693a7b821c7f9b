"""What a search method is given, and what it must provide."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tropbench.errors import require_positive
from tropbench.execution.search_model import SearchModel
from tropbench.models.classifier import Outputs
from tropbench.settings import Choice
from tropbench.threat import Goal

Objective = Callable[[Outputs, slice], Tensor]
"""From the outputs for some of a problem's rows, and which rows they are, to one value per row."""


class Ledger:
    """Each image's smallest success so far, and what its search has cost."""

    def __init__(self, originals: Tensor) -> None:
        self.points = originals.clone()
        self.l2 = originals.new_full((len(originals),), torch.inf)
        self.passes = torch.zeros_like(self.l2, dtype=torch.long)
        self.events = torch.zeros_like(self.passes)

    def record(self, images: Tensor, points: Tensor, l2: Tensor) -> None:
        """`l2` is infinite where a point failed. An image may come more than once."""
        self.passes.index_add_(0, images, torch.ones_like(images))
        better = l2 < self.l2[images]
        if better.any():
            self.l2.scatter_reduce_(0, images, l2, "amin")
            rows = (better & (l2 == self.l2[images])).nonzero()[:, 0]
            # Of equally near points one is chosen, since a parallel write of both could mix their pixels.
            chosen = torch.full_like(self.passes, -1).scatter_reduce_(0, images[rows], rows, "amax")
            self.points[chosen >= 0] = points[chosen[chosen >= 0]]


@dataclass(frozen=True)
class Evaluation:
    margin: Tensor
    """Of the real logits: below zero where the point is a success."""
    value: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class Problem:
    """Rows of flattened images to attack. Every point that is evaluated counts as a pass and may become the result."""

    network: SearchModel
    ledger: Ledger
    images: Tensor
    """Which of the ledger's images each row belongs to."""
    seeds: Tensor
    """For a method that draws random numbers: one seed per row, from its image and start."""
    originals: Tensor
    low: Tensor
    high: Tensor
    """With `low`, each pixel's range: [0, 1], or only its original value where the mask fixes it."""
    goal: Goal

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Any) -> "Problem":
        """Some of the rows, perhaps repeated."""
        names = ("images", "seeds", "originals", "low", "high", "goal")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def clip(self, points: Tensor) -> Tensor:
        return points.clamp(self.low, self.high)

    def directions(self, count: int) -> Tensor:
        """(rows, count, pixels): uniform on the unit sphere of each row's free pixels, from the row's own seed."""
        generators = (torch.Generator().manual_seed(seed) for seed in self.seeds.tolist())
        noise = torch.stack([torch.randn(count, self.low.shape[1], generator=generator) for generator in generators])
        return torch.nn.functional.normalize(noise.to(self.low) * (self.high > self.low)[:, None], dim=2)

    def evaluate(self, points: Tensor, objective: Objective | None = None, softness: float = 0.0) -> Evaluation:
        """One forward and backward pass at points within the pixel range. The objective defaults to the margin."""
        parts = []
        for rows in self._passes():
            with torch.enable_grad():
                inputs = points[rows].detach().requires_grad_()
                outputs = self.network(inputs, softness)
                margin = self.goal[rows].margin(outputs.logits)
                value = objective(outputs, rows) if objective else margin
                (gradient,) = torch.autograd.grad(value.sum(), inputs)
            parts.append((margin.detach(), value.detach(), gradient.nan_to_num(0, 0, 0)))
        margin, value, gradient = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        self._record(points, margin)
        return Evaluation(margin, value, gradient)

    def forward(self, points: Tensor) -> Outputs:
        """A pass without a gradient."""
        parts = [self.network(points[rows]) for rows in self._passes()]
        outputs = Outputs(torch.cat([part.logits for part in parts]), torch.cat([part.features for part in parts]))
        self._record(points, self.goal.margin(outputs.logits))
        return outputs

    def _passes(self) -> list[slice]:
        count = -(-len(self) // self.network.rows)
        return [slice(part * len(self) // count, (part + 1) * len(self) // count) for part in range(count)]

    def _record(self, points: Tensor, margin: Tensor) -> None:
        self.ledger.record(self.images, points, (points - self.originals).norm(dim=1).where(margin < 0, torch.inf))


@dataclass(frozen=True)
class Method(Choice):
    """The options of `gd=`."""

    needs_tropical_top: ClassVar[bool] = False
    radius: float = 1.0
    """Of the sphere on which the starts after the first lie."""

    def __post_init__(self) -> None:
        require_positive("radius", self.radius)

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        """Evaluate points, and after each step yield the share of the work that is done."""
        raise NotImplementedError


def unit(vectors: Tensor) -> Tensor:
    """Each row at length 1, whatever its scale. A row of zeros stays."""
    tiny = torch.finfo(vectors.dtype).tiny
    scaled = vectors / vectors.abs().amax(1, keepdim=True).clamp(min=tiny)
    return scaled / scaled.norm(dim=1, keepdim=True).clamp(min=tiny)
