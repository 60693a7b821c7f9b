"""Read a model's graph as a chain of layers, or refuse it with the layer named."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from tropbench.errors import InputError, first_line, require
from tropbench.models import Classifier
from tropbench.models.graph import NORMS, unreadable
from tropbench.models.inference import frozen_copy
from tropbench.topology.layers import READERS, Call

# What changes each neuron on its own is a part of that neuron's activation function.
_NEURONWISE = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("tanh", "hardtanh", "sigmoid", "hardsigmoid", "hardswish", "softsign", "clamp", "clip", "abs"),
    *("add", "sub", "mul", "div", "truediv", "neg", "dropout", "dropout1d", "dropout2d", "alpha_dropout"),
    *("clone", "contiguous", "float", "to"),
    *(norm.__name__ for norm in NORMS),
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
        try:
            classifier = Classifier(frozen_copy(model).cpu().float(), probe)
            classifier.module(probe.clone())
        except InputError:
            raise
        except Exception as error:
            shape = tuple(probe.shape[1:])
            raise InputError(f"the model does not take images of shape {shape}: {first_line(error)}") from error
        self._module = classifier.graph()
        inspector = _Inspector(self._module)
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


class _Inspector(fx.Interpreter):
    """Runs the probe, and checks that each step works on the neurons of the latest layer alone."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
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
        name, operation = node.meta["layer"], node.meta["operation"]
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        target = self.fetch_attr(str(node.target)) if node.op == "call_module" else node.target
        if operation in ("size", "dim", "getattr") and not isinstance(value, Tensor):
            return
        if any(self.depths[source] != len(self.links) for source in fed_by):
            raise unreadable(name, "it skips or branches around a layer, and only a chain can be read")
        if node.op == "output":
            return
        if _mixes_images_or_is_random(target, kwargs):
            raise unreadable(name, f"its {operation} stays in training mode")
        if isinstance(target, nn.Module) and not torch.equal(target.forward(*args, **kwargs), value):
            raise unreadable(name, "a hook changes what it does")
        inputs = [self.env[source] for source in fed_by]
        if operation in READERS and fed_by == list(node.args[:1]) and isinstance(value, Tensor):
            if self.closing:
                raise unreadable(self.closing, "a softmax can only follow the last layer")
            self.links[node] = Link(name, operation, Call(target, args[0], args[1:], kwargs, value))
        elif operation in _AFTER_THE_LOGITS:
            self.closing = name
        elif not _keeps_neurons(operation, inputs, value):
            raise unreadable(name, f"no edges are defined for its {operation}")
        self.depths[node] = len(self.links)


def _mixes_images_or_is_random(target: Any, kwargs: dict[str, Any]) -> bool:
    return target.running_mean is None if isinstance(target, NORMS) else bool(kwargs.get("training"))


def _keeps_neurons(operation: str, inputs: list[Tensor], output: Any) -> bool:
    if operation in _RESHAPES:
        return output.numel() == inputs[0].numel() and len(output) == len(inputs[0])
    return operation in _NEURONWISE and all(tensor.shape == output.shape for tensor in inputs)
