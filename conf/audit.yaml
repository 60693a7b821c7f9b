# Keys and their defaults are in tropbench/commands/audit.py; `tropbench audit --cfg job` prints them.
defaults:
  - _self_
  - top: tropical
  - model: lenet5
  - data: mnist
  - objective: standard
  - experiment@_global_: null
