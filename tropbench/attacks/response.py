"""How a model responds to a pixel's value: evenly, or in jumps, as it does when it rounds its input."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.execution.search_model import SearchModel

_CELLS = 512
"""Fine enough that each holds at most one of the jumps of 8-bit rounding."""
_HALVINGS, _STEEP = 10, 8
_MARGIN = 2e-6
"""A jump is passed by this much, so that it stays passed after rounding."""


@dataclass(frozen=True)
class Response:
    """One channel's curve from a pixel's value to what the model makes of it. Both run from 0 to 1."""

    values: Tensor
    levels: Tensor
    below: Tensor
    above: Tensor
    """With `below`, the values on the two sides of each jump, in order."""

    @classmethod
    def measure(cls, network: SearchModel, channel: int) -> Response:
        logits_at = _sweep(network, channel)
        grid = torch.linspace(0, 1, _CELLS + 1).to(network.classifier.probe)
        low, high, change, beside = _steepest_parts(logits_at, grid)
        is_jump = change > (_STEEP * beside).maximum(_blur(logits_at(grid[:: _CELLS // 2])))
        below, above = (low[is_jump] - _MARGIN).clamp(min=0), (high[is_jump] + _MARGIN).clamp(max=1)
        around_steepest = low[change.argmax()] + torch.linspace(-1, 1, 33).to(grid) / _CELLS
        values = torch.cat([grid, around_steepest.clamp(0, 1), below, above]).unique()
        # A few pixels move the logits along a nearly straight line, so the way travelled is the level.
        travelled = logits_at(values).diff(dim=0).norm(dim=1).cumsum(0)
        levels = torch.cat([values[:1], travelled / travelled[-1]]) if travelled[-1] > 0 else values
        return cls(values, levels, below, above)

    def level(self, values: Tensor) -> Tensor:
        right = torch.searchsorted(self.values, values.contiguous()).clamp(1, len(self.values) - 1)
        share = (values - self.values[right - 1]) / (self.values[right] - self.values[right - 1])
        return self.levels[right - 1].lerp(self.levels[right], share)

    def flipped(self, values: Tensor, height: float) -> Tensor:
        """The nearest values whose level differs by `height` or more, towards the middle."""
        levels = self.level(values)
        up, down = (torch.searchsorted(self.levels, levels + step, right=step < 0) for step in (height, -height))
        return self.values[up.where(levels < 0.5, down - 1).clamp(0, len(self.values) - 1)]

    def stops(self, values: Tensor, distances: Tensor) -> Tensor:
        """(pixels, stops): where each pixel may go. At each distance either way, and just past the last jump before."""
        up, down = ((values[:, None] + sign * distances).clamp(0, 1) for sign in (1, -1))
        # A slope that is steep but no jump has its stops where the level rises.
        rungs = torch.searchsorted(self.levels, torch.linspace(-6, 6, 17).to(values).sigmoid())
        smooth = [up, down, self.values[torch.cat([rungs, rungs - 1]).clamp(min=0)].expand(len(values), -1)]
        if not len(self.above):
            return torch.cat(smooth, 1)
        past_up = self.above[(torch.searchsorted(self.above, up, right=True) - 1).clamp(min=0)]
        past_down = self.below[torch.searchsorted(self.below, down).clamp(max=len(self.below) - 1)]
        return torch.cat([*smooth, past_up, past_down], 1)


def is_steplike(network: SearchModel) -> bool:
    """Whether the response is somewhere far steeper than on the whole. This takes about a hundred passes."""
    logits_at, grid = _sweep(network, 0), torch.linspace(0, 1, 8).to(network.classifier.probe)
    low, high, change, _ = _steepest_parts(logits_at, grid)
    logits = logits_at(grid)
    return bool((change > (_STEEP * logits.diff(dim=0).norm(dim=1).sum() * (high - low)).maximum(_blur(logits))).any())


def _sweep(network: SearchModel, channel: int) -> Callable[[Tensor], Tensor]:
    """From values to the logits of a fixed image in which some pixels of the channel have that value."""
    image, (_, height, width) = network.classifier.probe[0].flatten(), network.planes
    order = torch.randperm(height * width, generator=torch.Generator().manual_seed(0))
    pixels = channel * height * width + order[: max(16, len(order) // 50)].to(image.device)

    @torch.no_grad()
    def logits_at(values: Tensor) -> Tensor:
        parts = []
        for part in values.split(network.rows):
            points = image.repeat(len(part), 1)
            points[:, pixels] = part[:, None]
            parts.append(network(points).logits.nan_to_num(0, 0, 0))
        return torch.cat(parts)

    return logits_at


def _steepest_parts(logits_at: Callable[[Tensor], Tensor], grid: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Halve each cell again and again, keeping the half that changes more. A slope dwindles, and a jump does not.

    Returns the ends of what is left, the change between them, and the change in the half that was dropped last.
    """
    logits = logits_at(grid)
    low, high, at_low, at_high = grid[:-1], grid[1:], logits[:-1], logits[1:]
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        at_middle = logits_at(middle)
        left, right = (at_middle - at_low).norm(dim=1), (at_high - at_middle).norm(dim=1)
        is_left = left > right
        low, at_low = low.where(is_left, middle), at_low.where(is_left[:, None], at_middle)
        high, at_high = middle.where(is_left, high), at_middle.where(is_left[:, None], at_high)
    return low, high, left.maximum(right), left.minimum(right)


def _blur(logits: Tensor) -> Tensor:
    return 30 * torch.finfo(logits.dtype).eps * logits.abs().max()
