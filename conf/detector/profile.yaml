# Ours: do the graph's early levels agree with the network's answer?
name: profile
