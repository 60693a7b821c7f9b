# The persistent subgraph's edges are unusually light.
name: edge_weight
