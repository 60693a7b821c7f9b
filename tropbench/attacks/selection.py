"""Which test images get attacked."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tropbench.attacks.victim import Victim
from tropbench.data import Split
from tropbench.errors import require

_PIXELS_AT_ONCE, _LEAST_BATCHES = 2**23, 8
_HOPELESS = 300


@dataclass(frozen=True)
class Selection:
    """Test images that the model gets right, and how many it got wrong on the way to them."""

    test: Split
    indices: Tensor
    misclassified: int = 0

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def images(self) -> Tensor:
        return self.test.images(self.indices)

    @property
    def labels(self) -> Tensor:
        return self.test.labels[self.indices]

    @property
    def pixels(self) -> int:
        return len(self) * math.prod(self.test.shape)

    def parts(self, batch: int) -> list[slice]:
        """Runs of whole batches that are small enough to hold in memory, and give every core work."""
        size = batch * max(_LEAST_BATCHES, _PIXELS_AT_ONCE // (batch * math.prod(self.test.shape)))
        return [slice(first, first + size) for first in range(0, len(self), size)]

    @classmethod
    def first_correct(cls, victim: Victim, test: Split, n: int, leave_out: int | None = None) -> Self:
        """The first n images that the model gets right, or all there are, apart from one class."""
        candidates = torch.arange(len(test))
        if leave_out is not None:
            candidates = candidates[test.labels != leave_out]
        right = torch.zeros(0, dtype=torch.bool)
        for batch in candidates.split(min(n + 4, len(test.batches()[0]))):
            is_hopeless = len(right) >= _HOPELESS and not right.any()
            if right.sum() < n and len(batch) and not is_hopeless:
                right = torch.cat([right, victim.logits(test.images(batch)).argmax(1) == test.labels[batch]])
        require(right.any(), f"the model gets none of {len(right):,} test images right, so it does not fit this data")
        places = right.nonzero()[:n, 0]
        scanned = int(places[-1]) + 1 if len(places) == n else len(right)
        return cls(test, candidates[places], scanned - len(places))

    def __getitem__(self, rows: Any) -> Selection:
        return replace(self, indices=self.indices[rows])

    def towards_every_other(self, classes: int) -> tuple[Selection, Tensor]:
        """Each image once for every class but its own, and those classes."""
        rows, targets = (torch.arange(classes) != self.labels[:, None]).nonzero(as_tuple=True)
        return self[rows], targets

    @property
    def clean_accuracy(self) -> float:
        right = len(self.indices.unique())
        return right / (right + self.misclassified)

    def caveat(self, classes: int) -> str:
        """A sentence if the model is hardly better than guessing, and otherwise nothing."""
        if (share := self.clean_accuracy) > 1.3 / classes:
            return ""
        return f"The model gets only {share:.0%} of these images right: it may not fit this data or its scaling."
