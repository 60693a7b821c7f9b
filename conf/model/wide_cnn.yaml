# @package _global_
# The homology paper's network. It trains for 50 epochs there; these few pass 98%.
model:
  name: wide_cnn
top:
  features: 1024
train:
  epochs: 6
  batch_size: 128
  shift: 0
