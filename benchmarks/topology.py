"""Time from an image to its persistent subgraph, against dense products and gudhi's SimplexTree.

    python benchmarks/topology.py [MODEL ...]

Both sides run on one thread and share the batched forward pass, whose time counts for each. The peer stops at
the diagram. Checkpoints come from outputs/store, and a missing one is trained.
"""

import resource
import sys
import time
from collections.abc import Callable

import gudhi
import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn import functional

from tropbench.data import Mnist
from tropbench.models import Standardise, TropicalLayer, trained
from tropbench.runner.plan import plan
from tropbench.topology import RHO, Network, Persistence

IMAGES = 256
PEER_IMAGES = {"wide_cnn": 16, "lenet5": 256, "modified_lenet5": 32}
TOPS = {"wide_cnn": "linear", "lenet5": "tropical", "modified_lenet5": "tropical"}


def products(layer: nn.Module, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Every edge of a layer for one image: sources, targets and signals, which broadcast together."""
    numbers = torch.arange(values.numel()).view_as(values)
    if isinstance(layer, nn.Linear):
        return numbers, torch.arange(layer.out_features)[:, None], layer.weight * values
    if isinstance(layer, TropicalLayer):
        low, high = (values - layer.weight).min(1), (values - layer.weight).max(1)
        halves = ((high.values - low.values) / 2).expand(2, -1)
        return torch.stack([low.indices, high.indices]), torch.arange(len(layer.weight)), halves
    if isinstance(layer, nn.MaxPool2d):
        pooled, winners = functional.max_pool2d(values, layer.kernel_size, return_indices=True)
        return winners + numbers[:, :1, :1], torch.arange(pooled.numel()).view_as(pooled), pooled
    window = {"kernel_size": layer.kernel_size, "stride": layer.stride, "padding": layer.padding}
    sources, patches = functional.unfold(numbers.float(), **window).long(), functional.unfold(values, **window)
    if isinstance(layer, nn.Conv2d):
        signals = layer.weight.flatten(1)[:, :, None] * patches
    else:
        sources = sources.view(len(values), -1, patches.shape[1])
        signals = patches.view_as(sources) / sources.shape[1]
    return sources, torch.arange(signals[:, 0].numel()).view(len(signals), 1, -1), signals


def peer_diagram(model: nn.Sequential, network: Network, inputs: list[np.ndarray]) -> np.ndarray:
    kinds = nn.Linear | nn.Conv2d | nn.AvgPool2d | nn.MaxPool2d | TropicalLayer
    tree, lightest = gudhi.SimplexTree(), np.inf
    ends, values = [], []
    for level, layer in enumerate(layer for layer in model if isinstance(layer, kinds)):
        shape = (-1,) if isinstance(layer, nn.Linear) else network.shapes[level]
        sources, targets, signals = products(layer, torch.from_numpy(inputs[level]).view(shape))
        weights = signals.abs().numpy()
        # A partition is many times slower with the zeros left in.
        nonzero = weights[weights > 0]
        position = int(RHO * len(nonzero) + 1e-6)
        nonzero.partition(position)
        floor = nonzero[position]
        kept = np.unravel_index(np.flatnonzero(weights >= floor), weights.shape)
        pair = [np.broadcast_to(end.numpy(), weights.shape)[kept] for end in (sources, targets)]
        ends.append(np.stack(pair) + np.array(network.bounds[level : level + 2])[:, None])
        values.append(weights[kept])
        lightest = min(lightest, floor)
    tree.insert_batch(np.concatenate(ends, axis=1), -np.concatenate(values).astype(np.float64))
    tree.compute_persistence()
    bars = np.maximum(-tree.persistence_intervals_in_dimension(0), lightest)
    return bars[bars[:, 0] > bars[:, 1]]


def per_image(work: Callable[[], list[np.ndarray]]) -> tuple[float, list[np.ndarray]]:
    """The best of three runs, in milliseconds."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        results = work()
        seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds) / len(results), results


def compare(name: str, model: nn.Sequential, images: Tensor) -> list[object]:
    start = time.perf_counter()
    network = Network(model, images.shape[1:])
    reading = time.perf_counter() - start
    first = model[0]
    black, white = (first(torch.full_like(images[0], value)) for value in (0, 1))
    gains = (white - black).flatten().numpy() if isinstance(first, Standardise) else np.float32(1)

    def ours() -> list[np.ndarray]:
        found = []
        for graph in network.graphs(images):
            persistence = Persistence.of(graph)
            persistence.subgraph(0)
            found.append(persistence.diagram)
        return found

    forward, activities = per_image(lambda: list(network.run(images)))
    inputs = [[each.image.ravel() * gains, *each.inputs[1:]] for each in activities[: PEER_IMAGES[name]]]
    our_time, our_diagrams = per_image(ours)
    peer_time, peer_diagrams = per_image(lambda: [peer_diagram(model, network, each) for each in inputs])
    peer_time += forward
    equal = sum(
        sorted(mine.tolist()) == sorted(theirs.tolist())
        for mine, theirs in zip(our_diagrams, peer_diagrams, strict=False)
    )
    return [name, reading, our_time, peer_time, peer_time / our_time, f"{equal} of {len(peer_diagrams)}"]


def peak_memory(model: nn.Module, images: Tensor) -> str:
    network, peaks = Network(model, images.shape[1:]), []
    for count in (len(images) // 10, len(images)):
        for graph in network.graphs(images[:count]):
            Persistence.of(graph).subgraph(0)
        peaks.append(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB after {count} images")
    return ", ".join(peaks)


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    dataset, rows = Mnist().load(), []
    for name in names:
        settings = plan("train", {"model": name, "top": TOPS[name]}, multirun=False).settings
        model = trained(settings.blueprint, dataset, settings.store).model.requires_grad_(False)
        # The peak only ever rises, so it says something only before the peer's first run.
        if not rows:
            print(f"Peak memory on {name}: {peak_memory(model, dataset.test.images(slice(10 * IMAGES)))}")
        rows.append(compare(name, model, dataset.test.images(slice(IMAGES))))
    header = ["model", "reading, s", "tropbench, ms", "peer, ms", "ratio", "equal diagrams"]
    print(tabulate(rows, header, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main(sys.argv[1:] or list(PEER_IMAGES))
