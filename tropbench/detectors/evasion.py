"""An attacker who knows the detector: it has the network's gradients, the detector's scores and its clean images.

Each image starts from the nearest point that both fools the network and passes, among gradient attacks at several
confidences and lines towards clean images of other classes.
Where the score has gradients, the search follows them too. Otherwise it shrinks the change a little, and rearranges it
at random at that size until it passes again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, product

import numpy as np
import torch
from torch import Tensor, nn

from tropbench import attacks
from tropbench.attacks import AttackResult, Ddn, Victim
from tropbench.detectors.base import lead
from tropbench.detectors.fitted import Fitted
from tropbench.errors import require_range
from tropbench.execution.precision import strict_float32
from tropbench.progress import Progress, silent
from tropbench.threat import L2, Goal

_MARGIN_SHARES = (0.05, 0.2, 0.45)
"""Of a clean image's usual margin. Below a half, a tropical layer can always reach them."""
_LINES, _POINTS_PER_LINE, _GUIDES = 4, 8, 12
_SHRINK, _PATCH_STEP, _GRADIENT_STEP = 0.97, 0.5, 0.2
_GRADIENT_COST = 3
"""A score with its gradient counts as so many queries."""


@dataclass(frozen=True)
class Evasion:
    queries: int = 500
    """Scores that the search may ask for each image. 0 skips it."""
    images: int = 50

    def __post_init__(self) -> None:
        require_range("queries", self.queries, 0, 10**6)
        require_range("images", self.images, 1)


@strict_float32()
def evade(
    fitted: Fitted,
    model: nn.Module | Victim,
    originals: Tensor,
    labels: Tensor,
    clean: Tensor,
    *,
    queries: int = Evasion.queries,
    seed: int = 0,
    attack: Callable[..., AttackResult] | None = None,
    progress: Progress = silent,
) -> tuple[Tensor, Tensor]:
    """Images that the model gets wrong and `fitted` passes, and their L2. A failure is the original, at infinity.

    `attack` stands in for `attacks.attack` on this model, as one that keeps its work in a store does.
    """
    victim = Victim.of(model, originals, labels)
    search = _Search(fitted, victim, originals, labels, torch.Generator().manual_seed(seed))
    logits = victim.logits(clean)
    classes, distances = logits.argmax(1), torch.cdist(originals.flatten(1), clean.flatten(1))

    def nearest(wanted: Tensor, count: int) -> Tensor:
        return distances.masked_fill(~wanted, torch.inf).argsort(1)[:, :count]

    usual_margin = float(np.median(lead(logits.numpy(), classes.numpy())))
    attack = attack or partial(attacks.attack, victim)
    confident = (
        attack(originals, labels, gd=Ddn(steps=100), kappa=share * usual_margin, mask=mask).images
        for share, mask in product(_MARGIN_SHARES, (None, originals > 0))
    )
    lines = product(nearest(classes != labels[:, None], _LINES).T, torch.linspace(1, 0.3, _POINTS_PER_LINE))
    asked = 0
    for points in islice(chain(confident, (originals.lerp(clean[end], share) for end, share in lines)), queries):
        search.judge(points)
        asked += 1
    if fitted.detector.differentiable_score(fitted.state, fitted.network, originals[:1]) is not None:
        steps = (queries - asked) // _GRADIENT_COST
        for step in search.descend(
            attack(originals, labels, gd=Ddn(steps=100), kappa=0.2 * usual_margin).images, steps
        ):
            progress("Evading", step + 1, steps)
        return search.best, search.l2
    guides = nearest(classes == victim.logits(search.best).argmax(1)[:, None], _GUIDES)
    search.stand_on_best()
    for query in range(asked, queries):
        drawn = torch.randint(guides.shape[1], (len(guides), 1), generator=search.generator)
        search.step(clean[guides.gather(1, drawn)[:, 0]])
        progress("Evading", query + 1, queries)
    return search.best, search.l2


class _Search:
    def __init__(
        self, fitted: Fitted, victim: Victim, originals: Tensor, labels: Tensor, generator: torch.Generator
    ) -> None:
        self.fitted, self.originals, self.generator = fitted, originals, generator
        self.device, self.network = victim.device, victim.network
        self.goal = Goal(labels, False, 4 * victim.allowance(victim.logits(originals)))
        self.best, self.l2 = originals.clone(), torch.full((len(originals),), torch.inf)

    def stand_on_best(self) -> None:
        self.points, self.slopes = self.best.clone(), torch.zeros_like(self.best)
        self.margins, self.scores = torch.full_like(self.l2, torch.inf), torch.full_like(self.l2, torch.inf)

    def descend(self, points: Tensor, steps: int) -> Iterator[int]:
        """As in DDN, the change's length follows success, and its direction the slope of whatever still fails."""
        origins, way = self.originals.flatten(1), torch.zeros_like(points.flatten(1))
        length = (points.flatten(1) - origins).norm(dim=1, keepdim=True).clamp(min=1e-3)
        for step in range(steps):
            scores, downhill = map(
                torch.cat, zip(*map(self._score_slopes, points.split(self.fitted.network.rows)), strict=True)
            )
            evades, margins, slopes, _ = self.judge(points, scores.numpy())
            left = 0.05 + 0.95 * (1 - step / steps) ** 2
            length = length * (1 + left * torch.where(evades, -0.1, 0.03)[:, None])
            # The score belongs to the predicted class, so it counts only once that is a wrong one.
            way = 0.7 * way + L2.unit(slopes.flatten(1).where(margins[:, None] > 0, downhill.flatten(1)))
            change = L2.unit(points.flatten(1) - origins - 0.25 * left * length * L2.unit(way))
            points = (origins + length * change).clamp(0, 1).view_as(points)
            yield step

    @torch.enable_grad()
    def _score_slopes(self, points: Tensor) -> tuple[Tensor, Tensor]:
        fitted, inputs = self.fitted, points.clone().requires_grad_()
        scores = fitted.detector.differentiable_score(fitted.state, fitted.network, inputs)
        assert scores is not None
        return scores.detach(), torch.autograd.grad(scores.sum(), inputs)[0].nan_to_num(0, 0, 0)

    def judge(self, points: Tensor, scores: np.ndarray | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Keep what evades. Returns where it does, by how much the model is still right, its slope, and the scores."""
        margins, slopes = map(torch.cat, zip(*(self._margins(points, rows) for rows in self._passes()), strict=True))
        scores = self.fitted.score(points) if scores is None else scores
        l2 = (points - self.originals).flatten(1).norm(dim=1)
        evades = (margins < 0) & torch.from_numpy(scores <= self.fitted.threshold - 1e-4 * abs(self.fitted.threshold))
        nearer = evades & (l2 < self.l2)
        self.best[nearer], self.l2[nearer] = points[nearer], l2[nearer]
        return evades, margins.relu(), slopes, torch.from_numpy(scores.astype(np.float32))

    def step(self, guides: Tensor) -> None:
        proposals = self._propose(guides)
        evades, margins, slopes, scores = self.judge(proposals)
        better = evades | (margins < self.margins) | ((margins == self.margins) & (scores <= self.scores))
        self.points[better], self.slopes[better] = proposals[better], slopes[better]
        # A success shrinks the radius, and scores at the old radius say nothing about the new one.
        self.margins[better] = margins.masked_fill(evades, torch.inf)[better]
        self.scores[better] = scores[better]

    def _propose(self, guides: Tensor) -> Tensor:
        """Paint one patch from a guide and another from the original, go down the slope, and rescale the change."""
        points = self.points.lerp(guides, self._patches()).lerp(self.originals, self._patches())
        radius = _SHRINK * self.l2.nan_to_num(posinf=0)[:, None]
        stride = _GRADIENT_STEP * radius * torch.rand(radius.shape, generator=self.generator) ** 2
        points = (points.flatten(1) - stride * L2.unit(self.slopes.flatten(1))).clamp(0, 1)
        change = radius * L2.unit(points - self.originals.flatten(1))
        return (self.originals + change.view_as(self.originals)).clamp(0, 1)

    def _patches(self) -> Tensor:
        """For each image, a soft spot of random size and strength."""
        count, _, height, width = self.originals.shape
        y, x, size, strength = torch.rand(4, count, 1, 1, 1, generator=self.generator)
        squares = (torch.linspace(0, 1, height)[:, None] - y) ** 2 + (torch.linspace(0, 1, width) - x) ** 2
        return _PATCH_STEP * strength * torch.exp(-squares / (0.04 + 0.2 * size) ** 2)

    def _passes(self) -> list[slice]:
        return [slice(first, first + self.network.rows) for first in range(0, len(self.l2), self.network.rows)]

    @torch.enable_grad()
    def _margins(self, points: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        inputs = points[rows].clone().requires_grad_()
        margins = self.goal[rows].margin(self.network(inputs.to(self.device)).logits.cpu())
        return margins.detach(), torch.autograd.grad(margins.sum(), inputs)[0].nan_to_num(0, 0, 0)
