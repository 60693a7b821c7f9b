"""Which test images get attacked."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tropbench.attacks.victim import Victim
from tropbench.data import Split
from tropbench.errors import require

_SCANNED_AT_ONCE = 500


@dataclass(frozen=True)
class Selection:
    """Test images that the model gets right, and how many it got wrong on the way to them."""

    indices: Tensor
    images: Tensor
    labels: Tensor
    misclassified: int

    @classmethod
    def first_correct(cls, victim: Victim, test: Split, n: int, leave_out: int | None = None) -> Self:
        """The first n images that the model gets right, or all there are, apart from one class."""
        candidates = torch.arange(len(test))
        if leave_out is not None:
            candidates = candidates[test.labels != leave_out]
        right = torch.zeros(0, dtype=torch.bool)
        for batch in candidates.split(min(2 * n, _SCANNED_AT_ONCE)):
            if right.sum() < n and len(batch):
                right = torch.cat([right, victim.logits(test.images(batch)).argmax(1) == test.labels[batch]])
        require(right.any(), "the model gets no test image right, so it does not fit this data")
        places = right.nonzero()[:n, 0]
        scanned = int(places[-1]) + 1 if len(places) == n else len(right)
        indices = candidates[places]
        return cls(indices, test.images(indices), test.labels[indices], scanned - len(places))

    def __getitem__(self, rows: Any) -> "Selection":
        return Selection(self.indices[rows], self.images[rows], self.labels[rows], self.misclassified)

    def towards_every_other(self, classes: int) -> tuple["Selection", Tensor]:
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
