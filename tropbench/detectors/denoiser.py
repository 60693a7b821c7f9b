"""A small convolutional network that takes noise off an image. It learns from clean images alone."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tropbench.progress import Progress

_CHANNELS, _DILATIONS = 24, (1, 2, 3, 1)
_BATCH, _CROP, _RATE = 16, 28, 0.01
_MOST_NOISE = 0.2


def denoised(weights: Mapping[str, np.ndarray | Tensor], images: Tensor) -> Tensor:
    return (images + _correction(weights, images)).clamp(0, 1)


def _correction(weights: Mapping[str, np.ndarray | Tensor], images: Tensor) -> Tensor:
    values = (images - 0.5).to(memory_format=torch.channels_last)
    for layer, dilation in enumerate(_DILATIONS):
        weight, bias = (torch.as_tensor(weights[f"{name}{layer}"]) for name in ("weight", "bias"))
        values = F.conv2d(values.relu_() if layer else values, weight, bias, 1, dilation, dilation)
    return values


@torch.inference_mode(False)
@torch.enable_grad()
def train_denoiser(images: Tensor, steps: int, seed: int, progress: Progress) -> dict[str, np.ndarray]:
    generator, weights = torch.Generator().manual_seed(seed), {}
    widths = [images.shape[1], *[_CHANNELS] * (len(_DILATIONS) - 1), images.shape[1]]
    for layer in range(len(_DILATIONS)):
        for name, shape in {"weight": (widths[layer + 1], widths[layer], 3, 3), "bias": (widths[layer + 1],)}.items():
            draws = 2 * torch.rand(shape, generator=generator) - 1
            weights[f"{name}{layer}"] = (draws / (9 * widths[layer]) ** 0.5).requires_grad_()
    optimiser = torch.optim.Adam(weights.values(), fused=True)
    crops = images.cpu().float().unfold(2, min(_CROP, images.shape[2]), 1).unfold(3, min(_CROP, images.shape[3]), 1)
    for step in range(1, steps + 1):
        image, top, left = (torch.randint(crops.shape[axis], (_BATCH,), generator=generator) for axis in (0, 2, 3))
        clean = crops[image, :, top, left]
        noisy, sizes = with_mixed_noise(clean, _MOST_NOISE, generator)
        found = noisy + _correction(weights, noisy)
        # Going past black or white is no error where the pixel is that, since the result is clipped.
        errors = (found - clean).where((found.clamp(0, 1) != clean), 0).square().mean((1, 2, 3))
        optimiser.param_groups[0]["lr"] = _RATE * min(10 * step / steps, (1 + np.cos(np.pi * step / steps)) / 2)
        optimiser.zero_grad()
        (errors / (sizes + 0.03)).mean().backward()  # Otherwise only the loudest noise would count.
        optimiser.step()
        progress("Training the denoiser", step, steps)
    return {name: weight.detach().numpy() for name, weight in weights.items()}


def with_mixed_noise(images: Tensor, most: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each image with Gaussian noise or random signs of a size of its own, and those sizes."""
    size, kind = torch.rand(2, len(images), 1, 1, 1, generator=generator)
    noise = torch.randn(images.shape, generator=generator)
    return (images + most * size * noise.where(kind < 0.5, noise.sign())).clamp(0, 1), most * size.flatten()
