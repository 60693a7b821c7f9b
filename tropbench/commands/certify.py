"""`tropbench certify`"""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tropbench.attacks import Facet, Secant, Victim
from tropbench.attacks.statistics import interval, summarise
from tropbench.certify import certify
from tropbench.certify.run import MOST_EFFORT, bounded_graph
from tropbench.commands.audit import RadiusSettings
from tropbench.commands.base import Context, Outcome
from tropbench.commands.samples import collecting
from tropbench.commands.setup import load_setup
from tropbench.errors import Unfinished, require_range
from tropbench.execution.devices import batch_size
from tropbench.report.figures import draw_bounds
from tropbench.report.results import Headline
from tropbench.report.tables import Table, number, percent
from tropbench.threat import NormName, norm_named


@dataclass(frozen=True)
class Settings(RadiusSettings):
    norm: NormName = "linf"
    effort: float = 1.0
    """Of the proof. 0 uses intervals alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("effort", self.effort, 0, MOST_EFFORT)


def run(settings: Settings, context: Context) -> Outcome:
    setup = load_setup(settings, context, vet=lambda model, images: bounded_graph(Victim(model, images)))
    chosen, norm, seconds = setup.first(settings.n), norm_named(settings.norm), 0.0
    options: dict[str, Any] = {
        "effort": settings.effort,
        "store": settings.store / "proofs",
        "progress": context.progress,
    }
    gd = Facet() if setup.victim.has_gradients(chosen[:8].images) else Secant()
    with collecting(context.folder, setup, norm) as samples:
        for rows in chosen.parts(batch_size(len(chosen), chosen[:1].pixels, setup.victim.device)):
            part, began = chosen[rows], time.perf_counter()
            radius = certify(setup.victim, part.images, part.labels, settings.norm, settings.eps, **options).radius
            seconds += time.perf_counter() - began
            # The proved images are attacked too, which checks the proof.
            found = setup.attack(part.images, part.labels, gd=gd, norm=settings.norm, eps=settings.eps)
            distance = found.distance.where(~found.misclassified, 0)
            _require_sound(part.indices, radius, distance)
            samples.add(part, found.images, distance, {"radius": radius})
        figures, columns = samples.save(), samples.columns()

    bounds = columns["radius"].numpy(), columns["distance"].numpy()
    metrics = _metrics(settings, *bounds) | {"seconds": seconds}
    clean = metrics["clean_accuracy"] if setup.is_labelled else None
    headlines, summary = [Headline("Clean accuracy", clean, "share")], ""
    if settings.eps is None:
        draw_bounds(context.folder / "robustness.png", {"": bounds}, norm.label)
        figures = {"robustness.png": "The true robust accuracy lies between the proved and the attacked."} | figures
        headlines.append(Headline(f"Mean proved {norm.label}", metrics["mean_radius"]))
        headlines.append(Headline(f"Mean attacked {norm.label}", metrics["mean_distance"]))
        proved, attacked = (number(metrics[key], significant=True) for key in ("mean_radius", "mean_distance"))
        summary = f"Where the model is right, the mean {norm.label} radius is {proved} proved, and {attacked} attacked."
    else:
        headlines += [Headline(name.capitalize(), metrics[name], "share") for name in ("proved", "broken", "open")]
    outcome = Outcome(metrics, [_table(settings, metrics, clean)], figures, summary, headlines)
    return setup.described(outcome, len(chosen), metrics["clean_accuracy"])


def _require_sound(indices: torch.Tensor, radius: torch.Tensor, distance: torch.Tensor) -> None:
    for row in ((radius >= distance) & (radius > 0)).nonzero()[:1, 0]:
        raise Unfinished(
            f"THE PROOF IS WRONG: test image {indices[row]} has a proved radius of {radius[row]:.6g}, but an attack "
            f"fools it at {distance[row]:.6g}. No result was saved. Please report this fault, with the model"
        )


def _metrics(settings: Settings, radius: np.ndarray, distance: np.ndarray) -> dict[str, Any]:
    images, right, curve = len(radius), distance > 0, []
    for at in settings.reported_radii:
        proved, broken = int((radius >= np.float32(at)).sum()), int((distance <= np.float32(at)).sum())
        shares = {"proved": proved / images, "broken": broken / images, "open": (images - proved - broken) / images}
        curve.append({"radius": at, **shares, "interval": interval(proved, images)})
    proofs = summarise(radius[right])
    return {
        "images": images,
        "clean_accuracy": float(right.mean()),
        "mean_radius": proofs["mean_distance"],
        "median_radius": proofs["median_distance"],
        **summarise(distance[right]),
        "eps": settings.eps,
        "certified_accuracy": curve,
        **({} if settings.eps is None else shares),
    }


def _table(settings: Settings, metrics: dict[str, Any], clean: float | None) -> Table:
    label = norm_named(settings.norm).label
    return Table(
        "certified_accuracy",
        f"Certified accuracy of {settings.names}",
        [f"{label} radius", "n", "Clean accuracy", "Proved", "95% interval", "Broken", "Open"],
        [
            [
                *(f"{at['radius']:.4g}", str(metrics["images"]), percent(clean), percent(at["proved"], 2)),
                *(" to ".join(map(percent, at["interval"])), percent(at["broken"], 2), percent(at["open"], 2)),
            ]
            for at in metrics["certified_accuracy"]
        ],
        "Proved: no change within the radius alters the right prediction. Broken: the model is wrong, or an attack "
        "fools it within the radius. Open: neither is known. The interval is that of the proved share.",
    )
