# @package _global_
# The cross-entropy of the worst logits that intervals allow. LeNet5's tanh layers learn little from it, so the
# default model is another.
defaults:
  - override /model: normed_cnn

objective:
  name: interval
train:
  epochs: 50
  batch_size: 64
  rate: 0.0025
  schedule: cosine
  shift: 0
