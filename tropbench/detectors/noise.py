"""Harmless noise of a given size."""

import torch
from torch import Tensor

_LARGEST_STRETCH, _BISECTIONS = 64.0, 24


def with_noise(images: Tensor, l2: Tensor, generator: torch.Generator) -> Tensor:
    """Add Gaussian noise whose L2 norm is `l2` after clipping to [0, 1], which takes half of it on black pixels."""
    pixels, l2 = images.flatten(1), l2.reshape(-1, 1).to(images)
    noise = torch.randn(pixels.shape, generator=generator).to(images)
    noise *= l2 / noise.norm(dim=1, keepdim=True)
    low, high = torch.zeros_like(l2), torch.full_like(l2, _LARGEST_STRETCH)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        short = ((pixels + middle * noise).clamp(0, 1) - pixels).norm(dim=1, keepdim=True) < l2
        low, high = middle.where(short, low), high.where(short, middle)
    return (pixels + high * noise).clamp(0, 1).view_as(images)
