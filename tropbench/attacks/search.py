"""The unit of an attack's work, and of what the store keeps: one batch from one start."""

import zlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tropbench import __version__
from tropbench.attacks.goal import Goal, rounding_allowance
from tropbench.attacks.network import Network
from tropbench.attacks.problem import Ledger, Method, Problem
from tropbench.data.dataset import digest_of
from tropbench.errors import reading
from tropbench.files import write_arrays
from tropbench.settings import fingerprint

_ALLOWANCES = 3
"""A search aims this many rounding allowances past the boundary. Verification asks for one."""


@dataclass(frozen=True)
class Search:
    model: nn.Module
    method: Method
    kappa: float
    seed: int
    store: Path | None

    def run(self, images: Tensor, free: Tensor, goal: Goal, start: int) -> Generator[float, None, dict[str, Tensor]]:
        path = self._path(images, free, goal, start)
        if path and path.exists():
            with reading(path, "stored search"), np.load(path) as arrays:
                return {name: torch.from_numpy(array).to(images.device) for name, array in arrays.items()}
        problem = self._problem(images, free, goal, start)
        logits = problem.forward(problem.originals).logits
        aim = replace(goal, lead=self.kappa + _ALLOWANCES * rounding_allowance(logits))
        problem = replace(problem, goal=aim)[goal.margin(logits) >= 0]
        if len(problem):
            scatter = self.method.radius * problem.directions(1)[:, 0] if start else 0
            yield from self.method.search(problem, problem.clip(problem.originals + scatter))
        ledger = problem.ledger
        found = {"points": ledger.points.view_as(images), "passes": ledger.passes, "events": ledger.events}
        if path:
            write_arrays(path, {name: tensor.cpu().numpy() for name, tensor in found.items()})
        return found

    def is_stored(self, images: Tensor, free: Tensor, goal: Goal, start: int) -> bool:
        path = self._path(images, free, goal, start)
        return bool(path and path.exists())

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
