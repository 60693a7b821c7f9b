"""`certify`: for each image, a radius within which the prediction provably cannot change."""

from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from tropbench.attacks import Victim, checks
from tropbench.certify.linear import Survey
from tropbench.certify.network import Network
from tropbench.certify.prover import Prover
from tropbench.certify.radius import holds_by_intervals, interval_radius, largest_radius, leads_of
from tropbench.data.dataset import digest_of
from tropbench.data.formats import open_npz
from tropbench.errors import InputError, reading, require, require_range
from tropbench.execution.precision import strict_float32
from tropbench.execution.threads import in_order
from tropbench.files import write_arrays
from tropbench.progress import Progress, silent
from tropbench.store import key, release
from tropbench.threat import Norm, norm_named

MOST_EFFORT = 100

_ALLOWANCES = 2
"""A lead must stay above so many of the model's rounding allowances."""
_FIRST_GUESS, _TRIALS = 0.13, 10
"""Of the search for a radius: where it starts, in strides of the norm, and the most that it tries."""
_STEPS, _WORTHWHILE, _HOPELESS = 8, 1.03, 1.6
"""Of the search for better slopes: it must widen the radius by this factor, and never makes up for such a loss."""
_NO_BETTER = 0.3
"""Where `eps` fails, a smaller radius is sought only if linear bounds saved this share of what intervals lost."""
_MOST_IMAGES = 50


@dataclass(frozen=True)
class Certificates:
    """One entry per image, on the images' device."""

    radius: Tensor
    """No change up to this size, within [0, 1], alters the prediction. At most `eps`; 0 where the model is wrong."""
    misclassified: Tensor


@torch.inference_mode(False)
@strict_float32()
def certify(
    model: Any,
    images: Any,
    labels: Any,
    norm: str = "linf",
    eps: Any = None,
    *,
    effort: float = 1.0,
    store: Path | str | None = None,
    progress: Progress = silent,
) -> Certificates:
    """Prove for each image in [0, 1] a radius within which the model stays right.

    With `eps`, one number or one for each image, the proof stops there: the share proved is `(radius >= eps)`'s mean.
    `effort` 0 uses intervals alone, 1 adds linear bounds and a search for their slopes, and more makes both tighter.
    `store` is a folder that keeps finished batches.
    """
    require_range("effort", effort, 0, MOST_EFFORT)
    images, own_norm = checks.checked_images(images), norm_named(norm)
    home, victim = images.device, Victim.of(model, images, labels)
    images = images.to(victim.device, victim.dtype, copy=images.is_inference())
    graph = bounded_graph(victim)
    (logits, labels), limits = checks.checked_answers(victim, images, labels), checks.checked_eps(eps, images)
    size = max(1, min(_MOST_IMAGES, victim.network.rows, (len(images) + 3) // 4))
    plan = _Plan(graph, own_norm, effort, limits is not None, Path(store) if store else None)
    limits = own_norm.size(images.maximum(1 - images).flatten(1)) if limits is None else limits
    parts = (each.split(size) for each in (images, labels, logits, _ALLOWANCES * victim.allowance(logits), limits))
    works = [_Batch(plan, *part).run for part in zip(*parts, strict=True)]
    found = in_order(works, images.is_cpu, lambda done: progress("certify", round(100 * done), 100 * len(works)))
    return Certificates(torch.cat(list(found)).to(home), (logits.argmax(1) != labels).to(home))


@torch.no_grad()
def bounded_graph(victim: Victim) -> fx.GraphModule:
    """Refuses a model with a layer that has no bounds."""
    graph = victim.classifier.graph()
    Network.around(graph, victim.classifier.probe)
    return graph


@dataclass(frozen=True)
class _Plan:
    graph: fx.GraphModule
    norm: Norm
    effort: float
    has_eps: bool
    store: Path | None
    survey: Survey = field(default_factory=Survey)

    @cached_property
    def key(self) -> str:
        """The graph's text and tensors are all that a proof reads of the model."""
        graph = self.graph
        tensors = digest_of(*chain(graph.parameters(), graph.buffers()))
        return key(release(), torch.__version__, str(graph), tensors, self.norm.name, self.effort, self.has_eps)


@dataclass(frozen=True)
class _Batch:
    plan: _Plan
    images: Tensor
    labels: Tensor
    logits: Tensor
    needed: Tensor
    limits: Tensor

    @torch.no_grad()
    def run(self) -> Generator[float, None, Tensor]:
        network = Network.around(self.plan.graph, self.images)
        gaps = [each - each.amax(1, keepdim=True) for each in (network.top.centre, self.logits)]
        require(
            ((gaps[0] - gaps[1]).abs() <= self.needed[:, None] + 1e-4 * gaps[1].abs()).all(),
            "the model's graph does not give the model's logits, so a proof about it would say nothing",
        )
        if not self.plan.store:
            return (yield from self._radii(network))
        path = self.plan.store / self.plan.key / f"{digest_of(self.images, self.labels, self.limits)[:16]}.npz"
        with suppress(InputError), reading(path, "stored proof"), open_npz(path) as file:
            return torch.from_numpy(file["radius"]).to(self.limits)
        radius = yield from self._radii(network)
        write_arrays(path, {"radius": radius.cpu().numpy()})
        return radius

    def _radii(self, network: Network) -> Generator[float, None, Tensor]:
        radius = self.limits * holds_by_intervals(network, self.limits, self.labels, self.needed)
        leads = leads_of(self.logits, self.labels)
        rows = ((radius == 0) & (leads > self.needed)).nonzero()[:, 0]
        if len(rows):
            network = Network.around(self.plan.graph, self.images[rows])
            radius[rows] = interval_radius(network, self.limits[rows], self.labels[rows], self.needed[rows])
        for row in rows.tolist() if self.plan.effort else []:
            radius[row] = self._linear_radius(row, float(leads[row]), float(radius[row]))
            yield row / len(radius)
        return radius

    def _linear_radius(self, row: int, lead: float, proved: float) -> float:
        plan, needed, limit = self.plan, float(self.needed[row]), float(self.limits[row])
        prover = Prover(
            Network.around(plan.graph, self.images[row : row + 1]),
            self.labels[row],
            plan.norm,
            plan.effort,
            plan.survey,
        )
        steps = round(_STEPS * plan.effort**0.5) if plan.effort >= 1 else 0

        @cache
        def loss(radius: float, steps: int) -> float:
            return (lead - prover.least_lead(radius, steps)) / (lead - needed)

        plain, optimised = partial(loss, steps=0), partial(loss, steps=steps)

        if plan.has_eps:
            if plain(limit) < 1 or (plain(limit) < _HOPELESS and steps and optimised(limit) < 1):
                return limit
            by_intervals = prover.network.least_leads(limit, self.labels[row : row + 1])[0]
            if lead - plain(limit) * lead < by_intervals + _NO_BETTER * (lead - by_intervals):
                return proved
        guess = max(1.1 * proved, _FIRST_GUESS * plan.norm.stride(self.images[0].numel()))
        proved = largest_radius(plain, proved, guess, limit, _TRIALS)
        if steps and 0 < proved < limit and optimised(wider := min(_WORTHWHILE * proved, limit)) < 1:
            proved = largest_radius(optimised, wider, wider, limit, _TRIALS // 2)
        return proved
