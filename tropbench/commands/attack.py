"""`tropbench attack`"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from tropbench.attacks import Altered, AttackResult, Facet, Method, PaperTau, Tau
from tropbench.attacks.checks import require_settings
from tropbench.attacks.selection import Selection
from tropbench.attacks.statistics import interval, summarise
from tropbench.commands.base import Context, Outcome
from tropbench.commands.samples import save_samples
from tropbench.commands.setup import ModelExperiment, load_setup
from tropbench.errors import Inapplicable, require, require_range
from tropbench.execution.devices import batch_size
from tropbench.models import AsymmetricTop, LinearTop, MaxoutTop
from tropbench.report.results import Headline
from tropbench.report.tables import Table, number, percent

MAX_PIXELS = 2**30
"""In all the attacked images together: 4 GiB, and as much again for the results."""


@dataclass(frozen=True)
class Settings(ModelExperiment):
    gd: Method = field(default_factory=Facet)
    tau: Tau = field(default_factory=PaperTau)
    n: int = 100
    kappa: float = 0.0
    msp: int = 1
    target: int | Literal["random", "all"] | None = None
    shards: int = 1
    shard: int | None = None
    """Do only this one of the shards, counted from 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("n", self.n, 1)
        require_settings(self.kappa, self.msp)
        require_range("shards", self.shards, 1, 1000)
        require_range("shard", self.shard or 0, 0, self.shards - 1)

    def resolved(self, given: Collection[str]) -> Self:
        settings = super().resolved(given)
        if self.gd.needs_tropical_top and isinstance(settings.top, LinearTop | AsymmetricTop | MaxoutTop):
            raise Inapplicable(f"gd={self.gd.name} needs a tropical top, not top={settings.top.name}")
        if isinstance(self.gd, Altered):
            is_nested = self.gd.tau != PaperTau() or any(key.startswith("gd.tau") for key in given)
            is_twice = is_nested and self.tau != self.gd.tau and ("tau" in given or self.tau != PaperTau())
            require(not is_twice, "tau and gd.tau set the same thing: drop one")
            tau = self.gd.tau if is_nested else self.tau
            return replace(settings, gd=replace(self.gd, tau=tau), tau=tau)
        if self.tau != PaperTau():
            raise Inapplicable(f"tau is for gd=altered, not gd={self.gd.name}")
        return settings

    def divided(self) -> Sequence[Self]:
        is_whole = self.shards > 1 and self.shard is None
        return [replace(self, shard=shard) for shard in range(self.shards)] if is_whole else []


def run(settings: Settings, context: Context) -> Outcome:
    setup = load_setup(settings, context)
    classes = setup.dataset.classes
    fixed_target = settings.target if isinstance(settings.target, int) else None
    require_range("target", fixed_target or 0, 0, classes - 1)
    chosen, targets = _aimed(setup.first_correct(settings.n, fixed_target), settings, classes)
    batch = batch_size(chosen.images, setup.victim.device)
    rows = _own_rows(settings, len(chosen.labels), batch)
    if rows.start >= len(chosen.labels):
        return Outcome(
            {}, [Table("attack", "No batch fell to this shard", ["Attacked"], [["0"]])], evidence=setup.evidence
        )
    chosen, targets = chosen[rows], None if targets is None else targets[rows]

    began = time.perf_counter()
    options = {"gd": settings.gd, "targets": targets, "kappa": settings.kappa, "msp": settings.msp}
    result = setup.attack(chosen.images, chosen.labels, batch=batch, **options)
    metrics = _metrics(result, chosen) | {"seconds": time.perf_counter() - began}
    if isinstance(settings.gd, Altered):
        metrics["tau_shrinks"] = int(result.events.sum())

    columns = {"success_8bit": result.success_8bit, "passes": result.passes}
    columns |= {} if targets is None else {"target": targets}
    figures = (
        {}
        if settings.shard is not None
        else save_samples(context.folder, setup, chosen, result.images, result.l2, columns)
    )
    headlines = [
        Headline("Success rate", metrics["success_rate"], "share"),
        Headline("Mean L2", metrics["mean_l2"]),
        Headline("Median L2", metrics["median_l2"], may_be_infinite=True),
        Headline("Passes per image", metrics["passes"] / metrics["attacked"], "count"),
    ]
    return Outcome(metrics, [_table(settings, metrics)], figures, chosen.caveat(classes), headlines, setup.evidence)


def _aimed(chosen: Selection, settings: Settings, classes: int) -> tuple[Selection, Tensor | None]:
    """One row per attack, and its target."""
    repeats = classes - 1 if settings.target == "all" else 1
    pixels = repeats * chosen.images.numel()
    require(pixels <= MAX_PIXELS, f"these attacks hold {pixels:,} pixels, over the limit of {MAX_PIXELS:,}: lower n")
    if settings.target is None:
        return chosen, None
    if isinstance(settings.target, int):
        return chosen, torch.full_like(chosen.labels, settings.target)
    if settings.target == "random":
        draws = [
            np.random.default_rng([settings.seed, index]).integers(1, classes) for index in chosen.indices.tolist()
        ]
        return chosen, (chosen.labels + torch.tensor(draws)) % classes
    return chosen.towards_every_other(classes)


def _own_rows(settings: Settings, count: int, size: int) -> slice:
    """A shard is a run of whole batches, so the undivided attack later finds each of them in the store."""
    if settings.shard is None:
        return slice(0, count)
    batches = np.array_split(np.arange(0, count, size), settings.shards)[settings.shard]
    return slice(int(batches[0]), int(batches[-1]) + size) if len(batches) else slice(count, count)


def _metrics(result: AttackResult, chosen: Selection) -> dict[str, Any]:
    attacked, succeeded = len(result.l2), int(result.success.sum())
    return {
        "attacked": attacked,
        "images": len(chosen.indices.unique()),
        "misclassified": chosen.misclassified,
        "succeeded": succeeded,
        **summarise(result.l2.numpy()),
        "success_interval": interval(succeeded, attacked),
        "success_rate_8bit": int(result.success_8bit.sum()) / attacked,
        "passes": int(result.passes.sum()),
        "reused": result.reused,
    }


def _table(settings: Settings, metrics: dict[str, Any]) -> Table:
    low, high = map(percent, metrics["success_interval"])
    cells = {
        "Success rate": f"{percent(metrics['success_rate'])} ({metrics['succeeded']}/{metrics['attacked']})",
        "95% interval": f"{low} to {high}",
        "Mean L2": number(metrics["mean_l2"]),
        "Median L2": number(metrics["median_l2"]),
        "Success at 8 bits": percent(metrics["success_rate_8bit"]),
        "Passes per image": number(metrics["passes"] / metrics["attacked"], 0),
        "Seconds": number(metrics["seconds"], 1),
    }
    aim = "" if settings.target is None else f" target={settings.target}"
    title = (
        f"gd={settings.gd.name} msp={settings.msp} κ={settings.kappa:g}{aim} "
        f"on model={settings.model.name} top={settings.top.name} data={settings.data.name}"
    )
    note = (
        "The mean is over the successes; the median counts a failure as ∞. "
        f"Test images passed over as already misclassified: {metrics['misclassified']}."
    )
    if metrics["reused"]:
        note += f" {percent(metrics['reused'], 0)} of the work came from the store and is not in the time."
    return Table("attack", title, list(cells), [list(cells.values())], note)
