"""Searching in half precision. Nothing that it finds counts until the exact network has borne it out."""

import copy
from dataclasses import replace

import torch

from tropbench.attacks.problem import Problem

_SAMPLE = 16
_MARGIN_ERROR, _LEAST_COSINE = 0.03, 0.9
_STRETCHES = (1.002, 1.01)
_SHORTFALL, _FINAL_ERROR = 0.02, 0.05


def roughened(problem: Problem) -> Problem:
    """The problem in half precision, with successes of its own. Or itself, where that is no quicker or too coarse."""
    if problem.network.rough is None or problem.goal.eps is not None:
        return problem
    ledger = copy.copy(problem.ledger)
    ledger.points, ledger.distance = ledger.points.clone(), ledger.distance.clone()
    rough = replace(problem, network=problem.network.rough, ledger=ledger)
    exact, coarse = (each[:_SAMPLE].evaluate(each.originals[:_SAMPLE]) for each in (problem, rough))
    error = ((coarse.margin - exact.margin) / exact.margin).abs().median()
    cosine = torch.cosine_similarity(coarse.gradient, exact.gradient, eps=0).nan_to_num(0).median()
    return rough if (error < _MARGIN_ERROR) & (cosine > _LEAST_COSINE) else problem


def borne_out(problem: Problem, rough: Problem) -> torch.Tensor:
    """Try the rough successes that seem nearer. Returns where the two networks agree about the result."""
    for stretch in _STRETCHES:
        if part := problem[stretch * rough.nearest < 0.998 * problem.nearest]:
            part.forward(part.clip(part.originals.lerp(rough.ledger.points[part.images], stretch)))
    is_as_near, best = problem.nearest <= (1 + _SHORTFALL) * rough.nearest, problem.ledger.points[problem.images]
    # At the result the exact margin is 0, so the rough one is its error.
    before, error = (rough.goal.margin(rough.forward(points).logits) for points in (problem.originals, best))
    return is_as_near & (error.abs() < _FINAL_ERROR * before)
