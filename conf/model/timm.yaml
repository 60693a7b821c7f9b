# @package _global_
# A pretrained network of the timm library: set model.id. It is the whole classifier unless you choose a top.
defaults:
  - override /top: none

model:
  name: timm
top:
  features: 256
