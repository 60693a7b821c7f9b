# Baseline: the answer changes when the image loses bits.
name: feature_squeezing
