"""By how much, at least, the right class leads each rival. docs/certificates.md derives the formulas.

Under every top, a lead is a sum of one or two halves. A half is the least of its cases, and a case is the greatest of
some linear functions of the features. So every case must be bounded, but any mixture of its functions will do.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tropbench.certify.layers import Interval, Layer


class Cases(NamedTuple):
    rival: Tensor
    half: Tensor
    case: Tensor


@dataclass(eq=False)
class Top(Layer):
    """Its source is the features, and its centre the logits."""

    weight: Tensor

    def cases(self, box: Interval, labels: Tensor) -> Tensor:
        """(images, classes, halves, cases): a lower bound over the box on each."""
        raise NotImplementedError

    def heights(self, label: Tensor, cases: Cases) -> Tensor:
        """(rows, functions): the values of each case's functions at one original image."""
        raise NotImplementedError

    def mixed(self, label: Tensor, cases: Cases, shares: Tensor) -> Tensor:
        """(rows, features): the weights of these mixtures of each case's functions."""
        raise NotImplementedError

    def least_leads(self, box: Interval, labels: Tensor) -> Tensor:
        """(images, classes), with 0 for an image's own class."""
        return least_sums(self.cases(box, labels)).scatter(1, labels[:, None], 0)

    def leads_to_train_on(self, box: Interval, labels: Tensor) -> Tensor:
        return self.least_leads(box, labels)

    def steepness(self) -> Tensor | float:
        """How far a logit may move when one feature moves by 1, where training cannot change that."""
        return 1


def least_sums(cases: Tensor) -> Tensor:
    """Over the last two axes. Two halves are a distance's greatest and least coordinate, which can be kept apart."""
    if cases.shape[-2] == 1 or cases.shape[-1] == 1:
        return cases.amin(-1).sum(-1)
    values, places = cases.topk(2, largest=False)
    apart = (values[..., 0, :] + values[..., 1, :].flip(-1)).amin(-1)
    return apart.where(places[..., 0, 0] == places[..., 1, 0], values[..., 0].sum(-1))


@dataclass(eq=False)
class Pieces(Top):
    """Each logit is the greatest of some affine functions. A linear top has one for each class."""

    bias: Tensor
    """(classes, pieces). `weight` is (classes, pieces, features)."""

    def cases(self, box: Interval, labels: Tensor) -> Tensor:
        scores = self._scores(box.middle)
        images = torch.arange(len(labels), device=labels.device)
        own, piece = scores[images, labels].max(1)
        reach = (self.weight[labels, piece][:, None] - self.weight.flatten(0, 1)).abs() @ box.reach[..., None]
        return (own[:, None, None] - scores - reach.view_as(scores))[:, :, None]

    def heights(self, label: Tensor, cases: Cases) -> Tensor:
        scores = self._scores(self.sources[0].centre)[0]
        return scores[label] - scores[cases.rival, cases.case][:, None]

    def mixed(self, label: Tensor, cases: Cases, shares: Tensor) -> Tensor:
        return shares @ self.weight[label] - self.weight[cases.rival, cases.case]

    def _scores(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight.flatten(0, 1)).view(-1, *self.bias.shape) + self.bias


@dataclass(eq=False)
class Distances(Top):
    """Each logit is minus the sum, over the signs, of max(sign * (features - weight)), plus what all classes share."""

    signs: Tensor
    """One for each half, times the factor on the logits."""

    def cases(self, box: Interval, labels: Tensor) -> Tensor:
        (low, high), weight = self._signed(box), self.signs[:, None] * self.weight[:, None]
        floor, own = (low - weight).amax(3, keepdim=True), weight[labels][:, None]
        return (floor - (high - own)).maximum(own - weight)

    def leads_to_train_on(self, box: Interval, labels: Tensor) -> Tensor:
        """The two distances are bounded apart. Over a wide box the exact bound is flat, and the weights would merge."""
        (low, high), weight = self._signed(box), self.signs[:, None] * self.weight[:, None]
        leads = (low - weight).amax(3).sum(2) - (high - weight[labels][:, None]).amax(3).sum(2)
        return leads.scatter(1, labels[:, None], 0)

    def steepness(self) -> Tensor:
        return self.signs.abs().amax()

    def heights(self, label: Tensor, cases: Cases) -> Tensor:
        offsets = self.sources[0].centre - self.weight
        return self.signs[cases.half, None] * (offsets[cases.rival] - offsets[label, cases.case][:, None])

    def mixed(self, label: Tensor, cases: Cases, shares: Tensor) -> Tensor:
        return self.signs[cases.half, None] * (shares - F.one_hot(cases.case, shares.shape[1]))

    def _signed(self, box: Interval) -> tuple[Tensor, Tensor]:
        """(images, 1, halves, features): the ends of the intervals of the features times each sign."""
        middle, reach = (self.signs[:, None] * part[:, None, None] for part in box)
        return middle - reach.abs(), middle + reach.abs()
