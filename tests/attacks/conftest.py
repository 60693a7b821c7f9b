import pytest
import torch
from torch import nn

from tropbench.models import TropicalLayer


@pytest.fixture
def linear():
    """A linear model on 12 pixels with 4 classes, 6 images, and their predicted labels."""
    torch.manual_seed(0)
    model, images = nn.Linear(12, 4).requires_grad_(False), 0.2 + 0.6 * torch.rand(6, 12)
    model.weight.normal_()
    model.weight -= model.weight.mean(1, keepdim=True)
    return model, images, model(images).argmax(1)


@pytest.fixture
def tropical():
    """A small network with a tropical top, 6 images of 4x4 pixels, and their predicted labels."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 8), TropicalLayer(8, 4))
    model.requires_grad_(False)
    model[1].weight.normal_()
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    model[3].weight.normal_()
    images = torch.rand(6, 1, 4, 4)
    return model, images, model(images).argmax(1)
