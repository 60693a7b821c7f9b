"""`tropbench detect`"""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from tropbench.attacks import Facet, Method, Plain
from tropbench.commands import detect_pictures as pictures
from tropbench.commands.attack import MAX_PIXELS
from tropbench.commands.base import Context, Outcome
from tropbench.commands.detect_evaluation import measure, measure_evasion, save_scores
from tropbench.commands.detect_sets import CleanCounts, ImageSet, attacked_sets, places_in, users_images
from tropbench.commands.subject import ModelExperiment, Subject, load_subject
from tropbench.data import Mnist
from tropbench.detectors import All, Clean, Detector, Evasion, evade, fit, lineup, load_detector, score_all
from tropbench.detectors.fitted import FALSE_POSITIVE_RATE, require_calibration
from tropbench.errors import require, require_range
from tropbench.models import LinearTop, WideCnn, logits_of
from tropbench.report.detection_tables import detection_tables
from tropbench.report.results import Headline
from tropbench.report.tables import Table, number, percent, write_csv
from tropbench.topology import RHO, Network, require_rho

FITTED = "detector.npz"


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
        return super().resolved(given)


def run(settings: Settings, context: Context) -> Outcome:
    own = users_images(settings.images) if settings.images else None
    subject = load_subject(settings, context, vet=Network)
    return _evaluate(settings, subject, context) if own is None else _judge(settings, subject, own, context)


def _evaluate(settings: Settings, subject: Subject, context: Context) -> Outcome:
    test, folder = subject.dataset.test, context.folder
    chosen = subject.first_correct(settings.n)
    pixels = len(settings.kappa) * (subject.dataset.classes - 1) * chosen.images.numel()
    require(4 * pixels <= MAX_PIXELS, f"these attacks hold {pixels:,} pixels, over {MAX_PIXELS // 4:,}: lower n")
    clean, held_out, tested = _clean_images(settings, subject, chosen.indices)
    sets = [ImageSet("clean", None, tested, test.images(tested), torch.zeros(len(tested)), len(tested))]
    # The largest κ goes first, so that one out of reach is refused before any long work.
    for kappa in sorted(settings.kappa, reverse=True):
        sets[1:1] = attacked_sets(subject, chosen, settings.gd, kappa, sets[0])

    fitted = fit(lineup(settings.detector), clean, held_out, settings.false_positive_rate)
    fitted[0].save(folder / FITTED)
    scored = [(each, score_all(fitted, each.images, context.progress)) for each in sets]
    save_scores(folder, fitted, scored)
    metrics = measure(fitted, scored) | {"clean": asdict(settings.clean)}

    figures = pictures.draw_scores(folder, fitted, scored) | pictures.draw_line(folder, clean)
    if example := next((each for each in reversed(sets) if each.kind == "attack" and len(each.l2)), None):
        figures |= pictures.draw_graphs(folder, clean, fitted[0], test.images(example.sources[0]), example.images[0])
    if queries := settings.evasion.queries:
        _, l2 = evade(
            fitted[0],
            subject.model,
            chosen.images,
            chosen.labels,
            clean.images,
            queries=queries,
            seed=settings.seed,
            attack=subject.attack,
            progress=context.progress,
        )
        metrics["evasion"] = measure_evasion(folder, fitted[0], scored, chosen, l2) | {"queries": queries}
        figures["evasion.png"] = "The share of the images that an attacker who knows the detector gets past it."

    title = f"gd={settings.gd.name} on model={settings.model.name} top={settings.top.name} data={settings.data.name}"
    own = metrics["rules"][fitted[0].detector.name]
    headlines = [
        Headline("Accuracy", own["accuracy"], "share"),
        Headline("AUC", own["auc"]),
        Headline("False positives", own["false_positive_rate"], "share"),
    ]
    tables = detection_tables(metrics, title, is_the_papers_setting(settings))
    return Outcome(metrics, tables, figures, chosen.caveat(subject.dataset.classes), headlines)


def is_the_papers_setting(settings: Settings) -> bool:
    kinds = zip(
        (settings.model, settings.top, settings.data, settings.gd), (WideCnn, LinearTop, Mnist, Plain), strict=True
    )
    return all(type(chosen) is kind for chosen, kind in kinds)


def _clean_images(
    settings: Settings, subject: Subject, taken: Tensor, scored: Iterable[Tensor] = ()
) -> tuple[Clean, Tensor, Tensor]:
    """Those to fit on, those for the thresholds, and the indices of those to test on. They avoid `scored`."""
    test, network = subject.dataset.test, Network(subject.model, subject.dataset.shape)
    rho = network.rho_by_layer(settings.rho)
    fitting, held_out, tested = settings.clean.draw(subject, taken, places_in(test, scored))
    clean = Clean(network, test.images(fitting), test.labels[fitting].numpy(), rho, settings.seed, subject.progress)
    return clean, test.images(held_out), tested


def _judge(settings: Settings, subject: Subject, own: dict[str, Tensor], context: Context) -> Outcome:
    images = own["images"]
    shape, expected = tuple(images.shape[1:]), subject.dataset.shape
    require(shape == expected, f"images {settings.images} have shape {shape}, but the model takes {expected}")
    if settings.fitted:
        fitted = load_detector(settings.fitted / FITTED if settings.fitted.is_dir() else settings.fitted, subject.model)
    else:
        clean, held_out, _ = _clean_images(
            settings, subject, subject.first_correct(settings.n).indices, chain(*own.values())
        )
        (fitted,) = fit(lineup(settings.detector)[:1], clean, held_out, settings.false_positive_rate)
        fitted.save(context.folder / FITTED)
    scores = fitted.score(images, context.progress)
    flags, predictions = scores > fitted.threshold, logits_of(subject.model, images).argmax(1)
    verdicts = ["adversarial" if flag else "clean" for flag in flags]
    rows = zip(range(len(images)), predictions.tolist(), scores.tolist(), flags.tolist(), verdicts, strict=True)
    write_csv(context.folder / "samples.csv", ["index", "prediction", "score", "flagged", "verdict"], rows)

    name, share = fitted.detector.name, float(flags.mean())
    metrics = {"detector": name, "threshold": fitted.threshold, "images": len(images), "flagged": int(flags.sum())}
    cells = [name, number(fitted.threshold), str(len(images)), f"{flags.sum()} ({percent(share)})"]
    title = f"Verdicts for model={settings.model.name} top={settings.top.name}"
    table = Table(
        "verdicts", title, ["Detector", "Threshold", "Images", "Flagged"], [cells], "samples.csv has each image's."
    )
    return Outcome(metrics | {"flagged_rate": share}, [table], headlines=[Headline("Flagged", share, "share")])
