"""Everything that determines a trained model."""

from dataclasses import dataclass, field

import torch
from torch import nn

from tropbench.data import Data, Dataset, Mnist
from tropbench.files import FORMAT
from tropbench.models.bases import LeNet5, Model, Shape
from tropbench.models.tops import Top, TropicalTop
from tropbench.models.training import Training
from tropbench.settings import fingerprint


@dataclass(frozen=True)
class Blueprint:
    model: Model = field(default_factory=LeNet5)
    top: Top = field(default_factory=TropicalTop)
    data: Data = field(default_factory=Mnist)
    train: Training = field(default_factory=Training)
    seed: int = 0

    def build(self, shape: Shape, classes: int) -> nn.Module:
        """The untrained model. The caller's random state is left alone."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return self.model.build(shape, classes, self.top)

    def file_name(self, dataset: Dataset) -> str:
        """Data counts by its content, so that an edited file never finds a stale checkpoint."""
        code = self.model.digest() + self.top.digest()
        key = fingerprint(FORMAT, self.model, code, self.top, dataset.digest, dataset.classes, self.train, self.seed)
        return f"{self.model.name}-{self.top.name}-{key}.safetensors"
