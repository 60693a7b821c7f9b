# Linear against tropical tops, with and without adversarial training at L∞ 0.3, audited in each norm.
defaults:
  - override /model: small_cnn

command: audit
n: 200
train:
  epochs: 10
  rate: 0.002
  schedule: cosine
  shift: 0

hydra:
  sweeper:
    params:
      norm: linf,l2,l1
      objective: standard,pgd
      seed: 0,1,2
      top: linear,tropical
