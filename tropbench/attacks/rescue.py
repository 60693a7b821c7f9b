"""A start for the facet attack where its race found no success at all."""

import torch
from torch import Tensor

from tropbench.attacks.problem import Problem
from tropbench.attacks.slide import RELU_SOFTNESS
from tropbench.models.classifier import Outputs
from tropbench.threat import L2

_STEPS, _STRIDE = 100, 0.01
"""A step moves the pixels by this much, as a root mean square."""


def rescued(problem: Problem, starts: Tensor, attempt: int) -> Tensor:
    """Images without a success start anew from any one that can be found, first from their start and then from grey."""
    if (lost := problem.nearest.isinf()).any():
        points = problem.clip(torch.full_like(starts, 0.5)) if attempt else starts
        starts[lost] = _any_success(problem[lost], points[lost])
    return starts


def _any_success(problem: Problem, points: Tensor) -> Tensor:
    """The way heeds no distance. Towards a tropical centre it has no flat ground either."""
    centres, logits = problem.network.centres, problem.forward(problem.originals).logits
    winners = problem.goal.classes if problem.goal.targeted else problem.goal.own_and_others(logits)[1].argmax(1)

    def off_centre(outputs: Outputs, rows: slice) -> Tensor:
        assert centres is not None
        return (outputs.features - centres[winners[rows]]).var(1)

    way, stride = torch.zeros_like(points), _STRIDE * points.shape[1] ** 0.5
    for step in range(_STEPS):
        softness = RELU_SOFTNESS * (1 - step / _STEPS) ** 2
        found = problem.evaluate(points, problem.log_odds if centres is None else off_centre, softness)
        can_move = problem.box.room(points - problem.originals, -found.gradient) > 0
        way = 0.8 * way + L2.unit(found.gradient * can_move)
        points = problem.clip(points - stride * (found.margin >= 0)[:, None] * L2.unit(way))
    return points.where(problem.nearest.isinf()[:, None], problem.ledger.points[problem.images])
