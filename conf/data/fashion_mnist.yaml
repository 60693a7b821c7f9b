# Fetched by torchvision into data.cache.
name: fashion_mnist
