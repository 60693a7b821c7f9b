from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn

from tropbench.data import Mnist, Split
from tropbench.detectors import Clean, Profile, fit
from tropbench.topology import Network


@dataclass
class Digits:
    model: nn.Module
    clean: Clean
    held_out: Tensor
    test: Split


@pytest.fixture(scope="package")
def digits():
    """A briefly trained network, and three disjoint sets of clean images."""
    mnist = Mnist().load()
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 32), nn.ReLU(), nn.Linear(32, 10)]
    model = nn.Sequential(*layers)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.arange(12_800).split(64):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(mnist.train.images(rows)), mnist.train.labels[rows]).backward()
        optimiser.step()
    fitting, held_out, test = (mnist.test.subset(slice(first, 900, 3)) for first in range(3))
    clean = Clean(Network(model, mnist.shape), fitting.images(), fitting.labels.numpy(), rho=0.95)
    return Digits(model.eval(), clean, held_out.images(), test)


@pytest.fixture(scope="package")
def profile(digits):
    return fit([Profile(views=1200)], digits.clean, digits.held_out, false_positive_rate=0.05)[0]
