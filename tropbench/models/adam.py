"""torch's fused Adam step, without its `Optimizer` class, which imports the compiler and so costs seconds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.moments = [
            {
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
                "step": parameter.new_zeros((), dtype=torch.float32),
            }
            for parameter in parameters
        ]

    def step(self, rate: float) -> None:
        """Follow the gradients, and clear them."""
        rows = [
            (parameter, parameter.grad, own["exp_avg"], own["exp_avg_sq"], own["step"])
            for parameter, own in zip(self.parameters, self.moments, strict=True)
            if parameter.grad is not None
        ]
        parameters, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
        with torch.no_grad():
            adam(
                parameters, gradients, means, squares, [], steps,
                lr=rate, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False, fused=True,
            )  # fmt: skip
        for parameter in parameters:
            parameter.grad = None
