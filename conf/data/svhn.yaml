# Fetched by torchvision into data.cache.
name: svhn
