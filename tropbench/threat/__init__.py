"""What an attacker may do, and what counts as a success."""

from tropbench.threat.goal import Goal
from tropbench.threat.norms import L1, L2, LINF, Norm, NormName, norm_named

__all__ = ["L1", "L2", "LINF", "Goal", "Norm", "NormName", "norm_named"]
