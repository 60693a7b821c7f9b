# @package _global_
# torchvision's ResNet-18 for small images. The top sits on its 512 pooled features.
model:
  name: resnet18
top:
  features: null
