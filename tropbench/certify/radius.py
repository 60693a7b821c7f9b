"""Finding the largest radius at which a bound on the lead still holds."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tropbench.certify.linear import SLACK
from tropbench.certify.network import Network

_OCTAVES, _BISECTIONS = 24, 12
_TOLERANCE = 0.015
_USUAL_POWER = 1.7
"""A bound loses about this power of the radius."""


def holds_by_intervals(network: Network, radius: Tensor, labels: Tensor, needed: Tensor) -> Tensor:
    least = network.least_leads(radius, labels)
    return least - SLACK * (leads_of(network.top.centre, labels) - least) > needed


def leads_of(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


def interval_radius(network: Network, limit: Tensor, labels: Tensor, needed: Tensor) -> Tensor:
    """For a batch, by bisecting the logarithm. It holds in every norm, since no pixel moves farther than that."""
    proved, octaves = torch.zeros_like(limit), torch.full_like(limit, _OCTAVES / 2)
    for step in range(2, 2 + _BISECTIONS):
        holds = holds_by_intervals(network, radius := limit * 0.5**octaves, labels, needed)
        proved, octaves = radius.where(holds, proved), octaves + torch.where(holds, -1, 1) * _OCTAVES / 2**step
    return proved


def largest_radius(loss: Callable[[float], float], proved: float, guess: float, limit: float, trials: int) -> float:
    """`loss` is the share of the lead that the bound gives up, so a radius is proved where it is below 1.

    It is roughly a power of the radius, so this is the Illinois method on their logarithms.
    """
    ends: dict[bool, tuple[float, float]] = {}
    radius, held = min(guess, limit), None
    for _ in range(trials):
        holds, excess = loss(radius) < 1, math.log(min(max(loss(radius), 1e-6), 1e6)) + _TOLERANCE
        if holds == held and (not holds) in ends:
            ends[not holds] = ends[not holds][0], ends[not holds][1] / 2
        ends[holds], held, proved = (radius, excess), holds, radius if holds else proved
        failed = ends[False][0] if False in ends else math.inf
        if (holds and (excess > -_TOLERANCE or radius == limit)) or failed < (1 + _TOLERANCE) * proved:
            break
        if len(ends) == 2:
            radius = proved * (failed / proved) ** (ends[True][1] / (ends[True][1] - ends[False][1]))
        else:
            radius = min(limit, max(radius * math.exp(-excess / _USUAL_POWER), (proved * radius) ** 0.5 * (not holds)))
    return proved
