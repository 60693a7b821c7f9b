"""Everything that determines a trained model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from tropbench.data import Data, Dataset, Mnist
from tropbench.models import LeNet5, Model, Top, TropicalTop
from tropbench.models.bases import Shape
from tropbench.models.inference import probe_images, require_classifier, seeded
from tropbench.settings import as_dict
from tropbench.store import file_digest, key, source_digest
from tropbench.training.loop import REVISION, Training
from tropbench.training.objectives import Objective, Standard


@dataclass(frozen=True)
class Blueprint:
    model: Model = field(default_factory=LeNet5)
    top: Top = field(default_factory=TropicalTop)
    data: Data = field(default_factory=Mnist)
    train: Training = field(default_factory=Training)
    seed: int = 0
    objective: Objective = field(default_factory=Standard)

    def build(self, shape: Shape, classes: int) -> nn.Module:
        """The untrained model. The caller's random state is left alone."""
        with seeded(self.seed):
            model = self.model.build(shape, classes, self.top)
            if any(map(is_lazy, model.parameters())):
                require_classifier(model, probe_images(shape))  # A lazy layer draws its weights at its first pass.
        return model

    def modules(self) -> list[str]:
        """The names of the modules whose code defines the model and its training."""
        return [*self.model.modules(), *self.top.modules(), *self.objective.modules()]

    def file_name(self, dataset: Dataset, written: Mapping[str, Any] | None = None) -> str:
        """Data counts by its content. `written` holds the settings as a checkpoint has them, without later ones."""
        settings = dict(written or as_dict(self))
        model, top, _, train, seed = (settings.pop(name, None) for name in ("model", "top", "data", "train", "seed"))
        code = source_digest(self.model.modules()[0])
        code += "".join(file_digest(path, name) for name, path in self.model.files().items() if path)
        code += source_digest(self.top.modules()[0])
        own = key(REVISION, model, code, top, dataset.digest, dataset.classes, train, seed, *settings.values())
        return f"{self.model.name}-{self.top.name}-{own}.safetensors"
