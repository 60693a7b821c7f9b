"""One epoch of LeNet5 against the usual loop over a torchvision DataLoader."""

import gzip
import tempfile
from functools import partial
from pathlib import Path

import torch
import torchvision
from common import arguments, show, timed
from torchvision import transforms

import tropbench.data
from tropbench.models import Blueprint, Training
from tropbench.progress import silent
from tropbench.training.loop import Trainer


def usual_epoch(model, data):
    optimiser = torch.optim.Adam(model.parameters())
    for images, labels in torch.utils.data.DataLoader(data, 64, shuffle=True):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()


if __name__ == "__main__":
    options = arguments(__doc__)
    mnist = tropbench.data.Mnist().load()
    trainer = Trainer(Blueprint().build(mnist.shape, mnist.classes), mnist.train, Training(), seed=0)
    _, ours = timed(lambda: trainer.epoch(0.001, silent))
    rows = [["tropbench, with its random shifts", ours, 1.0]]
    with tempfile.TemporaryDirectory() as root:
        raw = Path(root, "MNIST", "raw")
        raw.mkdir(parents=True)
        for file in Path(tropbench.data.__file__).parent.glob("mnist/*.gz"):
            (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
        shifted = transforms.Compose([transforms.RandomCrop(28, padding=2), transforms.ToTensor()])
        for name, transform in {"no shifts": transforms.ToTensor(), "the same shifts": shifted}.items():
            data = torch.utils.data.Subset(
                torchvision.datasets.MNIST(root, transform=transform), range(len(trainer.train))
            )
            model = Blueprint().build(mnist.shape, mnist.classes)
            _, seconds = timed(partial(usual_epoch, model, data))
            rows.append([f"DataLoader, {name}", seconds, ours / seconds])
    show(["loop", "seconds", "ours over it"], rows)
