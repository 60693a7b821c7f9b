"""`tropbench audit`"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from tropbench.attacks import AuditResult, Facet, Victim, audit
from tropbench.attacks import hidden_gradients as hidden
from tropbench.attacks.ensemble import require_effort
from tropbench.attacks.selection import Selection
from tropbench.attacks.statistics import interval, summarise
from tropbench.commands.attack import require_few_pixels
from tropbench.commands.base import Context, Outcome
from tropbench.commands.samples import save_samples
from tropbench.commands.setup import ModelExperiment, Setup, load_setup
from tropbench.errors import require, require_positive, require_range
from tropbench.models import LinearTop, NoTop
from tropbench.report.figures import draw_robustness
from tropbench.report.results import Headline
from tropbench.report.tables import Table, number, percent
from tropbench.settings import Radius
from tropbench.threat import L2, NormName, norm_named

_BEST = "best of all"


@dataclass(frozen=True)
class Settings(ModelExperiment):
    n: int = 100
    """The first n test images, whether the model gets them right or wrong."""
    norm: NormName = "l2"
    eps: Radius | None = None
    """Ask only for the robust accuracy at this radius, which is far quicker than the whole curve."""
    radii: tuple[Radius, ...] | None = None
    """Where the table reads the curve. By default, at those that are usual in the norm."""
    effort: float = Facet.effort
    twin: bool | None = None
    """Try a transfer from the same model with a linear top, which is trained if need be. By default, without `eps`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("n", self.n, 1)
        require(self.radii != (), "radii must hold at least one radius")
        require(self.eps is None or self.radii is None, "eps asks for one radius, and radii for the curve: drop one")
        for radius in self.reported_radii:
            require_positive("radii" if self.eps is None else "eps", radius)
        require_effort(self.effort)

    @property
    def reported_radii(self) -> tuple[float, ...]:
        return self.radii or norm_named(self.norm).radii if self.eps is None else (self.eps,)


def run(settings: Settings, context: Context) -> Outcome:
    setup, label = load_setup(settings, context), norm_named(settings.norm).label
    test = setup.dataset.test.subset(slice(settings.n))
    require_few_pixels(test.pixels.numel())
    images, twin = test.images(), _twin(settings, setup, context)
    options: dict[str, Any] = setup.search_options() | {"effort": settings.effort, "twin": twin}
    result = audit(setup.victim, images, test.labels, settings.norm, settings.eps, **options)
    right = ~result.misclassified

    distances = {name: own[right].numpy() for name, own in ({_BEST: result.distance} | result.attacks).items()}
    l2 = L2.size((result.images - images).flatten(1)).where(result.success, torch.inf)[right].numpy()
    metrics = _metrics(settings, result, distances, l2)
    everything = Selection(torch.arange(len(test)), images, test.labels, 0)
    figures = save_samples(context.folder, setup, everything, result.images, result.distance, label, result.attacks)
    headlines = [Headline("Clean accuracy", metrics["clean_accuracy"], "share")]
    sentences = [
        result.verdict,
        replace(everything[right], misclassified=int((~right).sum())).caveat(setup.dataset.classes),
    ]
    if settings.eps is None:
        reach = max(*settings.reported_radii, 1.3 * result.distance.nan_to_num(posinf=0).quantile(0.98).item())
        draw_robustness(context.folder / "robustness.png", distances, len(test), reach, label)
        figures = {
            "robustness.png": "The share of images that stay correctly classified, against the radius."
        } | figures
        headlines.append(Headline(f"Median {label}", metrics["median_distance"], may_be_infinite=True))
        sentences.insert(0, f"Median {label}: {number(metrics['median_distance'], significant=True)}.")
    for at in metrics["robust_accuracy"]:
        where = f"at {at['radius']:.4g}" if settings.eps is None else "accuracy"
        headlines.append(Headline(f"Robust {where}", at["accuracy"], "share"))
    tables = [_robust_table(settings, metrics, label), _attacks_table(metrics, label), _tests_table(metrics)]
    return Outcome(metrics, tables, figures, " ".join(sentences).strip(), headlines, setup.evidence)


def _twin(settings: Settings, setup: Setup, context: Context) -> Victim | None:
    is_wanted = settings.eps is None if settings.twin is None else settings.twin
    if not is_wanted or isinstance(settings.top, LinearTop | NoTop):
        return None
    seed = setup.checkpoint.blueprint.seed if setup.checkpoint else settings.seed
    return load_setup(
        replace(settings, top=LinearTop(settings.top.features), checkpoint=None, seed=seed), context
    ).victim


def _metrics(
    settings: Settings, result: AuditResult, distances: Mapping[str, np.ndarray], l2: np.ndarray
) -> dict[str, Any]:
    """`distances` and `l2` are those of the images that the model gets right."""
    images, best = len(result.distance), distances[_BEST]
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
        "hidden_gradients": list(map(asdict, result.findings)),
        "verdict": result.verdict,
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
