"""The unit of an attack's work, and of what the store keeps: one batch from one start."""

import zlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from tropbench import __version__
from tropbench.attacks.goal import Goal, rounding_allowance
from tropbench.attacks.network import Network
from tropbench.attacks.problem import Ledger, Method, Problem
from tropbench.data.dataset import digest_of
from tropbench.data.formats import open_npz
from tropbench.errors import reading
from tropbench.files import write_arrays
from tropbench.settings import fingerprint

_ALLOWANCES = 3
"""A search aims this many rounding allowances past the boundary. Verification asks for one."""
_STORED = ("points", "passes", "events")


@dataclass(frozen=True)
class Found:
    points: Tensor
    passes: Tensor
    events: Tensor
    reused: bool


@dataclass(frozen=True)
class Search:
    model: nn.Module
    method: Method
    kappa: float
    seed: int
    store: Path | None

    def run(self, images: Tensor, free: Tensor, goal: Goal, start: int) -> Generator[float, None, Found]:
        path = self._path(images, free, goal, start)
        if path and path.exists():
            with reading(path, "stored search"), open_npz(path) as arrays:
                stored = {name: torch.from_numpy(arrays[name]).to(images.device) for name in _STORED}
            return Found(**stored, reused=True)
        problem = self._problem(images, free, goal, start)
        logits = problem.forward(problem.originals).logits
        aim = replace(goal, lead=self.kappa + _ALLOWANCES * rounding_allowance(logits))
        problem = replace(problem, goal=aim)[goal.margin(logits) >= 0]
        if len(problem):
            scatter = self.method.radius * problem.directions(1)[:, 0] if start else 0
            yield from self.method.search(problem, problem.clip(problem.originals + scatter))
        ledger = problem.ledger
        found = Found(ledger.points.view_as(images), ledger.passes, ledger.events, reused=False)
        if path:
            write_arrays(path, {name: getattr(found, name).cpu().numpy() for name in _STORED})
        return found

    def _problem(self, images: Tensor, free: Tensor, goal: Goal, start: int) -> Problem:
        originals, free = images.flatten(1), free.flatten(1)
        # An image's seed comes from its pixels, so that its place among the others plays no part.
        seeds = [zlib.crc32(f"{self.seed} {start} {digest_of(image)}".encode()) for image in originals]
        return Problem(
            Network(self.model, images),
            Ledger(originals),
            torch.arange(len(images), device=images.device),
            torch.tensor(seeds, device=images.device),
            originals,
            originals.masked_fill(free, 0),
            originals.masked_fill(free, 1),
            goal,
        )

    def _path(self, images: Tensor, free: Tensor, goal: Goal, start: int) -> Path | None:
        if not self.store:
            return None
        code = self.method.digest() or __version__
        data = digest_of(images, free, goal.classes)
        key = fingerprint(code, self.method, self.seed, start, data, goal.targeted, self.kappa)
        return self.store / f"{self.method.name}-{key}.npz"
