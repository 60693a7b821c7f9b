# Keys and their defaults are in tropbench/commands/detect.py; `tropbench detect --cfg job` prints them.
defaults:
  - _self_
  - top: tropical
  - model: lenet5
  - data: mnist
  - objective: standard
  - gd: facet
  - detector: all
  - experiment@_global_: null
