"""Entry checks of `attack`: each says what was expected and what came."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropbench.attacks.problem import Method
from tropbench.attacks.victim import Victim
from tropbench.errors import InputError, require, require_range

MAX_STARTS = 1000


def require_settings(kappa: float, msp: int, bits: int | None) -> None:
    require_range("kappa", kappa, 0)
    require_range("msp", msp, 1, MAX_STARTS)
    require(bits is None or bits in range(1, 17), f"bits must be a whole number from 1 to 16, got {bits}")


def _as_tensor(values: Any) -> Tensor:
    # The copy takes in arrays that are read-only or run backwards.
    return torch.as_tensor(values.copy() if isinstance(values, np.ndarray) else values).detach()


def checked_images(images: Any) -> Tensor:
    images = _as_tensor(images)
    require(images.is_floating_point(), f"images must be floats in [0, 1], got {images.dtype}")
    require(
        images.ndim > 1 and images.numel(),
        f"images must be a batch that is not empty, got {tuple(images.shape)}",
    )
    low, high = images.aminmax()
    require(
        low >= 0 and high <= 1,
        f"images must lie in [0, 1], got {low:g} to {high:g}: normalise inside the model",
    )
    return images.contiguous()


def checked_answers(victim: Victim, images: Tensor, labels: Any) -> tuple[Tensor, Tensor]:
    """The model's logits, and the labels."""
    logits = victim.logits(images)
    require(logits.isfinite().all(), "the model's outputs are not finite numbers")
    return logits, checked_classes("labels", labels, logits)


def checked_classes(name: str, classes: Any, logits: Tensor) -> Tensor:
    """One class per image. A single number stands for all images."""
    count, known = logits.shape
    classes = _as_tensor(classes).to(logits.device)
    require(not classes.is_floating_point(), f"{name} must be whole numbers, got {classes.dtype}")
    require(classes.shape in ((), (count,)), f"{name} must have shape ({count},), got {tuple(classes.shape)}")
    low, high = classes.long().aminmax()
    require(
        low >= 0 and high < known,
        f"{name} must lie in 0..{known - 1}, the model's classes, got {low}..{high}",
    )
    return classes.long().expand(count)


def checked_eps(eps: Any, images: Tensor) -> Tensor | None:
    """One radius per image. A single number stands for all images."""
    if eps is None:
        return None
    require(not isinstance(eps, str), f"eps must be a number, got {eps!r}")
    radii = torch.as_tensor(eps).to(images)
    require(radii.shape in ((), (len(images),)), f"eps must be one number or {len(images)}, got {tuple(radii.shape)}")
    require(((radii > 0) & radii.isfinite()).all(), f"eps must be positive and finite, got {float(radii.min()):g}")
    return radii.expand(len(images))


def checked_mask(mask: Any, images: Tensor) -> Tensor:
    """True where a pixel may change."""
    mask = _as_tensor(True if mask is None else mask).to(images.device)
    require(((mask == 0) | (mask == 1)).all(), "mask must hold only true and false, or 1 and 0")
    try:
        return mask.bool().expand_as(images)
    except RuntimeError:
        raise InputError(f"mask of shape {tuple(mask.shape)} does not fit images of {tuple(images.shape)}") from None


def require_attackable(victim: Victim, method: Method, images: Tensor) -> None:
    require(
        victim.network.centres is not None or not method.needs_tropical_top,
        f"gd={method.name} needs a model that ends in a tropical layer",
    )
    require(
        not method.needs_gradients or victim.has_gradients(images),
        "the model's gradient is zero everywhere tried, so no gradient attack can judge it: use audit",
    )
