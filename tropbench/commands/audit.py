"""`tropbench audit`"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from tropbench.attacks import Facet, Pgd, Square, Victim, audit
from tropbench.attacks import hidden_gradients as hidden
from tropbench.attacks.ensemble import require_effort
from tropbench.attacks.statistics import interval, summarise
from tropbench.commands.base import Context, Outcome
from tropbench.commands.model_settings import ModelExperiment
from tropbench.commands.samples import collecting
from tropbench.commands.setup import Setup, load_setup
from tropbench.errors import require, require_positive, require_range
from tropbench.execution.devices import batch_size
from tropbench.models import LinearTop, NoTop
from tropbench.report.figures import draw_robustness
from tropbench.report.results import Headline
from tropbench.report.tables import Table, number, percent
from tropbench.settings import Radius
from tropbench.threat import L2, NormName, norm_named

_BEST = "best of all"


@dataclass(frozen=True)
class RadiusSettings(ModelExperiment):
    n: int = 100
    """The first n test images, whether the model gets them right or wrong."""
    norm: NormName = "l2"
    eps: Radius | None = None
    """Ask only for the robust accuracy at this radius, which is far quicker than the whole curve."""
    radii: tuple[Radius, ...] | None = None
    """Where the table reads the curve. By default, at those that are usual in the norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("n", self.n, 1)
        require(self.radii != (), "radii must hold at least one radius")
        require(self.eps is None or self.radii is None, "eps asks for one radius, and radii for the curve: drop one")
        for radius in self.reported_radii:
            require_positive("radii" if self.eps is None else "eps", radius)

    @property
    def reported_radii(self) -> tuple[float, ...]:
        return self.radii or norm_named(self.norm).radii if self.eps is None else (self.eps,)


@dataclass(frozen=True)
class Settings(RadiusSettings):
    effort: float = Facet.effort
    twin: bool | None = None
    """Try a transfer from the same model with a linear top, which is trained if need be. By default, without `eps`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_effort(self.effort)


def run(settings: Settings, context: Context) -> Outcome:
    setup, norm = load_setup(settings, context), norm_named(settings.norm)
    chosen, label = setup.first(settings.n), norm.label
    options: dict[str, Any] = setup.search_options() | {
        "effort": settings.effort,
        "twin": _twin(settings, setup, context),
    }
    flat, names = [], {_BEST: "distance"}
    with collecting(context.folder, setup, norm) as samples:
        for rows in chosen.parts(batch_size(len(chosen), chosen[:1].pixels, setup.victim.device)):
            part = chosen[rows]
            result = audit(setup.victim, part.images, part.labels, settings.norm, settings.eps, **options)
            samples.add(part, result.images, result.distance, result.attacks)
            flat.append(result.flat)
            names |= {name: name for name in result.attacks}
        figures, columns = samples.save(), samples.columns()

    right = columns["distance"] > 0
    distances = {name: columns[column][right].numpy() for name, column in names.items()}
    own = {name: each for name, each in distances.items() if name != _BEST}
    findings = hidden.findings(own, torch.cat(flat)[right].numpy(), settings.eps is not None)
    metrics = _metrics(settings, len(chosen), findings, distances, columns["l2"][right].numpy())
    if not setup.is_labelled:
        metrics["clean_accuracy"] = None
    headlines = [Headline("Clean accuracy", metrics["clean_accuracy"], "share")]
    sentences = [
        metrics["verdict"],
        replace(chosen[right], misclassified=metrics["misclassified"]).caveat(setup.dataset.classes),
    ]
    if settings.eps is None:
        reach = max(*settings.reported_radii, 1.3 * columns["distance"].nan_to_num(posinf=0).quantile(0.98).item())
        # These two only try to beat the best, so they have no curve of their own.
        curves = {name: each for name, each in distances.items() if name not in (Pgd.name, Square.name)}
        draw_robustness(context.folder / "robustness.png", curves, len(chosen), reach, label)
        figures = {
            "robustness.png": "The share of images that stay correctly classified, against the radius."
        } | figures
        headlines.append(Headline(f"Median {label}", metrics["median_distance"], may_be_infinite=True))
        sentences.insert(0, f"Median {label}: {number(metrics['median_distance'], significant=True)}.")
    for at in metrics["robust_accuracy"]:
        where = f"at {at['radius']:.4g}" if settings.eps is None else "accuracy"
        headlines.append(Headline(f"Robust {where}", at["accuracy"], "share"))
    tables = [_robust_table(settings, metrics, label), _attacks_table(metrics, label), _tests_table(metrics)]
    outcome = Outcome(metrics, tables, figures, " ".join(sentences).strip(), headlines)
    return setup.described(outcome, len(chosen), metrics["clean_accuracy"])


def _twin(settings: Settings, setup: Setup, context: Context) -> Victim | None:
    is_wanted = settings.eps is None if settings.twin is None else settings.twin
    if not is_wanted or isinstance(settings.top, LinearTop | NoTop):
        return None
    seed = setup.checkpoint.blueprint.seed if setup.checkpoint else settings.seed
    return load_setup(
        replace(settings, top=LinearTop(settings.top.features), checkpoint=None, seed=seed), context
    ).victim


def _metrics(
    settings: Settings, images: int, findings: list[hidden.Finding], distances: Mapping[str, np.ndarray], l2: np.ndarray
) -> dict[str, Any]:
    """`distances` and `l2` are those of the images that the model gets right."""
    best = distances[_BEST]
    standing = {radius: int((best > np.float32(radius)).sum()) for radius in settings.reported_radii}
    return {
        "images": images,
        "attacked": len(best),
        "misclassified": images - len(best),
        "clean_accuracy": len(best) / images,
        **summarise(best, l2),
        "robust_accuracy": [
            {"radius": radius, "accuracy": count / images, "interval": interval(count, images)}
            for radius, count in standing.items()
        ],
        "attacks": {
            name: summarise(own, own if settings.norm == L2.name else None) | _nearness(own, best)
            for name, own in distances.items()
        },
        "eps": settings.eps,
        "hidden_gradients": list(map(asdict, findings)),
        "verdict": hidden.verdict(findings),
    }


def _nearness(own: np.ndarray, best: np.ndarray) -> dict[str, float]:
    found = np.isfinite(own)
    return {
        "succeeded": int(found.sum()),
        "excess": float((own[found] / best[found]).mean() - 1) if found.any() else np.nan,
        "near_best": float((found & (0.99 * own <= best)).sum() / max(1, len(own))),
    }


def _robust_table(settings: Settings, metrics: dict[str, Any], label: str) -> Table:
    shared = [str(metrics["images"]), percent(metrics["clean_accuracy"])]
    return Table(
        "robust_accuracy",
        f"Robust accuracy of {settings.names}",
        [f"{label} radius", "n", "Clean accuracy", "Robust accuracy", "95% interval"],
        [
            [f"{at['radius']:.4g}", *shared, percent(at["accuracy"]), " to ".join(map(percent, at["interval"]))]
            for at in metrics["robust_accuracy"]
        ],
        "An image is robust if the model gets it right and no attack fools it within the radius. "
        "An attack bounds robustness from above only.",
    )


def _attacks_table(metrics: dict[str, Any], label: str) -> Table:
    title, attacks = f"The attacks, on the {metrics['attacked']} images that the model gets right", metrics["attacks"]
    if metrics["eps"] is not None:
        rows = [[name, str(own["succeeded"])] for name, own in attacks.items() if name != _BEST]
        return Table(
            "attacks", title, ["Attack", "Fooled"], rows, "Each sees only the images that those above it left."
        )
    return Table(
        "attacks",
        title,
        ["Attack", "Success", f"Mean {label}", f"Median {label}", "Within 1% of the best", "Mean excess over the best"],
        [
            [
                name,
                percent(own["success_rate"]),
                *(number(own[key], significant=True) for key in ("mean_distance", "median_distance")),
                *map(percent, (own["near_best"], own["excess"])),
            ]
            for name, own in attacks.items()
        ],
        "Means are over an attack's own successes; the median counts a failure as ∞. "
        "pgd and square look only for successes at least a tenth nearer than the best before them.",
    )


def _tests_table(metrics: dict[str, Any]) -> Table:
    return Table(
        "hidden_gradients",
        "Tests for hidden gradients",
        ["Test", "Measured", "A sign"],
        [
            [test["test"], percent(test["share"]), "yes" if test["is_sign"] else "no"]
            for test in metrics["hidden_gradients"]
        ],
        f"An attack beats facet by the share of facet's distance that it saves, averaged over the images. "
        f"More than {percent(hidden.TOLERATED, 0)} is a sign.",
    )
