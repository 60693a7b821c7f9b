# Linear against tropical tops, trained for intervals.
defaults:
  - override /objective: interval

command: certify
n: 2000
norm: linf
eps: ${objective.eps}
# A quarter of the usual training, since there are four.
train:
  epochs: 12
objective:
  ramp: 0.3

hydra:
  sweeper:
    params:
      objective.eps: 0.3,0.1
      top: tropical,linear
