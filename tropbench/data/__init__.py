"""Data sets as tensors in [0, 1]."""

from tropbench.data.dataset import Dataset, Split, as_images
from tropbench.data.sources import Cifar10, Cifar100, Data, FashionMnist, Files, Kmnist, Mnist, Svhn

__all__ = [
    "Cifar10",
    "Cifar100",
    "Data",
    "Dataset",
    "FashionMnist",
    "Files",
    "Kmnist",
    "Mnist",
    "Split",
    "Svhn",
    "as_images",
]
