"""Which device to compute on, and how many images it takes at once."""

import torch

from tropbench.errors import InputError, require

_MOST_ROWS = 256
_CPU_CACHE_BYTES = 16 * 2**20
_GPU_BYTES = 2**30


def device_named(name: str) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name == "auto":
        return torch.device("cpu") if best.type == "mps" else best  # Apple's lacks operations that searches need.
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device must be auto, cpu, or a torch device such as cuda:0, got {name!r}") from None
    present = device.type == "cpu" or (
        device.type == best.type and (device.index or 0) < torch.accelerator.device_count()
    )
    require(present, f"device {name} is not available here; device=auto would use {best}")
    return device


def batch_size(count: int, pixels: int, device: torch.device) -> int:
    """Searches, stored work and shards all divide the images at multiples of this."""
    # Large batches spread the cost of each step's Python; small ones give a small job work for every core.
    most = 250 if count >= 1000 else 100
    return max(1, min(most, 2**20 // pixels)) * (1 if device.type == "cpu" else 10)


def rows_per_pass(bytes_each: int, weight_bytes: int, device: torch.device) -> int:
    """As many images as keep their activations in the processor's cache, or in a GPU's memory."""
    if device.type != "cpu":
        return max(1, _GPU_BYTES // bytes_each)
    # Weights that overflow the cache are read anew in every pass, so there a pass must be larger to repay that.
    return max(1, min(_MOST_ROWS, max(_CPU_CACHE_BYTES, min(3 * weight_bytes, 8 * _CPU_CACHE_BYTES)) // bytes_each))
