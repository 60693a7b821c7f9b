"""Finding the blocks of a model's graph that have a faster kernel, and putting the kernel in their place."""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from tropbench.errors import InputError
from tropbench.execution import kernels
from tropbench.execution.convolutions import FEW_CHANNELS, channels_last, convolution, matching_gradient
from tropbench.models.graph import arguments, pair, trace
from tropbench.models.inference import seeded

_BLOCKS: dict[tuple[str, ...], Callable[..., Tensor]] = {
    ("conv2d", "tanh", "avg_pool2d"): kernels.conv_tanh_average,
    ("conv2d", "relu", "max_pool2d"): kernels.conv_relu_max,
    ("conv2d", "max_pool2d", "relu"): kernels.conv_relu_max,
}


def with_kernels(model: nn.Module, probe: Tensor, is_frozen: bool = False) -> fx.GraphModule | None:
    """The same function, in the model's present mode. None where nothing fits.

    It shares the model's weights, unless they are frozen.
    """
    # Freeing one large block makes glibc keep its heap, not return it and fault it in again at every pass.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    if not (probe.is_cpu and probe.dtype == torch.float32 and probe.ndim == 4):
        return None
    with suppress(InputError, RuntimeError):
        module = trace(model)
        convolutions = [node for node in module.graph.nodes if _operation(node) == "conv2d"]
        changes = [_freeze(node, module) for node in convolutions if is_frozen]
        changes += [_fuse(node, module) or _reroute(node, module) for node in convolutions]
        if any(changes):
            for node in module.graph.nodes:
                if _operation(node) in ("flatten", "view", "reshape"):
                    _allow_channels_last(node, module)
            module.recompile()
            return module if _agree(model, module, probe) else None
    return None


def _allow_channels_last(node: fx.Node, module: fx.GraphModule) -> None:
    node.target = "reshape" if node.target == "view" else node.target
    if node.args:
        with module.graph.inserting_before(node):
            node.update_arg(0, module.graph.call_function(matching_gradient, node.args[:1]))


def _operation(node: fx.Node) -> str:
    return node.meta.get("operation", "")


def _arguments(node: fx.Node) -> dict[str, Any]:
    return arguments(_operation(node), node.args, node.kwargs)


def _tensor(node: Any, module: fx.GraphModule) -> Tensor | None:
    return attrgetter(node.target)(module) if getattr(node, "op", "") == "get_attr" else None


def _freeze(conv: fx.Node, module: fx.GraphModule) -> bool:
    """Fold in the batch normalisation that follows, and put the channels last."""
    own = _arguments(conv)
    weight, bias = _tensor(own["weight"], module), _tensor(own["bias"], module)
    if weight is None or (bias is None) != (own["bias"] is None):
        return False
    after = next(iter(conv.users)) if len(conv.users) == 1 else conv
    norm: Any = module.get_submodule(str(after.target)) if _operation(after) == nn.BatchNorm2d.__name__ else None
    if norm is not None and norm.running_mean is not None:
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, bias = nn.utils.fuse_conv_bn_weights(weight, bias, *statistics)
        after.replace_all_uses_with(conv)
        module.graph.erase_node(after)
    with module.graph.inserting_before(conv):
        for name, tensor in {"weight": channels_last(weight), "bias": bias}.items():
            if tensor is not None:
                module.register_buffer(f"{conv.name}_{name}", tensor.detach())
                own[name] = module.graph.get_attr(f"{conv.name}_{name}")
    conv.args, conv.kwargs = tuple(own.values()), {}
    return True


def _reroute(node: fx.Node, module: fx.GraphModule) -> bool:
    """A plain convolution of few channels has a quicker way back."""
    own = _arguments(node)
    weight = _tensor(own["weight"], module)
    if weight is None:
        return False
    stride, padding = pair(own["stride"]), pair(own["padding"])
    is_plain = (*pair(own["dilation"]), own["groups"]) == (1, 1, 1) and not isinstance(padding[0], str)
    if fits := is_plain and weight.shape[1] <= FEW_CHANNELS:
        node.target, node.kwargs = convolution, {}
        node.args = own["input"], own["weight"], own["bias"], stride, padding
    return fits


def _fuse(conv: fx.Node, module: fx.GraphModule) -> bool:
    """A plain convolution with odd sides, an activation and a 2x2 pooling, where nothing else reads between them."""
    block = [conv]
    while len(block) < 3 and len(block[-1].users) == 1:
        block += block[-1].users
    kernel = _BLOCKS.get(tuple(map(_operation, block)))
    if not kernel:
        return False
    own, pool = _arguments(conv), _arguments(next(node for node in block if "pool" in _operation(node)))
    weight, padding = own["weight"], pair(own["padding"])
    fits = (
        weight.op == "get_attr"
        and all(side % 2 for side in attrgetter(weight.target)(module).shape[2:])
        and own["bias"] is not None
        and all(isinstance(side, int) for side in padding)
        and (*pair(own["stride"]), *pair(own["dilation"]), own["groups"], *pair(pool.get("dilation", 1))) == (1,) * 7
        and (*pair(pool["kernel_size"]), *pair(pool["stride"] or 2), *pair(pool["padding"])) == (2, 2, 2, 2, 0, 0)
        and not (pool["ceil_mode"] or pool.get("divisor_override"))
    )
    if fits:
        with module.graph.inserting_before(conv):
            fused = module.graph.call_function(kernel, (own["input"], weight, own["bias"], padding))
        block[-1].replace_all_uses_with(fused)
        for node in reversed(block):
            module.graph.erase_node(node)
    return fits


@torch.enable_grad()
def _agree(model: nn.Module, rewritten: nn.Module, probe: Tensor) -> bool:
    """A trace loses hand-written derivatives and `no_grad` blocks, so the gradients are compared too."""
    found = []
    for module in (model, rewritten):
        images = probe.clone().requires_grad_()
        # Batch normalisation in training mode would remember the probe.
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        with seeded(0, probe.device):
            output = torch.func.functional_call(module, buffers, images.clone())
            if not isinstance(output, Tensor):
                return False
            # With the weights as `grad_outputs`, torch would spend half a second importing sympy.
            total = (output * torch.randn(output.shape).to(output)).sum()
            found.append((output.detach(), *torch.autograd.grad(total, images)))
    (usual, usual_slope), (quick, quick_slope) = found
    errors = (quick - usual).norm() / usual.norm(), (quick_slope - usual_slope).norm() / usual_slope.norm()
    return bool(errors[0] < 1e-4 and errors[1] < 0.02)
