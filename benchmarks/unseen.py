"""The facet attack on models that it was not tuned on, against Foolbox's DDN at 1,000 steps."""

from pathlib import Path

import foolbox
import numpy as np
import torch
from common import arguments, show, timed
from facet import from_foolbox, mean_ratio
from torch import nn

from tropbench.attacks import attack
from tropbench.attacks.statistics import summarise
from tropbench.data import Files
from tropbench.models import Training, TropicalLayer, logits_of
from tropbench.progress import silent
from tropbench.training.loop import Trainer


def fashion_network(path):
    """Strided convolutions, batch normalisation and GELU: none of them is in the networks that were tuned on."""
    data = Files(Path(path)).load()
    blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.GELU()) for a, b in ((1, 16), (16, 32))]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(1568, 32), TropicalLayer(32, 10))
    Trainer(model, data.train, Training(epochs=1, shift=0), seed=0).run(silent, lambda: None)
    return model, data.test.images(slice(1000)), data.test.labels[:1000]


def wide_layer():
    """Points scattered about the weights of a bare layer, 512 wide with 100 classes."""
    layer, labels = TropicalLayer(512, 100), torch.arange(1000) % 100
    layer.weight.data = torch.rand(100, 512)
    return layer, (layer.weight.data[labels] + 0.08 * torch.randn(1000, 512)).clamp(0, 1), labels


def wide_network():
    """The same layer on an untrained base, with the weights placed on the features of 100 random inputs."""
    model, centres = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), TropicalLayer(512, 100)), torch.rand(100, 256)
    model[2].weight.data, labels = model[:2](centres).detach(), torch.arange(1000) % 100
    return model, (centres[labels] + 0.1 * torch.randn(1000, 256)).clamp(0, 1), labels


def compare(name, model, images, labels, n):
    model.eval().requires_grad_(False)
    right = (logits_of(model, images).argmax(1) == labels).nonzero()[:n, 0]
    images, labels = images[right], labels[right]
    result, seconds = timed(lambda: attack(model, images, labels))
    found, ddn_seconds = timed(lambda: from_foolbox(foolbox.attacks.DDNAttack(steps=1000))(model, images, labels))
    ddn = (found - images).flatten(1).norm(dim=1).where(logits_of(model, found).argmax(1) != labels, torch.inf)
    ratio = mean_ratio({"l2": result.l2.tolist()}, {"l2": ddn.tolist()})
    return [
        [name, "facet", *summarise(result.l2.numpy()).values(), seconds, ratio],
        [name, "Foolbox DDN", *summarise(ddn.numpy()).values(), ddn_seconds, np.nan],
    ]


options = arguments(__doc__, n=50, fashion="/usr/share/datasets/fashion-mnist")
torch.manual_seed(0)
rows = compare("Fashion-MNIST", *fashion_network(options.fashion), options.n)
rows += compare("bare 512 x 100", *wide_layer(), options.n)
rows += compare("dense + 512 x 100", *wide_network(), options.n)
show(["model", "attack", "success", "mean L2", "median L2", "seconds", "mean over DDN's"], rows)
