"""`tropbench detect`"""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from tropbench.attacks import Facet, Method, Plain, Victim
from tropbench.commands import detect_images as own
from tropbench.commands import detect_pictures as pictures
from tropbench.commands.base import Context, Outcome
from tropbench.commands.model_settings import ModelExperiment
from tropbench.commands.setup import Setup, load_setup
from tropbench.data import Mnist
from tropbench.detectors import All, Detector, Evasion, Fitted, lineup, load_detector
from tropbench.detectors.everyday import Everyday
from tropbench.detectors.fitted import FALSE_POSITIVE_RATE, require_calibration
from tropbench.detectors.protocol import Evaluation, Protocol
from tropbench.detectors.sets import CleanCounts
from tropbench.errors import require, require_range
from tropbench.models import LinearTop, WideCnn, accuracy
from tropbench.report.detection_tables import detection_tables
from tropbench.report.results import Headline
from tropbench.report.tables import write_csv
from tropbench.topology import RHO, Network, require_rho

FITTED = "detector.npz"
MAX_PIXELS = 2**28
"""In all the attacked images, which are held in memory beside their controls."""


@dataclass(frozen=True)
class Settings(ModelExperiment):
    detector: Detector = field(default_factory=All)
    rho: tuple[float, ...] = (RHO,)
    false_positive_rate: float = FALSE_POSITIVE_RATE
    clean: CleanCounts = field(default_factory=CleanCounts)
    gd: Method = field(default_factory=Facet)
    n: int | None = None
    """Images to attack: by default 200, or with `kappa` 50."""
    attacks: Everyday = field(default_factory=Everyday)
    kappa: tuple[float, ...] | None = None
    """In place of `attacks`, attack each image towards every other class by these margins."""
    evasion: Evasion = field(default_factory=Evasion)
    images: Path | None = None
    """Score these, and run no attack."""
    fitted: Path | None = None
    """A saved detector, or the run folder that holds it, to score `images` with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_rho(self.rho)
        require(not self.gd.needs_eps, f"gd={self.gd.name} searches within a radius, and detect has none")
        require_calibration(self.clean.threshold, self.false_positive_rate)
        if self.n is None:
            object.__setattr__(self, "n", 50 if self.kappa else 200)
        require_range("n", self.n or 0, 1)
        if self.kappa is not None:
            require(
                0 < len(self.kappa) == len(set(self.kappa)), f"kappa must be distinct values, got {list(self.kappa)}"
            )
            require(self.attacks == Everyday(), "attacks.* has no effect beside kappa, which chooses targeted attacks")
        for kappa in self.kappa or ():
            require_range("kappa", kappa, 0)
        require(self.images or not self.fitted, "fitted needs images=PATH to score")

    def resolved(self, given: Collection[str]) -> Self:
        for key in given if self.fitted else ():
            is_saved = key.partition(".")[0] in ("detector", "rho", "false_positive_rate", "clean")
            require(not is_saved, f"{key} cannot change a detector that is already fitted: drop it, or drop fitted=")
        # A recipe may serve to choose the model, whatever it says about attacks.
        for key in given if self.images and "experiment" not in given else ():
            require(
                key.partition(".")[0] not in ("gd", "kappa", "attacks", "evasion"),
                f"{key} has no effect, since images= runs no attack",
            )
        return super().resolved(given)

    def input_files(self) -> dict[str, Path | None]:
        images, fitted = self.images, self.fitted
        if images and (images / "adversarial.npz").exists():
            images /= "adversarial.npz"
        return super().input_files() | {
            "images": images,
            "fitted": fitted / FITTED if fitted and fitted.is_dir() else fitted,
        }


def run(settings: Settings, context: Context) -> Outcome:
    path = settings.input_files()["images"]
    given = own.read_arrays(path) if path else None
    setup = load_setup(settings, context, vet=_require_readable)
    if path:
        given = given or own.read_files(path, setup)
        passed_over = (*setup.dataset.passed_over, *given.passed_over)
        setup, success = (
            replace(setup, dataset=replace(setup.dataset, passed_over=passed_over)),
            own.successes(given, setup),
        )
        outcome = own.judge(given, success, _fitted(settings, setup, given, context), setup, context)
    else:
        outcome = _evaluate(settings, setup, context)
    sample = setup.dataset.test.subset(slice(settings.clean.test))
    return setup.described(outcome, len(sample), accuracy(setup.model, sample))


def _require_readable(model: nn.Module, images: Tensor) -> None:
    Network(model, images.shape[1:])
    Victim(model, images)


def _protocol(settings: Settings, setup: Setup) -> Protocol:
    return Protocol(
        setup.victim,
        setup.dataset.test,
        setup.first_correct(settings.n or 1),
        settings.clean,
        settings.rho,
        settings.false_positive_rate,
        setup.attack,
        settings.seed,
        setup.progress,
        settings.store / "detectors",
    )


def _evaluate(settings: Settings, setup: Setup, context: Context) -> Outcome:
    protocol, folder = _protocol(settings, setup), context.folder
    pixels = (len(settings.kappa) * (setup.dataset.classes - 1) if settings.kappa else 8) * protocol.chosen.pixels
    require(pixels <= MAX_PIXELS, f"these attacks hold {pixels:,} pixels, over {MAX_PIXELS:,}: lower n")
    evaluation = protocol.evaluate(lineup(settings.detector), settings.gd, settings.kappa or settings.attacks)
    clean, fitted, scored = evaluation.clean, evaluation.fitted, evaluation.scored
    fitted[0].save(folder / FITTED)
    _save_scores(folder, evaluation)
    metrics: dict[str, Any] = evaluation.metrics() | {
        "clean": asdict(settings.clean),
        "false_positive_rate": settings.false_positive_rate,
    }

    figures = pictures.draw_scores(folder, fitted, scored) | pictures.draw_line(folder, clean)
    if example := next((each for each, _ in reversed(scored) if each.kind == "attack" and len(each.l2)), None):
        original = setup.dataset.test.images(example.sources[0])
        figures |= pictures.draw_graphs(folder, clean, fitted[0], original, example.images[0])
    if queries := settings.evasion.queries:
        curves = pictures.draw_evasion(folder, fitted[0].detector.name, *protocol.evade(evaluation, settings.evasion))
        metrics["evasion"] = curves | {"queries": queries}
        figures["evasion.png"] = "The share of the images that an attacker who knows the detector gets past it."

    title = f"{f'gd={settings.gd.name}' if settings.kappa else 'attacks'} on {settings.names}"
    first = metrics["rules"][fitted[0].detector.name]
    headlines = [
        Headline("Caught", first["mean_caught"], "share"),
        Headline("Worst caught", first["worst_caught"], "share"),
        Headline("Accuracy", first["accuracy"], "share"),
        Headline("AUC", first["auc"]),
        Headline("False positives", first["false_positive_rate"], "share"),
    ]
    tables = detection_tables(metrics, title, is_the_papers_setting(settings))
    return Outcome(metrics, tables, figures, protocol.chosen.caveat(setup.dataset.classes), headlines)


def is_the_papers_setting(settings: Settings) -> bool:
    kinds = zip(
        (settings.model, settings.top, settings.data, settings.gd), (WideCnn, LinearTop, Mnist, Plain), strict=True
    )
    return all(type(chosen) is kind for chosen, kind in kinds)


def _save_scores(folder: Path, evaluation: Evaluation) -> None:
    header = ["set", "kappa", "index", "l2", "flagged", *(each.detector.name for each in evaluation.fitted), "name"]
    rows = (
        [each.kind, each.kappa, source, l2, row[0] > evaluation.fitted[0].threshold, *row, each.name]
        for each, scores in evaluation.scored
        for source, l2, row in zip(each.sources.tolist(), each.l2.tolist(), scores.T.tolist(), strict=True)
    )
    write_csv(folder / "samples.csv", header, rows)


def _fitted(settings: Settings, setup: Setup, given: own.Given, context: Context) -> Fitted:
    if saved := settings.input_files()["fitted"]:
        return load_detector(saved, setup.model)
    avoided = chain(given.images, () if given.originals is None else given.originals)
    (fitted,) = _protocol(settings, setup).fit(lineup(settings.detector)[:1], avoided)
    fitted.save(context.folder / FITTED)
    return fitted
