"""An attack that trusts no gradient: it measures each pixel's effect, and moves those that gain most for their cost."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.attacks.problem import Method, Problem
from tropbench.attacks.response import Response
from tropbench.errors import require_range
from tropbench.threat.norms import bisect

_RIVALS = (9, 4, 3, 2, 2, 1, 1)
"""How many classes are still pursued in each round."""
_PROBE_HEIGHT = 0.08
_DISTANCES = torch.logspace(-9, 0, 28, base=2)
_PRICES = (1e-5, 1e3)
_BISECTIONS, _PRUNINGS = 16, 12


@dataclass(frozen=True)
class Secant(Method):
    name = "secant"
    norms = ("l2", "linf", "l1")
    needs_gradients = False
    pixels: int = 4096
    """At most this many pixels are measured at a time, at one pass each."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("pixels", self.pixels, 1)

    def search(self, problem: Problem, starts: Tensor) -> Iterator[float]:
        responses = [Response.measure(problem.network, channel) for channel in range(problem.network.planes[0])]
        for row in range(len(problem)):
            image = _Image(problem[row : row + 1], responses, self.pixels)
            for done in image.search(starts[row]):
                yield (row + done) / len(problem)


class _Image:
    """The search for one image. Its batches are variants of that image."""

    def __init__(self, problem: Problem, responses: list[Response], pixels: int) -> None:
        self.problem, self.responses, self.pixels = problem, responses, pixels
        self.original, self.generator = problem.originals[0], torch.Generator().manual_seed(int(problem.seeds))
        stops = self._by_channel(lambda own, values: own.stops(values, _DISTANCES.to(values)), self.original)
        self.stops = torch.cat([self.original[:, None], stops.clamp(problem.low.T, problem.high.T)], 1)
        levels = self._by_channel(Response.level, self.stops)
        self.rises = levels - levels[:, :1]

    def search(self, start: Tensor) -> Iterator[float]:
        goal, logits = self.problem.goal, self._logits(start[None])
        others = goal.own_and_others(logits)[1][0]
        rivals = goal.classes if goal.targeted else others.topk(min(_RIVALS[0], len(others) - 1)).indices
        slopes = self._slopes(start, rivals)
        for done, count in enumerate(_RIVALS[1:], 1):
            points, distances = self._cross(slopes)
            if self.problem.is_fooled.all():
                return
            kept = distances.argsort(stable=True)[:count]
            rivals, slopes = rivals[kept], slopes[kept]
            # The mean of the slopes along the way foretells a long move better than those at either end.
            slopes = slopes.lerp(
                torch.cat([self._slopes(*pair) for pair in zip(points[kept], rivals[:, None], strict=True)]),
                1 / (done + 1),
            )
            yield done / len(_RIVALS)
        self._cross(slopes)
        self._prune()

    def _by_channel(self, function: Callable[[Response, Tensor], Tensor], values: Tensor) -> Tensor:
        return torch.cat(
            [function(*pair) for pair in zip(self.responses, values.chunk(len(self.responses)), strict=True)]
        )

    def _logits(self, points: Tensor) -> Tensor:
        return self.problem[[0] * len(points)].forward(points).logits

    def _gaps(self, points: Tensor, rivals: Tensor) -> Tensor:
        """(points, rivals): how far each rival is from winning."""
        logits, goal = self._logits(points), self.problem.goal
        if goal.targeted:
            return goal[[0] * len(points)].margin(logits)[:, None]
        return logits[:, goal.classes] - logits[:, rivals]

    def _variants(self, point: Tensor, pixels: Tensor, values: Tensor) -> Iterator[Tensor]:
        """Batches of the point with one pixel changed."""
        for part in pixels.split(self.problem.network.rows):
            yield point.repeat(len(part), 1).scatter_(1, part[:, None], values[part, None])

    def _slopes(self, point: Tensor, rivals: Tensor) -> Tensor:
        """(rivals, pixels): the change of each gap for each unit of a pixel's level. The steepest is 1."""
        flipped = self.problem.clip(self._by_channel(lambda own, values: own.flipped(values, _PROBE_HEIGHT), point))[0]
        rises = self._by_channel(Response.level, flipped) - self._by_channel(Response.level, point)
        pixels = torch.randperm(len(point), generator=self.generator).to(point.device)
        pixels, slopes = pixels[rises[pixels] != 0][: self.pixels], point.new_zeros(len(rivals), len(point))
        if len(pixels):
            gaps = torch.cat([self._gaps(variants, rivals) for variants in self._variants(point, pixels, flipped)])
            slopes[:, pixels] = (gaps - self._gaps(point[None], rivals)).nan_to_num(0, 0, 0).T / rises[pixels]
        return slopes

    def _points(self, slopes: Tensor, shares: Tensor) -> Tensor:
        """The best move of each pixel, at a price of gain that rises with the share."""
        order = self.problem.goal.norm.order
        if order == math.inf:
            return self.problem.clip(self.original - shares**2 * slopes.sign())
        prices = _PRICES[0] * (_PRICES[1] / _PRICES[0]) ** shares / slopes.abs().amax(1, keepdim=True).clamp(min=1e-30)
        costs = (self.stops - self.original[:, None]).abs() ** order
        chosen = [torch.addcmul(costs, self.rises, row[:, None]).argmin(1, keepdim=True) for row in prices * slopes]
        return torch.cat([self.stops.gather(1, each).T for each in chosen])

    def _cross(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """For each rival, the cheapest such move that fools the model, and its distance."""
        goal = self.problem.goal[[0] * len(slopes)]

        def fools(shares: Tensor) -> Tensor:
            return goal.is_met(self._logits(self._points(slopes, shares)))

        _, shares = bisect(fools, slopes, _BISECTIONS)
        # Where even the dearest move failed, the slopes are read again halfway there.
        points = self._points(slopes, shares.where(shares < 1, 0.6))
        # Where the response is smooth, the last pixel need not go all the way.
        bisect(lambda share: goal.is_met(self._logits(self.original.lerp(points, share))), points, _BISECTIONS)
        return points, goal.norm.size(points - self.original).where(shares[:, 0] < 1, torch.inf)

    def _prune(self) -> None:
        """Put back single pixels that the nearest success does not need."""
        for _ in range(_PRUNINGS):
            before, point = self.problem.nearest, self.problem.ledger.points[self.problem.images][0]
            largest = (point - self.original).abs().topk(min(len(point), self.problem.network.rows))
            for variants in self._variants(point, largest.indices[largest.values > 0], self.original):
                if len(variants):
                    self._logits(variants)
            if not self.problem.nearest < before:
                return
