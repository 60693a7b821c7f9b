# The persistent subgraph has unusually many edges.
name: edge_count
