# Keys and their defaults are in tropbench/commands/certify.py; `tropbench certify --cfg job` prints them.
defaults:
  - _self_
  - top: tropical
  - model: lenet5
  - data: mnist
  - objective: standard
  - experiment@_global_: null
