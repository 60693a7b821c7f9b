"""The norms in which a change is measured. Everything here works on rows of flattened images, and never waits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tropbench.errors import require

NormName = Literal["l2", "linf", "l1"]


class Box(NamedTuple):
    """The least and the greatest change that each pixel allows."""

    low: Tensor
    high: Tensor

    @classmethod
    def around(cls, originals: Tensor) -> Box:
        return cls(-originals, 1 - originals)

    def clip(self, change: Tensor) -> Tensor:
        return change.clamp(self.low, self.high)

    def room(self, change: Tensor, direction: Tensor) -> Tensor:
        """How far each pixel can still move in the direction."""
        return torch.where(direction > 0, self.high - change, change - self.low)


@dataclass(frozen=True)
class Norm:
    name: NormName
    label: str
    order: float
    radii: tuple[float, ...]
    """Those that papers commonly report."""

    def size(self, change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change, self.order, dim=-1)

    def unit(self, change: Tensor) -> Tensor:
        """Each row at size 1, whatever its scale. A row of zeros stays."""
        tiny = torch.finfo(change.dtype).tiny
        scaled = change / change.abs().amax(-1, keepdim=True).clamp(min=tiny)
        return scaled / self.size(scaled)[..., None].clamp(min=tiny)

    def stride(self, pixels: int) -> float:
        """A size that does about as much to a network as 1 does in L2."""
        return 1.0

    def random(self, noise: Tensor) -> Tensor:
        """A random point on the unit sphere, from standard normal noise. Zeros stay."""
        return self.unit(noise)

    def steepest(self, gradient: Tensor, change: Tensor, box: Box) -> Tensor:
        """The step of size 1 from `change` that follows the gradient."""
        return self.unit(gradient)

    def cuts(self, change: Tensor) -> Callable[[Tensor], Tensor]:
        """From a column of shares to the nearest smaller changes: 0 at a share of 0, and `change` itself at 1."""
        return lambda share: share * change

    def project(self, change: Tensor, radius: Tensor | float, box: Box) -> Tensor:
        """The nearest change that lies in the box and within the radius."""
        cut = self.cuts(change)
        inside, _ = bisect(lambda share: self.size(box.clip(cut(share))) > radius, change, 20)
        return box.clip(cut(inside.where((self.size(box.clip(change)) > radius)[:, None], 1)))


class _Linf(Norm):
    def size(self, change: Tensor) -> Tensor:
        return change.abs().amax(-1)  # Several times as fast as vector_norm.

    def stride(self, pixels: int) -> float:
        return min(0.5, 2 / pixels**0.5)

    def random(self, noise: Tensor) -> Tensor:
        return self.unit(torch.erf(noise / 2**0.5))

    def steepest(self, gradient: Tensor, change: Tensor, box: Box) -> Tensor:
        return gradient.sign()

    def cuts(self, change: Tensor) -> Callable[[Tensor], Tensor]:
        size = self.size(change)[:, None]
        return lambda share: change.clamp(-share * size, share * size)

    def project(self, change: Tensor, radius: Tensor | float, box: Box) -> Tensor:
        reach = radius[:, None] if isinstance(radius, Tensor) else change.new_full((), radius)
        return box.clip(change.clamp(-reach, reach))


class _L1(Norm):
    def size(self, change: Tensor) -> Tensor:
        return change.abs().sum(-1)

    def stride(self, pixels: int) -> float:
        return max(1.0, pixels**0.5 / 7)

    def random(self, noise: Tensor) -> Tensor:
        return self.unit(noise**5)  # Sparse, as the changes that matter in this norm are.

    def steepest(self, gradient: Tensor, change: Tensor, box: Box) -> Tensor:
        """Strictly that is one pixel, which soon meets the box. So the steepest 2% of those that can move share it."""
        slopes = gradient.abs() * (box.room(change, gradient) > 0)
        least = slopes.topk(1 + slopes.shape[1] // 50, sorted=False).values.amin(1, keepdim=True)
        return self.unit(gradient * (slopes >= least) * (slopes > 0))

    def cuts(self, change: Tensor) -> Callable[[Tensor], Tensor]:
        largest = change.abs().amax(1, keepdim=True)
        return lambda share: change - change.clamp((share - 1) * largest, (1 - share) * largest)


L2 = Norm("l2", "L2", 2, (0.25, 0.5, 1.0, 1.5, 2.0))
LINF = _Linf("linf", "L∞", math.inf, (2 / 255, 4 / 255, 8 / 255, 0.1, 0.2, 0.3))
L1 = _L1("l1", "L1", 1, (1.0, 2.0, 5.0, 10.0, 20.0))
NORMS: dict[str, Norm] = {norm.name: norm for norm in (L2, LINF, L1)}


def norm_named(name: str) -> Norm:
    require(name in NORMS, f"norm must be {', '.join(NORMS)}, got {name!r}")
    return NORMS[name]


def bisect(is_enough: Callable[[Tensor], Tensor], rows: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """For each row, two shares close together in [0, 1], as columns: one that is too little, and one that is enough."""
    low, width = torch.zeros_like(rows[:, :1]), 1.0
    for _ in range(steps):
        width /= 2
        low = low.where(is_enough(low + width)[:, None], low + width)
    return low, low + width
