"""How the altered descent's threshold τ starts and shrinks: the options of `tau=`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tropbench.errors import require, require_range
from tropbench.settings import Choice


@dataclass(frozen=True)
class Tau(Choice):
    def initial(self, offsets: Tensor) -> Tensor:
        """τ per image, from the (images, width) offsets of its features from its class's weights."""
        raise NotImplementedError

    def updated(self, tau: Tensor, offsets: Tensor, step: Tensor) -> Tensor:
        """τ after a step of the round, from the (images, classes, width) offsets."""
        return tau


@dataclass(frozen=True)
class ConstantTau(Tau):
    name = "constant"
    value: float = 1.0

    def __post_init__(self) -> None:
        require_range("value", self.value, 0)

    def initial(self, offsets: Tensor) -> Tensor:
        return offsets.new_full((len(offsets),), self.value)


@dataclass(frozen=True)
class PaperTau(Tau):
    """Starts at the rank-th largest offset, and shrinks when every offset from every class is below it."""

    name = "paper"
    rank: int = 7
    factor: float = 0.9

    def __post_init__(self) -> None:
        require_range("rank", self.rank, 1)
        require(0 < self.factor <= 1, f"factor must be above 0 and at most 1, got {self.factor}")

    def initial(self, offsets: Tensor) -> Tensor:
        return offsets.abs().topk(min(self.rank, offsets.shape[1])).values[:, -1]

    def updated(self, tau: Tensor, offsets: Tensor, step: Tensor) -> Tensor:
        return torch.where(offsets.abs().amax((1, 2)) < tau, self.factor * tau, tau)


@dataclass(frozen=True)
class DecayingTau(PaperTau):
    """Starts as the paper's does, and shrinks every few steps."""

    name = "decay"
    every: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("every", self.every, 1)

    def updated(self, tau: Tensor, offsets: Tensor, step: Tensor) -> Tensor:
        return torch.where(step % self.every == 0, self.factor * tau, tau)
