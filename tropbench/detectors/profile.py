"""A topological detector: can the network's answer be foretold from the early layers of an image's graph?

The heavy edges of the early layers follow an image's strokes, and faint changes hardly move them. A regression
learns from clean images which logits to expect of that profile. An attack must either stop just past the decision
boundary, where few clean images lie, or win a margin that the profile does not foretell. Noise does neither.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.kernel_ridge import KernelRidge
from torch import Tensor
from torch.nn import functional

from tropbench.attacks.verify import rounded
from tropbench.detectors.base import Batch, Clean, Detector, State, lead, observe
from tropbench.detectors.noise import with_noise
from tropbench.errors import require, require_range
from tropbench.topology import longest_bars

MAX_VIEWS = 12_000
"""The regression's kernel matrix grows with the square of this."""

_GRID, _KERNEL_DECAY, _RIDGE = 7, 0.25, 0.03
_WARP = torch.tensor([[0.15, 0.25, 0.1], [0.15, 0.12, 0.1]])
"""The most by which each entry of an affine map departs from the identity."""
_LOGISTIC_SCALE = np.sqrt(3) / np.pi
"""Of the logistic distribution whose standard deviation is 1."""
_TINY = 1e-12


@dataclass(frozen=True)
class Profile(Detector):
    name = "profile"
    levels: int | None = None
    """At most this many levels of neurons, from the pixels on, enter the profile. By default the first half."""
    bars: int = 16
    """How many of the diagram's longest bars enter it."""
    views: int = 4400
    """Graphs to learn from: the clean images, and then warped and noisy copies of them."""
    noise: float = 0.25
    """The largest root-mean-square noise on a copy."""
    closeness: float = 2.0
    """The weight of lying near the decision boundary. At 0, only an unforeseen margin counts."""

    def __post_init__(self) -> None:
        if self.levels is not None:
            require_range("levels", self.levels, 1)
        require_range("bars", self.bars, 0, 1000)
        require_range("views", self.views, 1, MAX_VIEWS)
        require_range("noise", self.noise, 0, 1)
        require_range("closeness", self.closeness, 0)

    def fit(self, clean: Clean) -> State:
        require(clean.images.ndim == 4, "profile needs images of shape (channels, height, width)")
        require(len(clean.images) <= MAX_VIEWS, f"profile fits on at most {MAX_VIEWS:,} clean images")
        blocks, logits = self._describe_views(clean)
        # Each block keeps the proportions among its own features, and weighs as many as it has.
        spreads = np.concatenate([np.full(block.shape[1], _spread(block)) for block in blocks]).astype(np.float32)
        profiles = np.hstack(blocks) / spreads
        # A fifth of the images, with all their copies, shows how far off the regression is on images it never saw.
        unseen = np.arange(len(profiles)) % len(clean.images) % 5 == 0
        excess = _excess(_regress(profiles[~unseen], logits[~unseen]), profiles[unseen], logits[unseen])
        return _regress(profiles, logits) | {
            "spreads": spreads,
            "excess": np.array([excess.mean(), excess.std() + _TINY]),
            "margin": np.array(np.median(lead(logits, logits.argmax(1))) + _TINY),
        }

    def score(self, state: State, batch: Batch) -> np.ndarray:
        """A sum of two surprises, each minus the logarithm of a modelled tail probability."""
        excess = _excess(state, np.hstack(self._describe(batch)) / state["spreads"], batch.logits)
        mean, deviation = state["excess"]
        unforeseen = np.logaddexp(0, (excess - mean) / (deviation * _LOGISTIC_SCALE))
        close = np.log1p(1 / (batch.margins / state["margin"] + 1e-4))
        return unforeseen + self.closeness * close

    def _describe(self, batch: Batch) -> list[np.ndarray]:
        """A block of features for each level, from the weights at which its vertices enter, and one for the bars."""
        shapes, bounds = batch.network.shapes, batch.network.bounds
        blocks = []
        for level, shape in enumerate(shapes[: self.levels or len(shapes) // 2]):
            entries = np.stack([each.entries[bounds[level] : bounds[level + 1]] for each in batch.persistences])
            blocks.append(np.sqrt(_coarse(entries, shape)))
        bars = [longest_bars(each.diagram, self.bars).ravel() for each in batch.persistences]
        return [*blocks, np.array(bars, np.float32)]

    def _describe_views(self, clean: Clean) -> tuple[list[np.ndarray], np.ndarray]:
        parts, done = [], 0
        for images in self._views(clean):
            for batch in observe(clean.network, images, clean.rho):
                parts.append([*self._describe(batch), batch.logits])
                done += len(batch.images)
                clean.progress("Fitting profile", done, max(self.views, len(clean.images)))
        *blocks, logits = map(np.concatenate, zip(*parts, strict=True))
        return blocks, logits

    def _views(self, clean: Clean) -> Iterator[Tensor]:
        """The images, and then rounds of copies in the same order. Half of the copies are noisy."""
        generator, count = torch.Generator().manual_seed(clean.seed), len(clean.images)
        yield clean.images
        for done in range(count, self.views, count):
            images = _warped(clean.images[: self.views - done].cpu().float(), generator)
            shares = (2 * torch.rand(len(images), generator=generator) - 1).relu()
            yield with_noise(images, self.noise * images[0].numel() ** 0.5 * shares, generator)


def _warped(images: Tensor, generator: torch.Generator) -> Tensor:
    maps = torch.eye(2, 3) + _WARP * (2 * torch.rand(len(images), 2, 3, generator=generator) - 1)
    grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
    return rounded(functional.grid_sample(images, grid, "bicubic", "border", align_corners=False).clamp(0, 1))


def _coarse(entries: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Blur each channel down to a small grid, so that a stroke may move a little."""
    if len(shape) != 3:
        return entries
    planes, size = torch.from_numpy(entries).view(-1, *shape), [min(_GRID, side) for side in shape[1:]]
    return functional.interpolate(planes, size, mode="bilinear", antialias=True).flatten(1).numpy()


def _spread(block: np.ndarray) -> float:
    return float(np.sqrt(block.var(0).sum() / max(1, block.shape[1]))) or 1.0


def _kernel(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    # scikit-learn's would convert all the stored profiles to double precision for every batch, and cdist copy them.
    rows, columns = torch.from_numpy(some), torch.from_numpy(others)
    squares = (rows.norm(dim=1)[:, None] ** 2 + columns.norm(dim=1) ** 2).addmm_(rows, columns.T, alpha=-2)
    return squares.mul_(-_KERNEL_DECAY / some.shape[1]).exp_().numpy()


def _regress(profiles: np.ndarray, logits: np.ndarray) -> State:
    centred = logits - logits.mean(1, keepdims=True)
    ridge = KernelRidge(_RIDGE, kernel="precomputed").fit(_kernel(profiles, profiles), centred)
    return {"profiles": profiles, "coefficients": ridge.dual_coef_}


def _excess(regression: State, profiles: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """By how much the predicted class's margin exceeds the one that the regression expects of it."""
    expected, predicted = _kernel(profiles, regression["profiles"]) @ regression["coefficients"], logits.argmax(1)
    return lead(logits, predicted) - lead(expected, predicted)
