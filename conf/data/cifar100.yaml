# Fetched by torchvision into data.cache.
name: cifar100
