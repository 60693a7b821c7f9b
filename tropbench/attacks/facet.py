"""The facet attack."""

from dataclasses import dataclass

from tropbench.attacks.problem import Method


@dataclass(frozen=True)
class Facet(Method):
    name = "facet"
    effort: float = 1.0
