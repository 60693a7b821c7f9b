"""What an attacker may do, and what counts as a success."""

from tropbench.threat.goal import Goal

__all__ = ["Goal"]
