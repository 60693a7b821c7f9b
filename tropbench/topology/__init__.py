"""The graph that an image induces in a network, and its persistent homology."""

from tropbench.topology.diagram import bottleneck, diagrams, h1_diagram, longest_bars, wasserstein
from tropbench.topology.graph import RHO, Graph, Network, Rho, require_rho
from tropbench.topology.persistence import Persistence

__all__ = [
    "RHO",
    "Graph",
    "Network",
    "Persistence",
    "Rho",
    "bottleneck",
    "diagrams",
    "h1_diagram",
    "longest_bars",
    "require_rho",
    "wasserstein",
]
