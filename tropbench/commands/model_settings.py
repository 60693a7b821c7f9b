"""The settings that choose a model and its data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from tropbench.commands.base import Experiment
from tropbench.errors import require
from tropbench.models import Custom, NoTop
from tropbench.settings import as_dict
from tropbench.store import Evidence
from tropbench.training import Blueprint, Standard
from tropbench.training.checkpoints import read_header, require_named_code

_TRAINING_GROUPS = ("train", "objective")


@dataclass(frozen=True)
class ModelExperiment(Experiment, Blueprint):
    checkpoint: Path | None = None
    device: str = "auto"
    store: Path = Path("outputs/store")
    always_trains: ClassVar[bool] = False
    """Otherwise a whole classifier that brings trained weights is taken as it is."""

    @property
    def blueprint(self) -> Blueprint:
        return Blueprint(**{field.name: getattr(self, field.name) for field in fields(Blueprint)})

    @property
    def names(self) -> str:
        objective = "" if isinstance(self.objective, Standard) else f" objective={self.objective.name}"
        return f"model={self.model.name} top={self.top.name} data={self.data.name}{objective}"

    def resolved(self, given: Collection[str]) -> Self:
        """A checkpoint brings its own model, top, training and, unless the user names other data, its data."""
        settings = replace(self, store=self.store.absolute())
        if not self.checkpoint:
            is_idle = isinstance(self.top, NoTop) and "top.features" in given and self.top.features
            require(not is_idle, "top.features is the width of a top, and top=none has none")
            return settings._with_framing(given, self.model.framing())
        require("model.weights" not in given, "checkpoint and model.weights both give the weights: drop one")
        stored = read_header(self.checkpoint).blueprint
        for key in given:
            group, _, field = key.partition(".")
            if group in ("model", "top", *_TRAINING_GROUPS):
                asked, found = (as_dict(getattr(side, group)).get(field or "name") for side in (self, stored))
                require(
                    asked == found or field.startswith("args"),
                    f"{key}={asked} contradicts checkpoint {self.checkpoint}, which has {found}",
                )
        require_named_code(self.checkpoint, stored.model, isinstance(self.model, Custom))
        model = stored.model
        if isinstance(self.model, Custom) and isinstance(model, Custom):
            model = model.with_code_of(self.model)
        changed = {key.split(".")[1] for key in given if key.startswith("data.")}
        data = (
            self.data if "data" in given else replace(stored.data, **{key: getattr(self.data, key) for key in changed})
        )
        settings = replace(settings, model=model, top=stored.top, train=stored.train, objective=stored.objective)
        framing = vars(stored.data.framing) | {"split": getattr(stored.data, "split", "content")}
        return replace(settings, data=data)._with_framing(given, framing)

    def _with_framing(self, given: Collection[str], framing: Mapping[str, Any]) -> Self:
        """The data as the model takes it, in all that the user left open."""
        usual = {key: value for key, value in framing.items() if f"data.{key}" not in given and hasattr(self.data, key)}
        return replace(self, data=replace(self.data, **usual))

    def input_files(self) -> dict[str, Path | None]:
        return {"checkpoint": self.checkpoint} | self.model.files()

    def evidence(self) -> Evidence:
        from tropbench.commands.setup import present_evidence  # That module builds on this one.

        return present_evidence(self)
