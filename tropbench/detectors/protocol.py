"""The whole evaluation of detectors: on attacks, on their controls, and against an attacker who knows them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropbench.attacks import AttackResult, Method, Victim
from tropbench.attacks.selection import Selection
from tropbench.data import Split
from tropbench.detectors.base import Clean, Detector
from tropbench.detectors.evaluation import quality
from tropbench.detectors.evasion import Evasion, evade
from tropbench.detectors.everyday import Everyday
from tropbench.detectors.fitted import Fitted, fit, score_all
from tropbench.detectors.sets import CleanCounts, ImageSet, attacked_sets, places_in
from tropbench.progress import Progress
from tropbench.topology import Network, Rho

Scored = Sequence[tuple[ImageSet, np.ndarray]]
"""Sets of images, the clean one first, with their scores by detector."""


@dataclass(frozen=True)
class Evaluation:
    clean: Clean
    fitted: list[Fitted]
    scored: Scored

    def metrics(self) -> dict[str, Any]:
        """`rules` takes the attacks of all kinds together."""
        (_, clean), *others = self.scored

        def rules(scores: np.ndarray) -> dict[str, Any]:
            rows = zip(self.fitted, clean, scores, strict=True)
            return {each.detector.name: asdict(quality(usual, own, each.threshold)) for each, usual, own in rows}

        described: list[dict[str, Any]] = [
            {"count": len(each.l2), "tried": each.tried, "mean_l2": float(each.l2.mean()), "rules": rules(scores)}
            for each, scores in others
        ]
        metrics: dict[str, Any] = {
            "rules": rules(np.concatenate([scores for each, scores in others if each.kind == "attack"], axis=1)),
            "thresholds": {each.detector.name: each.threshold for each in self.fitted},
        }
        pairs = [(each, own) for (each, _), own in zip(others, described, strict=True)]
        for name, pooled in metrics["rules"].items():
            shares = [own["rules"][name]["flagged"] for each, own in pairs if each.kind == "attack" and own["count"]]
            pooled |= {"mean_caught": np.mean(shares or np.nan), "worst_caught": np.min(shares or np.nan)}
        if others[0][0].name:
            return metrics | {"by_attack": [{"name": each.name, "kind": each.kind} | own for each, own in pairs]}
        by_kappa: dict[float | None, dict[str, Any]] = {each.kappa: {"kappa": each.kappa} for each, _ in others}
        for each, own in pairs:
            by_kappa[each.kappa][each.kind] = own
        return metrics | {"by_kappa": list(by_kappa.values())}


@dataclass(frozen=True)
class Protocol:
    victim: Victim
    test: Split
    chosen: Selection
    """The images to attack. No detector sees them while it is fitted."""
    counts: CleanCounts
    rho: Rho
    false_positive_rate: float
    attack: Callable[..., AttackResult]
    """`attacks.attack` on this victim."""
    seed: int
    progress: Progress
    store: Path | None = None
    """Keeps fitted detectors."""

    def fit(self, detectors: Sequence[Detector], avoided: Iterable[Tensor]) -> list[Fitted]:
        """For scoring a user's images, which the fit avoids."""
        clean, held_out, _ = self.clean_images(avoided)
        return fit(detectors, clean, held_out, self.false_positive_rate, self.store and self.store / self.victim.key)

    def evaluate(self, detectors: Sequence[Detector], gd: Method, attacks: Everyday | Iterable[float]) -> Evaluation:
        """`attacks` are the everyday ones, or the margins of targeted attacks, as in the homology paper."""
        clean, held_out, tested = self.clean_images()
        sets = [ImageSet("clean", None, tested, self.test.images(tested), torch.zeros(len(tested)), len(tested))]
        if isinstance(attacks, Everyday):
            sets += attacks.sets(self.victim, self.attack, self.chosen, gd, sets[0], self.seed)
        else:
            # The largest κ goes first, so that one out of reach is refused before any long work.
            for kappa in sorted(attacks, reverse=True):
                sets[1:1] = attacked_sets(self.victim, self.attack, self.chosen, gd, kappa, sets[0], self.seed)
        fitted = fit(detectors, clean, held_out, self.false_positive_rate, self.store and self.store / self.victim.key)
        return Evaluation(clean, fitted, [(each, score_all(fitted, each.images, self.progress)) for each in sets])

    def evade(self, evaluation: Evaluation, evasion: Evasion) -> tuple[np.ndarray, np.ndarray]:
        """Each chosen image's least L2 that fools the model, and its least that also passes the first detector."""
        first, chosen = evaluation.fitted[0], self.chosen[: evasion.images]
        options: dict[str, Any] = {
            "queries": evasion.queries,
            "seed": self.seed,
            "attack": self.attack,
            "progress": self.progress,
        }
        _, l2 = evade(first, self.victim, chosen.images, chosen.labels, evaluation.clean.images, **options)
        fools, evades = l2.numpy().copy(), l2.numpy().copy()
        # An ordinary attack that happens to pass counts too.
        for each, scores in evaluation.scored:
            if each.kind in ("attack", "rounded", "ink"):
                rows, passes = torch.searchsorted(chosen.indices, each.sources).numpy(), scores[0] <= first.threshold
                tried = rows < len(chosen)
                passes &= tried
                np.minimum.at(fools, rows[tried], each.l2.numpy()[tried])
                np.minimum.at(evades, rows[passes], each.l2.numpy()[passes])
        return fools, evades

    def clean_images(self, avoided: Iterable[Tensor] = ()) -> tuple[Clean, Tensor, Tensor]:
        """Those to fit on, those for the thresholds, and the indices of those to test on."""
        test, network = self.test, Network(self.victim.model, self.chosen.images.shape[1:])
        rho = network.rho_by_layer(self.rho)
        fitting, held_out, tested = self.counts.draw(
            len(test), self.seed, self.chosen.indices, places_in(test, avoided)
        )
        clean = Clean(network, test.images(fitting), test.labels[fitting].numpy(), rho, self.seed, self.progress)
        return clean, test.images(held_out), tested
