# @package _global_
# The cross-entropy on the worst images that PGD finds. An epoch costs several ordinary ones, so there are fewer.
objective:
  name: pgd
train:
  epochs: 10
  rate: 0.002
  schedule: cosine
  shift: 0
