"""`tropbench audit`"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropbench.attacks import Altered, Ddn, Facet, Method, Plain
from tropbench.attacks import hidden_gradients as hidden
from tropbench.attacks.facet import LEAST_EFFORT, MOST_EFFORT
from tropbench.attacks.rays import along_rays, nearer, random_noise
from tropbench.attacks.selection import Selection
from tropbench.attacks.statistics import interval, summarise
from tropbench.commands.base import Context, Outcome
from tropbench.commands.samples import save_samples
from tropbench.commands.setup import ModelExperiment, Setup, load_setup
from tropbench.errors import require, require_positive, require_range
from tropbench.models import LinearTop, NoTop
from tropbench.report.figures import draw_robustness
from tropbench.report.results import Headline
from tropbench.report.tables import Table, number, percent

_BEST = "best of all"


@dataclass(frozen=True)
class Settings(ModelExperiment):
    n: int = 100
    radii: tuple[float, ...] = (0.25, 0.5, 1.0, 1.5, 2.0)
    effort: float = Facet.effort
    twin: bool = True
    """Try a transfer from the same model with a linear top, which is trained if need be."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("n", self.n, 1)
        require(self.radii, "radii must hold at least one radius")
        for radius in self.radii:
            require_positive("radii", radius)
        require_range("effort", self.effort, LEAST_EFFORT, MOST_EFFORT / 2)


def run(settings: Settings, context: Context) -> Outcome:
    setup = load_setup(settings, context)
    chosen = setup.first_correct(settings.n)
    flat = ~setup.victim.network.slopes(chosen.images.to(setup.victim.device)).any(1).cpu().numpy()
    methods = _methods(settings, setup.victim.network) if setup.victim.has_gradients(chosen.images) else {}

    best = chosen.images, torch.full((len(chosen.labels),), torch.inf)
    columns = {}
    for name, found in _attacks(setup, chosen, methods, settings, context):
        best, columns[name] = nearer(best, found), found[1]
    distances = {name: l2.numpy() for name, l2 in columns.items()}
    findings = hidden.findings(distances, flat)
    distances = {_BEST: best[1].numpy()} | distances

    images = len(chosen.labels) + chosen.misclassified
    metrics: dict[str, Any] = {"attacked": len(chosen.labels), "misclassified": chosen.misclassified}
    metrics |= summarise(distances[_BEST])
    metrics["robust_accuracy"] = [_robust_accuracy(distances[_BEST], radius, images) for radius in settings.radii]
    metrics["attacks"] = {name: summarise(l2) | _nearness(l2, distances[_BEST]) for name, l2 in distances.items()}
    metrics |= {"hidden_gradients": list(map(asdict, findings)), "verdict": hidden.verdict(findings)}

    reach = max(*settings.radii, 1.3 * best[1].nan_to_num(posinf=0).quantile(0.98).item())
    draw_robustness(context.folder / "robustness.png", distances, images, reach)
    figures = {"robustness.png": "The share of images that stay correctly classified, against the radius."}
    figures |= save_samples(context.folder, setup, chosen, *best, columns)
    headlines = [Headline("Median L2", metrics["median_l2"], may_be_infinite=True)]
    headlines += [Headline(f"Robust at {at['radius']:g}", at["accuracy"], "share") for at in metrics["robust_accuracy"]]
    sentences = (
        f"Median L2: {number(metrics['median_l2'])}.",
        metrics["verdict"],
        chosen.caveat(setup.dataset.classes),
    )
    return Outcome(metrics, _tables(metrics, images), figures, " ".join(sentences).strip(), headlines, setup.evidence)


def _methods(settings: Settings, network: Any) -> dict[str, Method]:
    facets = {hidden.STRONGEST: Facet(effort=settings.effort), hidden.DOUBLED: Facet(effort=2 * settings.effort)}
    others = [Ddn(), Plain(), *([] if network.centres is None else [Altered()])]
    return {**facets, **{method.name: method for method in others}}


def _attacks(
    setup: Setup, chosen: Selection, methods: dict[str, Method], settings: Settings, context: Context
) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """Each attack's name, images and distances."""
    for name, method in methods.items():
        result = setup.attack(chosen.images, chosen.labels, gd=method)
        yield name, (result.images, result.l2)
    if methods and settings.twin and not isinstance(settings.top, LinearTop | NoTop):
        seed = setup.checkpoint.blueprint.seed if setup.checkpoint else settings.seed
        twin = load_setup(replace(settings, top=LinearTop(settings.top.features), checkpoint=None, seed=seed), context)
        directions = twin.attack(chosen.images, chosen.labels, gd=methods[hidden.STRONGEST]).images - chosen.images
        yield hidden.TRANSFER, along_rays(setup.victim, chosen.images, chosen.labels, directions)
    yield hidden.NOISE, random_noise(setup.victim, chosen.images, chosen.labels, settings.seed)


def _robust_accuracy(l2: np.ndarray, radius: float, images: int) -> dict[str, Any]:
    robust = int((l2 > radius).sum())
    return {"radius": radius, "accuracy": robust / images, "interval": interval(robust, images)}


def _nearness(l2: np.ndarray, best: np.ndarray) -> dict[str, float]:
    found = np.isfinite(l2)
    return {
        "excess": float((l2[found] / best[found]).mean() - 1) if found.any() else np.nan,
        "near_best": float((found & (hidden.CLEARLY_NEARER * l2 <= best)).mean()),
    }


def _tables(metrics: dict[str, Any], images: int) -> list[Table]:
    robust = Table(
        "robust_accuracy",
        "Robust accuracy under each image's smallest success",
        ["L2 radius", "Robust accuracy", "95% interval"],
        [
            [f"{at['radius']:g}", percent(at["accuracy"]), " to ".join(map(percent, at["interval"]))]
            for at in metrics["robust_accuracy"]
        ],
        f"Of {images} test images; the {metrics['misclassified']} already misclassified count as not robust. "
        "An attack bounds robustness from above only.",
    )
    attacks = Table(
        "attacks",
        f"The attacks, on {metrics['attacked']} images",
        ["Attack", "Success", "Mean L2", "Median L2", "Within 1% of the best", "Mean excess over the best"],
        [
            [
                name,
                percent(own["success_rate"]),
                number(own["mean_l2"]),
                number(own["median_l2"]),
                *map(percent, (own["near_best"], own["excess"])),
            ]
            for name, own in metrics["attacks"].items()
        ],
        "Means are over an attack's own successes; the median counts a failure as ∞.",
    )
    tests = Table(
        "hidden_gradients",
        "Tests for hidden gradients",
        ["Test", "Measured", "A sign"],
        [
            [test["test"], percent(test["share"]), "yes" if test["is_sign"] else "no"]
            for test in metrics["hidden_gradients"]
        ],
        f"A share above {percent(hidden.TOLERATED, 0)} is a sign.",
    )
    return [robust, attacks, tests]
