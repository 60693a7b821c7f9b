"""Which device to compute on, and how many images it takes at once."""

import torch

from tropbench.errors import InputError, require

Number = float | torch.Tensor
"""A number that changes from step to step. It may lie on the device, so a step must not branch on it."""

_MOST_ROWS = 256
_CPU_CACHE_BYTES = 16 * 2**20
_GPU_BYTES, _GPU_ROWS = 2**32, 2**16
_GPU_PIXELS = 2**23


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


def half_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the device has instructions for."""
    return torch.bfloat16 if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else None


def batch_size(count: int, pixels: int, device: torch.device, shards: int = 1) -> int:
    """Searches, stored work and shards all divide the images at multiples of this."""
    if device.type != "cpu":
        return max(1, min(-(-count // shards), _GPU_PIXELS // pixels))
    # Large batches spread the cost of each step's Python; small ones give a small job work for every core.
    return max(1, min(250 if count >= 1000 else 100, 2**20 // pixels))


def rows_per_pass(bytes_each: int, weight_bytes: int, device: torch.device) -> int:
    """As many images as keep their activations in the processor's cache, or in a part of a GPU's free memory."""
    if device.type != "cpu":
        # A power of 2, so that small changes in the free memory do not change how sums are rounded.
        rows = min(_GPU_BYTES, _free_bytes(device) // 8) // bytes_each
        return min(_GPU_ROWS, 2 ** max(0, rows.bit_length() - 1))
    # Weights that overflow the cache are read anew in every pass, so there a pass must be larger to repay that.
    return max(1, min(_MOST_ROWS, max(_CPU_CACHE_BYTES, min(3 * weight_bytes, 8 * _CPU_CACHE_BYTES)) // bytes_each))


def _free_bytes(device: torch.device) -> int:
    """What torch holds but does not use counts as free."""
    if device.type != "cuda":
        return _GPU_BYTES
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
