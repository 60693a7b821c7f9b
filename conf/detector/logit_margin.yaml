# Baseline: the image lies close to the decision boundary.
name: logit_margin
