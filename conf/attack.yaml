# Keys and their defaults are in tropbench/commands/attack.py; `tropbench attack --cfg job` prints them.
defaults:
  - _self_
  - top: tropical
  - model: lenet5
  - data: mnist
  - objective: standard
  - gd: facet
  - tau: paper
  - experiment@_global_: null
