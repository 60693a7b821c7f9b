"""tropbench bisector: the pieces of bisectors, for random points, given points or a trained network."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from tropbench.commands import bisector_descent, bisector_law, bisector_listing
from tropbench.commands.base import Context, Experiment, Outcome
from tropbench.errors import require, require_range
from tropbench.geometry import Bisector
from tropbench.geometry.coordinates import parse_point
from tropbench.geometry.law import MAX_DIM
from tropbench.geometry.linear_programs import program_count, require_clear_ties, require_few_programs
from tropbench.geometry.sampling import Counting
from tropbench.store import Evidence

DEFAULT_DIM = 6
MAX_DIMS = 64
MAX_SAMPLED_NUMBERS = 10**11
MAX_LISTED_PIECES = 25_000

# A key on the left picks what the command does, and goes with those on the right. The last is the default.
_MODES = {
    "point": ("origin", "start", "dim", "method"),
    "checkpoint": ("factory", "per_class"),
    "descent": (),
    "dims": ("trials", "method"),
    "dim": ("trials", "method"),
}


@dataclass(frozen=True)
class Settings(Experiment):
    dim: int | None = None
    """The number of coordinates, the paper's d + 1. Left out: the point's length, or else DEFAULT_DIM."""
    dims: tuple[int, ...] = ()
    """Several numbers of coordinates side by side, as in the paper's Table 1."""
    trials: int = 1000
    method: Counting = "formula"
    point: str | None = None
    origin: str | None = None
    start: tuple[float, ...] = ()
    """Where the attack starts in the picture of its gradients."""
    checkpoint: Path | None = None
    factory: str | None = None
    """module:function that builds the base, if the checkpoint holds a custom model."""
    per_class: int = 500
    """The training images of each class whose Fermat-Weber point is found."""
    descent: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in self._given_keys():
            owners = " or ".join(mode for mode, keys in _MODES.items() if key in keys)
            reason = f"needs {owners}" if self.mode == "dim" else f"cannot be combined with {self.mode}"
            require(key in (self.mode, *_MODES[self.mode]), f"{key} {reason}")
        require_range("per_class", self.per_class, 1)
        if self.checkpoint:
            require(self.checkpoint.is_file(), f"checkpoint {self.checkpoint} is not a file")
        elif self.mode == "point":
            self._check_listing()
        else:
            self._check_sampling()

    @property
    def mode(self) -> str:
        return next((key for key in _MODES if key in self._given_keys()), "dim")

    @property
    def sampled_dims(self) -> list[int]:
        return sorted(set(self.dims)) or [DEFAULT_DIM if self.dim is None else self.dim]

    @cached_property
    def bisector(self) -> Bisector:
        origin = None if self.origin is None else parse_point(self.origin, "origin")
        return Bisector(parse_point(self.point or ""), origin)

    def evidence(self) -> Evidence:
        if self.checkpoint is None:
            return {}
        from tropbench.commands import bisector_network

        return bisector_network.evidence(self.checkpoint, self.factory)

    def _given_keys(self) -> list[str]:
        own_fields = fields(self)[len(fields(Experiment)) :]
        return [field.name for field in own_fields if getattr(self, field.name) != field.default]

    def _check_sampling(self) -> None:
        dims = self.sampled_dims
        require(len(dims) <= MAX_DIMS, f"dims may hold at most {MAX_DIMS} numbers, got {len(dims)}")
        for dim in dims:
            require_range(self.mode, dim, 2, MAX_DIM)
        require_range("trials", self.trials, 1, MAX_SAMPLED_NUMBERS // sum(dims))
        if self.method == "lp":
            require_few_programs(self.trials * sum(map(program_count, dims)))

    def _check_listing(self) -> None:
        dim, count = self.bisector.dim, self.bisector.count
        require(self.dim in (None, dim), f"dim is {self.dim}, but point has {dim} coordinates")
        require(
            count <= MAX_LISTED_PIECES,
            f"point has a bisector of {count:,} pieces, and a listing is limited to {MAX_LISTED_PIECES:,}",
        )
        if self.start:
            require(dim == len(self.start) == 3, "start and point must both have 3 coordinates")
            require(all(map(math.isfinite, self.start)), f"start must be finite, got {list(self.start)}")
            bisector_listing.require_drawable_start(self.bisector, self.start)
        if self.method == "lp":
            require_clear_ties(self.bisector.difference)


def run(settings: Settings, context: Context) -> Outcome:
    if settings.point is not None:
        return bisector_listing.run(settings.bisector, settings.method, settings.start, context)
    if settings.checkpoint is not None:
        # Only this mode pays for importing torch.
        from tropbench.commands import bisector_network

        return bisector_network.run(settings.checkpoint, settings.factory, settings.per_class, settings.seed, context)
    if settings.descent:
        return bisector_descent.run(context)
    laws = [
        bisector_law.measure(dim, settings.trials, settings.seed, settings.method, context.progress)
        for dim in settings.sampled_dims
    ]
    return bisector_law.side_by_side(laws, context) if settings.dims else bisector_law.alone(laws[0])
