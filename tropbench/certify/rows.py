"""Linear functions of one layer's values, one to a row. A row that sees only a patch of an image holds only that."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Rows:
    weights: Tensor
    corners: Tensor | None = None
    """(rows, 2): where each patch begins, perhaps outside the image. None if the weights cover the whole layer."""

    @classmethod
    def picking(cls, neurons: Tensor, signs: Tensor, shape: torch.Size) -> Rows:
        """Each row is one neuron, counted through the flattened layer, times its sign."""
        if len(shape) != 3:
            return cls(
                signs.new_zeros(len(signs), shape.numel())
                .scatter_(1, neurons[:, None], signs[:, None])
                .view(-1, *shape)
            )
        channels, height, width = shape
        weights = signs.new_zeros(len(signs), channels).scatter_(
            1, neurons[:, None] // (height * width), signs[:, None]
        )
        return cls(weights[..., None, None], torch.stack([neurons // width % height, neurons % width], 1))

    def __getitem__(self, rows: slice) -> Rows:
        return Rows(self.weights[rows], None if self.corners is None else self.corners[rows])

    def having(self, weights: Tensor) -> Rows:
        return replace(self, weights=weights)

    def under(self, values: Tensor) -> Tensor:
        """The values of one image that lie under each row's weights, and 0 outside the image."""
        if self.corners is None:
            return values
        height, width = self.weights.shape[2:]
        padded, (top, left) = self._padded(values)
        patches = padded[0].unfold(1, height, 1).unfold(2, width, 1).permute(1, 2, 0, 3, 4)
        # Neighbouring rows mostly share a patch, and copying one is far quicker than gathering it.
        places, inverse = (top * patches.shape[1] + left).unique_consecutive(return_inverse=True)
        return patches[places // patches.shape[1], places % patches.shape[1]].contiguous().index_select(0, inverse)

    def whole(self, shape: torch.Size) -> Rows:
        """The same functions, with a weight for every value of a layer of this shape."""
        if self.corners is None:
            return self
        places = self.under(torch.arange(1, shape[1:].numel() + 1, device=self.corners.device).view(1, 1, *shape[1:]))
        spread = self.weights.new_zeros(*self.weights.shape[:2], shape[1:].numel() + 1)
        spread.scatter_add_(2, places.expand_as(self.weights).flatten(2), self.weights.flatten(2))
        return Rows(spread[..., 1:].reshape(-1, *shape))

    def plus(self, other: Rows, shape: torch.Size) -> Rows:
        """Where two branches of a network part, what comes back through them adds up."""
        if self.corners is not None and other.corners is not None:
            if other.weights.shape[2:].numel() > self.weights.shape[2:].numel():
                return other.plus(self, shape)
            shifts = other.corners - self.corners
            (down, right), (height, width) = shifts[0].tolist(), other.weights.shape[2:]
            below, beyond = self.weights.shape[2] - height - down, self.weights.shape[3] - width - right
            if (shifts == shifts[0]).all() and min(down, right, below, beyond) >= 0:
                return self.having(self.weights + F.pad(other.weights, (right, beyond, down, below)))
        return Rows(self.whole(shape).weights + other.whole(shape).weights)

    def _padded(self, values: Tensor) -> tuple[Tensor, Tensor]:
        assert self.corners is not None
        size, patch = (self.corners.new_tensor(each.shape[2:]) for each in (values, self.weights))
        before, after = (-self.corners.amin(0)).relu(), (self.corners.amax(0) + patch - size).relu()
        (top, left), (bottom, right) = before.tolist(), after.tolist()
        return F.pad(values, (left, right, top, bottom)), (self.corners + before).T
