# Baseline: the distance of the last features from the nearest class.
name: mahalanobis
