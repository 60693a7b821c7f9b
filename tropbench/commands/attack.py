"""`tropbench attack`"""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from tropbench.attacks import Altered, Facet, Method, PaperTau, Tau
from tropbench.attacks.checks import require_settings
from tropbench.attacks.selection import Selection
from tropbench.attacks.statistics import interval, summarise
from tropbench.commands.base import Context, Outcome
from tropbench.commands.model_settings import ModelExperiment
from tropbench.commands.samples import Samples, collecting, save_pictures
from tropbench.commands.setup import Setup, load_setup, require_few_pixels
from tropbench.errors import Inapplicable, require, require_positive, require_range
from tropbench.execution.devices import batch_size
from tropbench.models import AsymmetricTop, LinearTop, MaxoutTop
from tropbench.report.results import Headline
from tropbench.report.tables import Table, number, percent
from tropbench.settings import Radius
from tropbench.threat import NormName, norm_named


@dataclass(frozen=True)
class Settings(ModelExperiment):
    gd: Method = field(default_factory=Facet)
    tau: Tau = field(default_factory=PaperTau)
    n: int = 100
    norm: NormName = "l2"
    eps: Radius | None = None
    """Any success within this distance will do, and none beyond it counts."""
    bits: int | None = None
    """Results lie on the grid of so many bits."""
    kappa: float = 0.0
    msp: int = 1
    target: int | Literal["random", "all"] | None = None
    shards: int = 1
    shard: int | None = None
    """Do only this one of the shards, counted from 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("n", self.n, 1)
        require_settings(self.kappa, self.msp, self.bits)
        if self.eps is not None:
            require_positive("eps", self.eps)
        require_range("shards", self.shards, 1, 1000)
        require_range("shard", self.shard or 0, 0, self.shards - 1)

    def resolved(self, given: Collection[str]) -> Self:
        settings = super().resolved(given)
        self.gd.require_fit(self.norm, self.eps is not None)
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
    batch = batch_size(len(chosen), chosen[:1].pixels, setup.victim.device, settings.shards)
    rows = _own_rows(settings, len(chosen), batch)
    if rows.start >= len(chosen):
        return Outcome(
            {}, [Table("attack", "No batch fell to this shard", ["Attacked"], [["0"]])], evidence=setup.evidence
        )
    chosen, targets = chosen[rows], None if targets is None else targets[rows]

    label, totals = norm_named(settings.norm).label, Counter[str]()
    with collecting(context.folder, setup, norm_named(settings.norm)) as samples:
        for part in chosen.parts(batch):
            totals.update(
                _attack(setup, settings, chosen[part], None if targets is None else targets[part], batch, samples)
            )
        figures = samples.save() if settings.shard is None else {}
    metrics = _metrics(samples.columns(), chosen) | {
        "reused": totals["reused"] / len(chosen),
        "seconds": totals["seconds"],
    }
    if isinstance(settings.gd, Altered):
        metrics["tau_shrinks"] = totals["events"]
    headlines = [
        Headline("Success rate", metrics["success_rate"], "share"),
        Headline(f"Mean {label}", metrics["mean_distance"]),
        Headline(f"Median {label}", metrics["median_distance"], may_be_infinite=True),
        Headline("Passes per image", metrics["passes"] / metrics["attacked"], "count"),
    ]
    outcome = Outcome(metrics, [_table(settings, metrics)], figures, chosen.caveat(classes), headlines)
    return setup.described(outcome, len(chosen.indices.unique()) + chosen.misclassified, chosen.clean_accuracy)


def _attack(
    setup: Setup, settings: Settings, chosen: Selection, targets: Tensor | None, batch: int, samples: Samples
) -> dict[str, Any]:
    """Attack as many images as fit in memory, and return what adds up over such parts."""
    options = {key: getattr(settings, key) for key in ("gd", "norm", "eps", "bits", "kappa", "msp")}
    began = time.perf_counter()
    result = setup.attack(chosen.images, chosen.labels, targets=targets, batch=batch, **options)
    seconds = time.perf_counter() - began
    columns = {"success_8bit": result.success_8bit, "passes": result.passes}
    samples.add(chosen, result.images, result.distance, columns | ({} if targets is None else {"target": targets}))
    if settings.bits and 8 % settings.bits == 0 and settings.shard is None:
        save_pictures(samples.folder / "adversarial", chosen, targets, result.images, result.success)
    return {"seconds": seconds, "reused": result.reused * len(chosen), "events": int(result.events.sum())}


def _aimed(chosen: Selection, settings: Settings, classes: int) -> tuple[Selection, Tensor | None]:
    """One row per attack, and its target."""
    repeats = classes - 1 if settings.target == "all" else 1
    require_few_pixels(repeats * chosen.pixels)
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


def _metrics(columns: Mapping[str, Tensor], chosen: Selection) -> dict[str, Any]:
    attacked, succeeded = len(chosen), int(columns["success"].sum())
    return {
        "attacked": attacked,
        "images": len(chosen.indices.unique()),
        "misclassified": chosen.misclassified,
        "succeeded": succeeded,
        **summarise(columns["distance"].numpy(), columns["l2"].numpy()),
        "success_interval": interval(succeeded, attacked),
        "success_rate_8bit": int(columns["success_8bit"].sum()) / attacked,
        "passes": int(columns["passes"].sum()),
    }


def _table(settings: Settings, metrics: dict[str, Any]) -> Table:
    label = norm_named(settings.norm).label
    low, high = map(percent, metrics["success_interval"])
    cells = {
        "Success rate": f"{percent(metrics['success_rate'])} ({metrics['succeeded']}/{metrics['attacked']})",
        "95% interval": f"{low} to {high}",
        f"Mean {label}": number(metrics["mean_distance"], significant=True),
        f"Median {label}": number(metrics["median_distance"], significant=True),
        "Success at 8 bits": percent(metrics["success_rate_8bit"]),
        "Passes per image": number(metrics["passes"] / metrics["attacked"], 0),
        "Seconds": number(metrics["seconds"], 1),
    }
    given = {"target": settings.target, "eps": settings.eps and f"{settings.eps:.4g}", "bits": settings.bits}
    aim = "".join(f" {key}={value}" for key, value in given.items() if value is not None)
    title = f"gd={settings.gd.name} msp={settings.msp} κ={settings.kappa:g}{aim} on {settings.names}"
    note = (
        "The mean is over the successes; the median counts a failure as ∞. "
        f"Test images passed over as already misclassified: {metrics['misclassified']}."
    )
    if settings.eps is not None:
        note += " A search stops at its first success within eps, so these distances are not the least."
    if metrics["reused"]:
        note += f" {percent(metrics['reused'], 0)} of the work came from the store and is not in the time."
    return Table("attack", title, list(cells), [list(cells.values())], note)
