"""Upper bounds on the distance: the search methods, the audit, and one place that verifies what they return."""

from tropbench.attacks.carlini_wagner import Altered, Plain
from tropbench.attacks.ddn import Ddn
from tropbench.attacks.ensemble import AuditResult, audit
from tropbench.attacks.facet import Facet
from tropbench.attacks.pgd import Pgd
from tropbench.attacks.problem import Method, Problem
from tropbench.attacks.run import AttackResult, attack
from tropbench.attacks.secant import Secant
from tropbench.attacks.square import Square
from tropbench.attacks.thresholds import ConstantTau, DecayingTau, PaperTau, Tau
from tropbench.attacks.victim import Victim

__all__ = [
    "Altered",
    "AttackResult",
    "AuditResult",
    "ConstantTau",
    "Ddn",
    "DecayingTau",
    "Facet",
    "Method",
    "PaperTau",
    "Pgd",
    "Plain",
    "Problem",
    "Secant",
    "Square",
    "Tau",
    "Victim",
    "attack",
    "audit",
]
