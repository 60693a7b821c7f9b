# @package _global_
# The clean cross-entropy, plus how far PGD can move the prediction. An epoch costs several ordinary ones, so there are fewer.
objective:
  name: trades
train:
  epochs: 10
  rate: 0.002
  schedule: cosine
  shift: 0
