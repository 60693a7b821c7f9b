# @package _global_
# Your own network: set model.factory. It is the whole classifier unless you choose a top.
defaults:
  - override /top: none

model:
  name: custom
top:
  features: null
