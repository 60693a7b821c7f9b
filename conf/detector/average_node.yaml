# The persistent subgraph is unusually similar to all class signatures.
name: average_node
