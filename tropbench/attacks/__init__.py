"""Minimum-L2 attacks: the search methods, and one place that verifies what they return."""

from tropbench.attacks.carlini_wagner import Altered, Plain
from tropbench.attacks.ddn import Ddn
from tropbench.attacks.facet import Facet
from tropbench.attacks.problem import Method, Problem
from tropbench.attacks.run import AttackResult, attack
from tropbench.attacks.thresholds import ConstantTau, DecayingTau, PaperTau, Tau
from tropbench.attacks.victim import Victim

__all__ = [
    "Altered",
    "AttackResult",
    "ConstantTau",
    "Ddn",
    "DecayingTau",
    "Facet",
    "Method",
    "PaperTau",
    "Plain",
    "Problem",
    "Tau",
    "Victim",
    "attack",
]
