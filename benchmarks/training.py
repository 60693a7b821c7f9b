"""One epoch against the usual loop over a torchvision DataLoader, ordinary and with Foolbox's PGD."""

import gzip
import tempfile
from pathlib import Path

import foolbox
import torch
import torchvision
from common import arguments, show, timed
from torchvision import transforms

import tropbench.data
from tropbench.models import LeNet5, SmallCnn
from tropbench.progress import silent
from tropbench.training import Blueprint, PgdTraining, Standard, Training
from tropbench.training.loop import Trainer


def usual_epoch(model, loader, objective):
    optimiser = torch.optim.Adam(model.parameters())
    for images, labels in loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        if isinstance(objective, PgdTraining):
            pgd = foolbox.attacks.LinfPGD(steps=objective.steps, rel_stepsize=2.5 / objective.steps)
            images = pgd.run(foolbox.PyTorchModel(model.eval(), (0, 1), device), images, labels, epsilon=objective.eps)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model.train()(images), labels).backward()
        optimiser.step()


def compare(base, objective, shift, root):
    def fresh():
        return Blueprint(base).build(mnist.shape, mnist.classes).to(device)

    Trainer(fresh(), mnist.train.subset(slice(500)), Training(), 0, objective).epoch(0.001, silent)  # Warms up.
    trainer = Trainer(fresh(), mnist.train, Training(shift=shift), 0, objective)
    _, ours = timed(lambda: trainer.epoch(0.001, silent))
    crop = [transforms.RandomCrop(28, padding=shift)] if shift else []
    data = torchvision.datasets.MNIST(root, transform=transforms.Compose([*crop, transforms.ToTensor()]))
    data = torch.utils.data.Subset(data, range(len(trainer.train)))
    loader = torch.utils.data.DataLoader(data, 64, True, num_workers=options.workers, pin_memory=device.type == "cuda")
    _, usual = timed(lambda: usual_epoch(fresh(), loader, objective))
    return [base.name, objective.name, shift, ours, usual, usual / ours]


options = arguments(__doc__, device="cpu", workers=0)
device, mnist = torch.device(options.device), tropbench.data.Mnist().load()
with tempfile.TemporaryDirectory() as root:
    raw = Path(root, "MNIST", "raw")
    raw.mkdir(parents=True)
    for file in Path(tropbench.data.__file__).parent.glob("mnist/*.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    cases = [(LeNet5(), Standard(), 2), (LeNet5(), Standard(), 0), (SmallCnn(), PgdTraining(ramp=0), 0)]
    rows = [compare(*case, root) for case in cases]
show(["model", "objective", "shift", "seconds", "the usual loop's", "times as fast"], rows)
