"""A detector with what it learnt and its threshold: fitting, scoring, and its file."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tropbench.data.dataset import digest_of
from tropbench.data.formats import open_npz
from tropbench.detectors.base import Clean, Detector, State, observe
from tropbench.errors import InputError, reading, require
from tropbench.files import FORMAT, require_known_format, write_arrays
from tropbench.models import logits_of
from tropbench.progress import Progress, silent
from tropbench.settings import as_dict, from_dict
from tropbench.store import agree, code_key, key, release
from tropbench.topology import Network

FALSE_POSITIVE_RATE = 0.01


@dataclass(frozen=True)
class _Header:
    detector: Detector
    rho: tuple[float, ...]
    threshold: float


@dataclass(frozen=True)
class Fitted(_Header):
    state: State
    network: Network

    def score(self, images: Tensor, progress: Progress = silent) -> np.ndarray:
        return score_all([self], images, progress)[0]

    def flags(self, images: Tensor) -> np.ndarray:
        return self.score(images) > self.threshold

    def save(self, path: Path | str) -> None:
        """The file knows its model by the logits of a few images, which change with any weight or layer."""
        header = {"format": FORMAT} | as_dict(_Header(self.detector, self.rho, self.threshold))
        probe = torch.rand(4, *self.network.image_shape, generator=torch.Generator().manual_seed(0))
        logits = np.stack([activity.logits for activity in self.network.run(probe)])
        arrays = {"header": np.array(json.dumps(header)), "probe": probe.numpy(), "logits": logits}
        write_arrays(Path(path), arrays | {f"state.{name}": array for name, array in self.state.items()})


def load_detector(path: Path | str, model: nn.Module) -> Fitted:
    return _load(Path(path), partial(logits_of, model), partial(Network, model))


def _load(path: Path, logits_at: Callable[[Tensor], Tensor], network_for: Callable[[torch.Size], Network]) -> Fitted:
    with reading(path, "fitted detector"), open_npz(path) as arrays:
        stored = json.loads(arrays["header"].item()) if "header" in arrays else {}
        require_known_format(stored.pop("format", None), path)
        header = from_dict(_Header, stored)
        probe, logits = torch.from_numpy(arrays["probe"]), arrays["logits"]
        state = {name.removeprefix("state."): arrays[name] for name in arrays if name.startswith("state.")}
    require(
        _answers(logits_at, probe, logits),
        f"detector {path} was fitted to another model: choose that model, or fit a detector to this one",
    )
    fitted = Fitted(**vars(header), state=state, network=network_for(probe.shape[1:]))
    with reading(path, "fitted detector"):
        fitted.score(probe)  # Only the detector knows which arrays it needs.
    return fitted


def _answers(logits_at: Callable[[Tensor], Tensor], probe: Tensor, logits: np.ndarray) -> bool:
    try:
        found = logits_at(probe).numpy()
    except RuntimeError:
        return False
    return agree(logits, found, 2e-3)


def require_calibration(count: int, false_positive_rate: float) -> None:
    require(0 < false_positive_rate < 1, f"false_positive_rate must be between 0 and 1, got {false_positive_rate}")
    require(
        false_positive_rate * (count + 1) >= 1,
        f"false_positive_rate={false_positive_rate:g} cannot be set from only {count} clean images",
    )


def fit(
    detectors: Sequence[Detector],
    clean: Clean,
    held_out: Tensor,
    false_positive_rate: float = FALSE_POSITIVE_RATE,
    store: Path | None = None,
) -> list[Fitted]:
    """Fit each detector on `clean`, and set its threshold on the other clean images in `held_out`.

    `store` is a folder, for this model alone, that keeps them.
    """
    require_calibration(len(held_out), false_positive_rate)
    network, rho = clean.network, tuple(clean.network.rho_by_layer(clean.rho))
    network.require_images(held_out)
    data = digest_of(clean.images, torch.from_numpy(clean.labels), held_out)
    keys = (
        key(release(), code_key(each.modules()), each, data, rho, clean.seed, false_positive_rate) for each in detectors
    )
    paths, fitted = [store / f"{name}.npz" for name in keys] if store else [], {}
    for place, path in enumerate(paths):
        with suppress(InputError):
            fitted[place] = _load(path, network.logits, lambda shape: network)
    drafts = {
        place: Fitted(each, rho, 0.0, each.fit(clean), network)
        for place, each in enumerate(detectors)
        if place not in fitted
    }
    scores = score_all(list(drafts.values()), held_out, clean.progress, "Setting thresholds") if drafts else ()
    for (place, draft), own in zip(drafts.items(), scores, strict=True):
        fitted[place] = replace(draft, threshold=draft.detector.threshold(own, false_positive_rate))
        if store:
            fitted[place].save(paths[place])
    return [fitted[place] for place in range(len(detectors))]


def score_all(
    fitted: Sequence[Fitted], images: Tensor, progress: Progress = silent, label: str = "Scoring"
) -> np.ndarray:
    """Shape (detectors, images). The detectors were fitted together, and share each image's graph."""
    scores, done = np.empty((len(fitted), len(images))), 0
    for batch in observe(fitted[0].network, images, fitted[0].rho, any(each.detector.needs_graphs for each in fitted)):
        for row, each in zip(scores, fitted, strict=True):
            row[done : done + len(batch.images)] = each.detector.score(each.state, batch)
            require(
                np.isfinite(row[done : done + len(batch.images)]).all(),
                f"detector={each.detector.name} gave a score that is not finite",
            )
        done += len(batch.images)
        progress(label, done, len(images))
    return scores
