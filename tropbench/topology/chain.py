"""Read a model as a chain of layers, or refuse it with the layer named."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from tropbench.errors import InputError, first_line, require
from tropbench.topology.layers import READERS, TOPS, Call

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
# What changes each neuron on its own is a part of that neuron's activation function.
_NEURONWISE = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("tanh", "hardtanh", "sigmoid", "hardsigmoid", "hardswish", "softsign", "clamp", "clip", "abs"),
    *("add", "sub", "mul", "div", "truediv", "neg", "dropout", "dropout1d", "dropout2d", "alpha_dropout"),
    *("clone", "contiguous", "float", "to"),
    *(norm.__name__ for norm in _NORMS),
}
_RESHAPES = {"flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze"}
_AFTER_THE_LOGITS = {"softmax", "log_softmax"}


@dataclass(frozen=True)
class Link:
    """A layer that has edges, as it was called on the probe."""

    name: str
    operation: str
    call: Call


class Chain:
    """A private copy of a model, in evaluation mode on the CPU, that shows what enters each layer."""

    def __init__(self, model: nn.Module, probe: Tensor) -> None:
        tracer = _Tracer()
        try:
            model = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
            root = nn.Sequential(model)
            self._module = fx.GraphModule(root, tracer.trace(root))
        except Exception as error:  # A user's forward can raise anything at a symbolic input.
            raise refusal(_name(tracer.module_stack, model), first_line(error)) from error
        try:
            model(probe.clone())
        except Exception as error:
            shape = tuple(probe.shape[1:])
            raise InputError(f"the model does not take images of shape {shape}: {first_line(error)}") from error
        inspector = _Inspector(self._module, model)
        logits = inspector.run(probe.clone())
        require(inspector.links, f"{type(model).__name__} has no convolution, pooling, dense or tropical layer")
        is_batch_of_rows = isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1
        require(is_batch_of_rows, "the model must return one row of at least 2 logits for each image")
        self.links = list(inspector.links.values())
        output = self._module.graph.output_node()
        output.args = (([node.args[0] for node in inspector.links], output.args[0]),)
        self._module.recompile()

    def __call__(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """What enters each layer, and the logits."""
        return self._module(images.clone())


def refusal(layer: str, reason: str) -> InputError:
    return InputError(f"cannot read the graph of {layer}: {reason}")


class _Tracer(fx.Tracer):
    """Traces down to functions, so that subclasses, hooks and functional calls are read by what they do."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) in (*TOPS, *_NORMS) and not (m._forward_hooks or m._forward_pre_hooks)


class _Inspector(fx.Interpreter):
    """Runs the probe, and checks that each step works on the neurons of the latest layer alone."""

    def __init__(self, module: fx.GraphModule, model: nn.Module) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.model = model
        self.links: dict[fx.Node, Link] = {}
        self.depths: dict[fx.Node, int] = {}
        """For each value that depends on the image, the number of layers behind it."""
        self.closing: str | None = None

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n.op == "placeholder":
            self.depths[n] = 0
        elif fed_by := [node for node in n.all_input_nodes if node in self.depths]:
            self._inspect(n, fed_by, value)
        return value

    def _inspect(self, node: fx.Node, fed_by: list[fx.Node], value: Any) -> None:
        name = _name(node.meta.get("nn_module_stack", {}), self.model)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        target = self.fetch_attr(str(node.target)) if node.op == "call_module" else node.target
        operation = _operation(target)
        if operation in ("size", "dim", "getattr") and not isinstance(value, Tensor):
            return
        if any(self.depths[source] != len(self.links) for source in fed_by):
            raise refusal(name, "it skips or branches around a layer, and only a chain can be read")
        if node.op == "output":
            return
        if _mixes_images_or_is_random(target, kwargs):
            raise refusal(name, f"its {operation} stays in training mode")
        inputs = [self.env[source] for source in fed_by]
        if operation in READERS and fed_by == list(node.args[:1]) and isinstance(value, Tensor):
            if self.closing:
                raise refusal(self.closing, "a softmax can only follow the last layer")
            self.links[node] = Link(name, operation, Call(target, args[0], args[1:], kwargs, value))
        elif operation in _AFTER_THE_LOGITS:
            self.closing = name
        elif not _keeps_neurons(operation, inputs, value):
            raise refusal(name, f"no edges are defined for its {operation}")
        self.depths[node] = len(self.links)


def _operation(target: Any) -> str:
    if isinstance(target, nn.Module):
        return type(target).__name__
    return getattr(target, "__name__", str(target)).strip("_")


def _mixes_images_or_is_random(target: Any, kwargs: dict[str, Any]) -> bool:
    return target.running_mean is None if isinstance(target, _NORMS) else bool(kwargs.get("training"))


def _keeps_neurons(operation: str, inputs: list[Tensor], output: Any) -> bool:
    if operation in _RESHAPES:
        return output.numel() == inputs[0].numel() and len(output) == len(inputs[0])
    return operation in _NEURONWISE and all(tensor.shape == output.shape for tensor in inputs)


def _name(module_stack: dict[str, tuple[str, Any]], model: nn.Module) -> str:
    path, kind = next(reversed(module_stack.values()), ("", type(model)))
    # The first part of the path is the wrapper that lets the model's own hooks be traced.
    path = path.partition(".")[2]
    return f"layer {path} ({kind.__name__})" if path else type(model).__name__
