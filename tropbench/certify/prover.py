"""The least lead of one image's class over a region, by ever dearer bounds on the cases that look worst."""

import torch
from torch import Tensor

from tropbench.certify.leads import Cases, least_sums
from tropbench.certify.linear import Bounds, Survey
from tropbench.certify.network import Network
from tropbench.certify.rows import Rows
from tropbench.certify.slopes import optimised
from tropbench.threat import Norm

_CASES, _ROUNDS, _PAIRS, _OPTIMISED = 192, 6, 128, 12
"""At effort 1: how many cases get a linear bound in each round, with the other half, and with better slopes."""
_KEPT = 24
"""Only so many cases of a half can be paired."""


class Prover:
    def __init__(self, network: Network, label: Tensor, norm: Norm, effort: float, survey: Survey) -> None:
        self.network, self.top, self.features = network, network.top, network.layers[-1]
        self.label, self.norm, self.effort, self.survey = label, norm, effort, survey

    def least_lead(self, radius: float, steps: int = 0) -> float:
        """`steps` are those of the search for better slopes."""
        bounds = Bounds(self.network, self.norm, radius, self.effort, self.survey)
        values = self.top.cases(bounds.boxes[self.features], self.label[None])[0]
        values[self.label] = torch.inf
        by_function = self._bound_singly(bounds, values)
        values, order = values.sort(2)
        halves = values.shape[1]
        sums = (
            values[:, 0, :, None] if halves == 1 else values[:, 0, : _KEPT + 1, None] + values[:, 1, None, : _KEPT + 1]
        )
        can_rise = torch.ones_like(sums, dtype=torch.bool)
        if halves > 1:
            # The last row and column stand for all the cases beyond them.
            can_rise[:, _KEPT:], can_rise[:, :, _KEPT:] = False, False
            if values.shape[2] > 1:
                sums[(order[:, 0, : _KEPT + 1, None] == order[:, 1, None, : _KEPT + 1]) & can_rise] = torch.inf
        for count, own_steps in [(_PAIRS, 0)] * (halves > 1) + [(_OPTIMISED, steps)] * (steps > 0):
            rival, *ranks = places = self._worst(sums.where(can_rise, torch.inf), count)
            cases = [
                Cases(rival, torch.full_like(rival, half), order[rival, half, ranks[half]]) for half in range(halves)
            ]
            shares = [self._shares(each, by_function[each]) for each in cases]
            sums[places] = sums[places].fmax(self._bound(bounds, cases, shares, own_steps))
        return float(sums.min().nan_to_num(-torch.inf))

    def _bound_singly(self, bounds: Bounds, values: Tensor) -> Tensor:
        """Raise the worst values in place. Returns where the highest function did better than the constant one."""
        by_function, done = torch.ones_like(values, dtype=torch.bool), values == torch.inf
        for _ in range(_ROUNDS):
            other_half = values.amin(2, keepdim=True).flip(1) if values.shape[1] > 1 else 0
            totals = (values + other_half).masked_fill(done, torch.inf)
            if not totals.min() < least_sums(values.where(done, torch.inf)).min():
                break
            cases = Cases(*self._worst(totals, _CASES))
            found = self._bound(bounds, [cases], [self._shares(cases, by_function[cases])], 0)
            if values.shape[1] > 1:
                by_function[cases] = found > self.top.heights(self.label, cases).gather(1, cases.case[:, None])[:, 0]
            values[cases], done[cases] = values[cases].fmax(found), True
        return by_function

    def _worst(self, values: Tensor, count: int) -> tuple[Tensor, ...]:
        count = max(1, min(round(count * self.effort), int((values < torch.inf).sum())))
        places = values.flatten().topk(count, largest=False).indices
        _, rows, columns = values.shape
        return places // (rows * columns), places // columns % rows, places % columns

    def _shares(self, cases: Cases, by_function: Tensor) -> Tensor:
        """All on the highest function, or else on the case's own coordinate, whose function is constant."""
        heights = self.top.heights(self.label, cases)
        return torch.zeros_like(heights).scatter_(1, heights.argmax(1).where(by_function, cases.case)[:, None], 1)

    def _bound(self, bounds: Bounds, halves: list[Cases], shares: list[Tensor], steps: int) -> Tensor:
        def line(shares: list[Tensor]) -> tuple[Tensor, Rows]:
            """The sum of the halves' mixtures: its value at the original image, and its weights."""
            pairs = list(zip(halves, shares, strict=True))
            values = [(self.top.heights(self.label, cases) * mix).sum(1) for cases, mix in pairs]
            weights = [self.top.mixed(self.label, cases, mix) for cases, mix in pairs]
            return torch.stack(values).sum(0), Rows(torch.stack(weights).sum(0))

        if steps:
            return optimised(bounds, line, shares, steps)
        value, rows = line(shares)
        return value + bounds.least(self.features, rows)
