"""Strict float32, whatever shortcuts torch or the user has switched on."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_REDUCED = ("tf32", "bf16")


@contextmanager
def strict_float32() -> Iterator[None]:
    """Repeatable, and without autocast, torch.compile and TF32, cuDNN's default. All is put back afterwards."""
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as undo:

        def put(owner: Any, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # An operation shows its backend's setting in place of its own, until that is cleared.
        for backend in (backends, backends.cudnn, backends.mkldnn):
            if backend.fp32_precision in _REDUCED:
                put(backend, "fp32_precision", "none")
        for operation in operations:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # The older switches must agree with the newer, or torch refuses to read them, as it may already.
        with suppress(RuntimeError):
            put(backends.cudnn, "allow_tf32", False)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for operation in operations:
            if operation.fp32_precision in _REDUCED:
                operation.fp32_precision = "ieee"
        undo.enter_context(repeatable())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            undo.enter_context(torch.autocast(device, enabled=False))
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and importing it takes a second.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def repeatable() -> Iterator[None]:
    """cuDNN otherwise adds in any order, and may choose its kernels by the clock."""
    cudnn = torch.backends.cudnn
    usual = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = usual


def rounding_allowance(logits: torch.Tensor) -> torch.Tensor:
    """Per image, more than a well-conditioned model's logits move when the batch size or the kernels change."""
    # The median, since one far lower logit, such as that of a masked class, never decides anything.
    top, middle = logits.amax(1), logits.median(1).values
    return 5e-6 * (top - middle) + 4 * torch.finfo(logits.dtype).eps * top.abs().maximum(middle.abs())
