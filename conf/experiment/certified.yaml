# Linear against tropical tops, trained for intervals and certified on the whole test set.
defaults:
  - override /objective: interval

command: certify
n: 10000
norm: linf
eps: ${objective.eps}

hydra:
  sweeper:
    params:
      objective.eps: 0.3,0.1
      top: tropical,linear
