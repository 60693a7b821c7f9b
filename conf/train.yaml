# Keys and their defaults are in tropbench/commands/train.py; `tropbench train --cfg job` prints them.
defaults:
  - _self_
  - top: tropical
  - model: lenet5
  - data: mnist
  - objective: standard
  - experiment@_global_: null
