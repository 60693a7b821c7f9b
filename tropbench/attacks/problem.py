"""What a search method is given, and what it must provide."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tropbench.attacks import chance
from tropbench.errors import Inapplicable, require_positive
from tropbench.execution.devices import Number
from tropbench.execution.search_model import SearchModel
from tropbench.models.classifier import Outputs
from tropbench.settings import Choice, Radius
from tropbench.threat import Goal
from tropbench.threat.norms import Box

Objective = Callable[[Outputs, slice], Tensor]
"""From the outputs for some of a problem's rows, and which rows they are, to one value per row."""

_STEPS_BETWEEN_LOOKS, _ON_A_GPU = 4, 32


class Ledger:
    """Each image's smallest success so far, and what its search has cost."""

    def __init__(self, originals: Tensor) -> None:
        self.points = originals.clone()
        self.distance = originals.new_full((len(originals),), torch.inf)
        self.passes = torch.zeros_like(self.distance, dtype=torch.long)
        self.events = torch.zeros_like(self.passes)

    def record(self, images: Tensor, points: Tensor, distance: Tensor) -> None:
        """`distance` is infinite where a point failed. An image may come more than once."""
        self.passes.index_add_(0, images, torch.ones_like(images))
        better = distance < self.distance[images]
        self.distance.scatter_reduce_(0, images, distance, "amin")
        rows = torch.arange(len(images), device=images.device).where(better & (distance == self.distance[images]), -1)
        # Of equally near points one is chosen, since a parallel write of both could mix their pixels.
        chosen = torch.full_like(self.passes, -1).scatter_reduce_(0, images, rows, "amax")[images]
        kept = points.index_select(0, chosen.clamp(min=0)).where(
            chosen[:, None] >= 0, self.points.index_select(0, images)
        )
        self.points.index_copy_(0, images, kept)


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

    def __getitem__(self, rows: Any) -> Problem:
        """Some of the rows, perhaps repeated."""
        names = ("images", "seeds", "originals", "low", "high", "goal")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def clip(self, points: Tensor) -> Tensor:
        return points.clamp(self.low, self.high)

    @cached_property
    def box(self) -> Box:
        return Box(self.low - self.originals, self.high - self.originals)

    @property
    def nearest(self) -> Tensor:
        """The distance of each row's nearest success so far."""
        return self.ledger.distance[self.images]

    @property
    def radius(self) -> Tensor:
        """`eps`, less what rounding may add to a change of that size."""
        assert self.goal.eps is not None
        return self.goal.eps * (1 - 2e-6) - 1e-7

    @property
    def is_fooled(self) -> Tensor:
        """Where a success within `eps` is known. Without `eps`, nowhere."""
        return self.nearest <= (-1 if self.goal.eps is None else self.goal.eps)

    def directions(self, count: int) -> Tensor:
        """(rows, count, pixels): random, on the norm's unit sphere of each row's free pixels."""
        noise = chance.normal(self.seeds, count * self.low.shape[1]).view(len(self), count, self.low.shape[1])
        return self.goal.norm.random(noise.to(self.low) * (self.high > self.low)[:, None])

    def log_odds(self, outputs: Outputs, rows: slice) -> Tensor:
        """Its gradient has the cross-entropy's direction, and does not vanish where the model is sure."""
        own, others = self.goal[rows].own_and_others(outputs.logits)
        return others.logsumexp(1) - own if self.goal.targeted else own - others.logsumexp(1)

    def evaluate(
        self, points: Tensor, objective: Objective | None = None, softness: Number | None = None
    ) -> Evaluation:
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

    @torch.no_grad()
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
        self.ledger.record(
            self.images, points, self.goal.norm.size(points - self.originals).where(margin < 0, torch.inf)
        )


@dataclass(eq=False)
class Walk:
    """A search under way. Each field has an entry for each row of the problem."""

    problem: Problem

    def __len__(self) -> int:
        return len(self.problem)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(part[rows] for part in vars(self).values()))

    def advance(self, *inputs: Number | None) -> None:
        """Call `step`, which changes the tensors in place and never waits for the device."""
        self.step(*inputs)

    step: ClassVar[Callable[..., None]]

    def unfooled(self, steps_done: int) -> Self:
        """Without the rows that are fooled. Looking for them waits for the device, so most steps skip it."""
        between = _STEPS_BETWEEN_LOOKS if self.problem.low.is_cpu else _ON_A_GPU
        if self.problem.goal.eps is None or steps_done % between or not (fooled := self.problem.is_fooled).any():
            return self
        return self[~fooled]


@dataclass(frozen=True)
class Method(Choice):
    """The options of `gd=`."""

    norms: ClassVar[tuple[str, ...]] = ("l2",)
    """Those that the method is made for."""
    needs_tropical_top: ClassVar[bool] = False
    needs_eps: ClassVar[bool] = False
    needs_gradients: ClassVar[bool] = True
    radius: Radius | None = None
    """Of the sphere on which the starts after the first lie. By default `eps`, or else one stride of the norm."""

    def __post_init__(self) -> None:
        if self.radius is not None:
            require_positive("radius", self.radius)

    def require_fit(self, norm: str, has_eps: bool) -> None:
        if norm not in self.norms:
            raise Inapplicable(f"gd={self.name} knows only norm={' and '.join(self.norms)}, not {norm}")
        if self.needs_eps and not has_eps:
            raise Inapplicable(f"gd={self.name} searches within a radius: add eps=")

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        """Evaluate points, and after each step yield the share of the work that is done."""
        raise NotImplementedError
