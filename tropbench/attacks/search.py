"""The unit of an attack's work, and of what the store keeps: one batch from one start."""

import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tropbench.attacks.grid import onto_grid
from tropbench.attacks.problem import Ledger, Method, Problem
from tropbench.attacks.verify import verify
from tropbench.attacks.victim import Victim
from tropbench.data.dataset import digest_of
from tropbench.data.formats import open_npz
from tropbench.errors import InputError, reading
from tropbench.execution.threads import in_order
from tropbench.files import write_arrays
from tropbench.progress import Progress
from tropbench.store import changed, code_key, key, release
from tropbench.threat import Goal

_ALLOWANCES = 3
"""A search aims this many rounding allowances past the boundary. Verification asks for one."""


@dataclass(frozen=True)
class Found:
    """Verified points."""

    rows: Tensor
    images: Tensor
    distance: Tensor
    passes: Tensor
    events: Tensor
    reused: bool = False


@dataclass(frozen=True)
class Plan:
    """What all the searches of one attack share."""

    victim: Victim
    method: Method
    kappa: float
    bits: int | None
    seed: int
    store: Path | None

    @cached_property
    def key(self) -> str:
        return key(
            release(), torch.__version__, code_key(self.method.modules()), self.method, self.kappa, self.bits, self.seed
        )


@dataclass(frozen=True)
class Search:
    plan: Plan
    rows: Tensor
    """Where the images stand among all those of the attack."""
    images: Tensor
    free: Tensor
    goal: Goal
    start: int

    def run(self) -> Generator[float, None, Ledger]:
        """This alone may be called from any thread. Out of memory, it starts again in halves."""
        try:
            return (yield from self._run_whole())
        except torch.OutOfMemoryError:
            network = self.plan.victim.network
            if len(self.rows) == network.rows == 1:
                raise
        # Only here has the failed search let go of its tensors.
        network.use_fewer_rows(len(self.rows))
        halves = torch.arange(len(self.rows), device=self.rows.device).chunk(2)
        ledger = Ledger(self.images.flatten(1))
        for rows in halves:
            parts = {name: getattr(self, name)[rows] for name in ("rows", "images", "free", "goal")}
            found = yield from replace(self, **parts).run()
            for name, tensor in vars(ledger).items():
                tensor[rows] = getattr(found, name)
        return ledger

    def _run_whole(self) -> Generator[float, None, Ledger]:
        problem, plan = self._problem(), self.plan
        logits = problem.forward(problem.originals).logits
        aim = replace(self.goal, lead=plan.kappa + _ALLOWANCES * plan.victim.allowance(logits))
        problem, is_met = replace(problem, goal=aim), self.goal.is_met(logits)
        if not is_met.all():
            yield from plan.method.search(problem[~is_met], self._starts(problem[~is_met]))
        if plan.bits is not None:
            onto_grid(problem, plan.bits, plan.method.needs_gradients)
        return problem.ledger

    def _starts(self, problem: Problem) -> Tensor:
        if not self.start:
            return problem.originals.clone()
        usual = problem.goal.norm.stride(problem.low.shape[1]) if problem.goal.eps is None else problem.radius[:, None]
        return problem.clip(problem.originals + (self.plan.method.radius or usual) * problem.directions(1)[:, 0])

    def conclude(self, ledger: Ledger) -> Found:
        found = self._verified(ledger.points.view_as(self.images), ledger.passes, ledger.events)
        if self.plan.store:
            arrays = {"images": found.images, "passes": found.passes, "events": found.events} | self._evidence(found)
            write_arrays(self._path, {name: tensor.cpu().numpy() for name, tensor in arrays.items()})
        return found

    def stored(self) -> Found | None:
        """The store's result, if it has one that is whole and that the model still bears out."""
        if not self.plan.store:
            return None
        with suppress(InputError), reading(self._path, "stored search"), open_npz(self._path) as file:
            arrays = dict(file)
            tensors = (torch.from_numpy(arrays.pop(name)) for name in ("images", "passes", "events"))
            found = self._verified(*(tensor.to(self.images.device) for tensor in tensors))
            return (
                None if changed(arrays, {name: each.cpu() for name, each in self._evidence(found).items()}) else found
            )
        return None

    def _verified(self, points: Tensor, passes: Tensor, events: Tensor) -> Found:
        images, distance = verify(self.plan.victim, self.images, points, self.free, self.goal, self.plan.bits)
        return Found(self.rows, images, distance, passes, events)

    def _evidence(self, found: Found) -> dict[str, Tensor]:
        victim = self.plan.victim
        before, after = (victim.logits(images) for images in (self.images, found.images))
        return {"before": before, "after": after, "success": found.distance.isfinite(), "slopes": victim.slopes}

    def _problem(self) -> Problem:
        originals, free = self.images.flatten(1), self.free.flatten(1)
        # An image's seed comes from its pixels, so that its place among the others plays no part.
        first = zlib.crc32(f"{self.plan.seed} {self.start}".encode())
        seeds = [zlib.crc32(image, first) for image in originals.cpu().contiguous().numpy()]
        return Problem(
            self.plan.victim.network,
            Ledger(originals),
            torch.arange(len(originals), device=originals.device),
            torch.tensor(seeds, device=originals.device),
            originals,
            originals.masked_fill(free, 0),
            originals.masked_fill(free, 1),
            self.goal,
        )

    @cached_property
    def _path(self) -> Path:
        assert self.plan.store
        goal = self.goal
        data = digest_of(self.images, self.free, goal.classes, *([] if goal.eps is None else [goal.eps]))
        own = key(self.plan.key, self.start, data, goal.targeted, goal.norm.name)
        return self.plan.store / self.plan.victim.key / f"{self.plan.method.name}-{own}.npz"


def completed(searches: Sequence[Search], progress: Progress) -> Iterator[Found]:
    """What the store has, and then the rest, side by side."""
    missing = []
    for search in searches:
        if found := search.stored():
            yield replace(found, reused=True)
        else:
            missing.append(search)
    if missing:
        label, units = f"gd={missing[0].plan.method.name}", 100 * len(missing)
        works = [search.run for search in missing]
        ledgers = in_order(works, missing[0].images.is_cpu, lambda done: progress(label, round(100 * done), units))
        yield from (search.conclude(ledger) for search, ledger in zip(missing, ledgers, strict=True))
