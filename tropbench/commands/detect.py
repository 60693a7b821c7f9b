"""`tropbench detect`"""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from tropbench.attacks import Facet, Method, Plain, Victim
from tropbench.commands import detect_pictures as pictures
from tropbench.commands.base import Context, Outcome
from tropbench.commands.model_settings import ModelExperiment
from tropbench.commands.setup import Setup, load_setup
from tropbench.data import Mnist
from tropbench.data.folders import read_pictures
from tropbench.data.formats import read_images
from tropbench.detectors import All, Detector, Evasion, lineup, load_detector
from tropbench.detectors.fitted import FALSE_POSITIVE_RATE, require_calibration
from tropbench.detectors.protocol import Evaluation, Protocol
from tropbench.detectors.sets import CleanCounts
from tropbench.errors import require, require_range
from tropbench.models import LinearTop, WideCnn, accuracy
from tropbench.report.detection_tables import detection_tables
from tropbench.report.results import Headline
from tropbench.report.tables import Table, number, percent, write_csv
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
    n: int = 50
    """Images to attack, each towards every other class."""
    kappa: tuple[float, ...] = (0.0,)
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
        require_range("n", self.n, 1)
        require(0 < len(self.kappa) == len(set(self.kappa)), f"kappa must be distinct values, got {list(self.kappa)}")
        for kappa in self.kappa:
            require_range("kappa", kappa, 0)
        require(self.images or not self.fitted, "fitted needs images=PATH to score")

    def resolved(self, given: Collection[str]) -> Self:
        for key in given if self.fitted else ():
            is_saved = key.partition(".")[0] in ("detector", "rho", "false_positive_rate", "clean")
            require(not is_saved, f"{key} cannot change a detector that is already fitted: drop it, or drop fitted=")
        # A recipe may serve to choose the model, whatever it says about attacks.
        for key in given if self.images and "experiment" not in given else ():
            require(key not in ("gd", "kappa", "evasion.queries"), f"{key} has no effect, since images= runs no attack")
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
    own = read_images(path) if path and not path.is_dir() else None
    setup, files = load_setup(settings, context, vet=_require_readable), []
    if path and path.is_dir():
        found, passed_over = read_pictures(
            path, replace(settings.data.framing, channels=3 if setup.dataset.shape[0] == 3 else None)
        )
        own, files = {"images": found[:] / 255}, found.sources.tolist()
        setup = replace(setup, dataset=replace(setup.dataset, passed_over=(*setup.dataset.passed_over, *passed_over)))
    outcome = _evaluate(settings, setup, context) if own is None else _judge(settings, setup, own, files, context)
    sample = setup.dataset.test.subset(slice(settings.clean.test))
    return setup.described(outcome, len(sample), accuracy(setup.model, sample))


def _require_readable(model: nn.Module, images: Tensor) -> None:
    Network(model, images.shape[1:])
    Victim(model, images)


def _protocol(settings: Settings, setup: Setup) -> Protocol:
    return Protocol(
        setup.victim,
        setup.dataset.test,
        setup.first_correct(settings.n),
        settings.clean,
        settings.rho,
        settings.false_positive_rate,
        setup.attack,
        settings.seed,
        setup.progress,
    )


def _evaluate(settings: Settings, setup: Setup, context: Context) -> Outcome:
    protocol, folder = _protocol(settings, setup), context.folder
    pixels = len(settings.kappa) * (setup.dataset.classes - 1) * protocol.chosen.pixels
    require(pixels <= MAX_PIXELS, f"these attacks hold {pixels:,} pixels, over {MAX_PIXELS:,}: lower n")
    evaluation = protocol.evaluate(lineup(settings.detector), settings.gd, settings.kappa)
    clean, fitted, scored = evaluation.clean, evaluation.fitted, evaluation.scored
    fitted[0].save(folder / FITTED)
    _save_scores(folder, evaluation)
    metrics = evaluation.metrics() | {"clean": asdict(settings.clean)}

    figures = pictures.draw_scores(folder, fitted, scored) | pictures.draw_line(folder, clean)
    if example := next((each for each, _ in reversed(scored) if each.kind == "attack" and len(each.l2)), None):
        original = setup.dataset.test.images(example.sources[0])
        figures |= pictures.draw_graphs(folder, clean, fitted[0], original, example.images[0])
    if queries := settings.evasion.queries:
        curves = pictures.draw_evasion(folder, fitted[0].detector.name, *protocol.evade(evaluation, queries))
        metrics["evasion"] = curves | {"queries": queries}
        figures["evasion.png"] = "The share of the images that an attacker who knows the detector gets past it."

    title = f"gd={settings.gd.name} on {settings.names}"
    own = metrics["rules"][fitted[0].detector.name]
    headlines = [
        Headline("Accuracy", own["accuracy"], "share"),
        Headline("AUC", own["auc"]),
        Headline("False positives", own["false_positive_rate"], "share"),
    ]
    tables = detection_tables(metrics, title, is_the_papers_setting(settings))
    return Outcome(metrics, tables, figures, protocol.chosen.caveat(setup.dataset.classes), headlines)


def is_the_papers_setting(settings: Settings) -> bool:
    kinds = zip(
        (settings.model, settings.top, settings.data, settings.gd), (WideCnn, LinearTop, Mnist, Plain), strict=True
    )
    return all(type(chosen) is kind for chosen, kind in kinds)


def _save_scores(folder: Path, evaluation: Evaluation) -> None:
    header = ["set", "kappa", "index", "l2", "flagged", *(each.detector.name for each in evaluation.fitted)]
    rows = (
        [each.kind, each.kappa, source, l2, own[0] > evaluation.fitted[0].threshold, *own]
        for each, scores in evaluation.scored
        for source, l2, own in zip(each.sources.tolist(), each.l2.tolist(), scores.T.tolist(), strict=True)
    )
    write_csv(folder / "samples.csv", header, rows)


def _judge(settings: Settings, setup: Setup, own: dict[str, Tensor], files: list[str], context: Context) -> Outcome:
    images = own["images"]
    shape, expected = tuple(images.shape[1:]), setup.dataset.shape
    require(shape == expected, f"images {settings.images} have shape {shape}, but the model takes {expected}")
    if saved := settings.input_files()["fitted"]:
        fitted = load_detector(saved, setup.model)
    else:
        (fitted,) = _protocol(settings, setup).fit(lineup(settings.detector)[:1], chain(*own.values()))
        fitted.save(context.folder / FITTED)
    scores = fitted.score(images, context.progress)
    flags, predictions = scores > fitted.threshold, setup.victim.logits(images).argmax(1)
    verdicts = ["adversarial" if flag else "clean" for flag in flags]
    columns: dict[str, Any] = {
        "index": range(len(images)),
        "prediction": predictions.tolist(),
        "score": scores.tolist(),
    }
    columns |= {"flagged": flags.tolist(), "verdict": verdicts} | ({"source": files} if files else {})
    columns["prediction_name"] = [setup.dataset.class_names[each] for each in columns["prediction"]]
    write_csv(context.folder / "samples.csv", list(columns), zip(*columns.values(), strict=True))

    name, share = fitted.detector.name, float(flags.mean())
    metrics = {"detector": name, "threshold": fitted.threshold, "images": len(images), "flagged": int(flags.sum())}
    cells = [name, number(fitted.threshold), str(len(images)), f"{flags.sum()} ({percent(share)})"]
    title = f"Verdicts for model={settings.model.name} top={settings.top.name}"
    table = Table(
        "verdicts", title, ["Detector", "Threshold", "Images", "Flagged"], [cells], "samples.csv has each image's."
    )
    return Outcome(metrics | {"flagged_rate": share}, [table], headlines=[Headline("Flagged", share, "share")])
