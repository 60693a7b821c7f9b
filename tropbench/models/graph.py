"""A model as one torch.fx graph of functions, skip connections included.

Layers, subclasses, hooks and functional calls are all read by what they do, so `nn.ReLU` and `F.relu` are one node.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from tropbench.errors import InputError, first_line
from tropbench.models.inference import sharing_copy
from tropbench.models.tops import AsymmetricTropicalLayer, Maxout, TropicalLayer

TOPS = (TropicalLayer, AsymmetricTropicalLayer, Maxout)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)

_TRACING = threading.Lock()
_POOLING = {"input": None, "kernel_size": None, "stride": None, "padding": 0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "linear": {"input": None, "weight": None, "bias": None},
    "conv2d": {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "avg_pool2d": _POOLING | {"ceil_mode": False, "count_include_pad": True, "divisor_override": None},
    "max_pool2d": _POOLING | {"dilation": 1, "ceil_mode": False},
    "adaptive_avg_pool2d": {"input": None, "output_size": None},
    "adaptive_max_pool2d": {"input": None, "output_size": None},
    "log_softmax": {"input": None, "dim": None},
}


def trace(model: nn.Module) -> fx.GraphModule:
    """The graph in the model's present mode. Tops and batch normalisations stay whole, and all weights are shared.

    Each node's `meta` has its `operation`, such as "relu" or "conv2d", and the `layer` that it belongs to, in words.
    """
    # Tracing may leave its symbols in a model's attributes, so it gets a copy. The wrapper has its hooks traced.
    tracer, root = _Tracer(), nn.Sequential(sharing_copy(model))
    try:
        with _TRACING:
            module = fx.GraphModule(root, tracer.trace(root))
    except Exception as error:  # A user's forward can raise anything at a symbolic input.
        raise unreadable(_layer_name(tracer.module_stack, model), first_line(error)) from error
    for node in module.graph.nodes:
        target = type(module.get_submodule(node.target)) if node.op == "call_module" else node.target
        name = getattr(target, "__name__", str(target))
        node.meta["operation"] = name.strip("_")
        node.meta["layer"] = _layer_name(node.meta.get("nn_module_stack", {}), model)
        node.meta["in_place"] = node.kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        if node.args and node.meta["in_place"]:
            _redirect_later_uses(node)
    module.recompile()
    return module


def arguments(operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments by name. torch's built-in functions have no signature to ask."""
    defaults = _DEFAULTS[operation]
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def pair(value: Any) -> tuple[Any, Any]:
    """A size or a stride, down and across."""
    return (value[0], value[-1]) if isinstance(value, tuple | list) and value else (value, value)


def unreadable(layer: str, reason: str) -> InputError:
    return InputError(f"cannot read the graph of {layer}: {reason}")


def _redirect_later_uses(node: fx.Node) -> None:
    """What reads a tensor after it was changed in place reads the result of that change."""
    changed = node.args[0]
    if isinstance(changed, fx.Node):
        changed.replace_all_uses_with(node, lambda user: user > node)


class _Tracer(fx.Tracer):
    """fx patches every module of the process while it traces, so calls from other threads are let through."""

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.get_ident()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, TOPS) or type(m) in NORMS

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_traced = threading.get_ident() == self.thread
        return super().call_module(m, forward, args, kwargs) if is_traced else forward(*args, **kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        is_traced = threading.get_ident() == self.thread
        return super().getattr(attr, attr_val, parameter_proxy_cache) if is_traced else attr_val


def _layer_name(module_stack: dict[str, tuple[str, Any]], model: nn.Module) -> str:
    path, kind = next(reversed(module_stack.values()), ("", type(model)))
    path = path.partition(".")[2]
    return f"layer {path} ({kind.__name__})" if path else type(model).__name__
