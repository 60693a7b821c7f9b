"""Read which neurons feed each layer of a model, or refuse it with the layer named."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from tropbench.errors import InputError, first_line, require
from tropbench.models import Classifier
from tropbench.models.graph import NORMS, unreadable
from tropbench.models.inference import frozen_copy
from tropbench.topology.layers import READERS, Call, summands

# What changes each neuron on its own is a part of that neuron's activation function.
_NEURONWISE = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("tanh", "hardtanh", "sigmoid", "hardsigmoid", "hardswish", "softsign", "clamp", "clip", "abs"),
    *("add", "sub", "mul", "div", "truediv", "neg", "dropout", "dropout1d", "dropout2d", "alpha_dropout"),
    *("clone", "contiguous", "float", "to"),
    *(norm.__name__ for norm in NORMS),
}
_RESHAPES = {"flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze"}
_SUMS, _CONCATENATIONS = {"add", "sub"}, {"cat", "concat", "concatenate"}
_AFTER_THE_LOGITS = {"softmax", "log_softmax"}


@dataclass(frozen=True)
class Link:
    """A layer that has edges, as it was called on the probe."""

    name: str
    operation: str
    call: Call
    vertices: Tensor
    """The neuron behind each value of its input, flattened."""


class Wiring:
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
        inputs = []
        for node, link in inspector.links.items():
            with self._module.graph.inserting_before(node):
                is_sum = link.operation in _SUMS
                inputs.append(self._module.graph.call_function(summands, node.args) if is_sum else node.args[0])
        output.args = ((inputs, output.args[0]),)
        self._module.recompile()

    def __call__(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """What enters each layer, and the logits."""
        return self._module(images.clone())


class _Inspector(fx.Interpreter):
    """Runs the probe, and follows the neurons. They are numbered layer by layer, from the pixels on."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.links: dict[fx.Node, Link] = {}
        self.vertices: dict[fx.Node, Tensor] = {}
        """For each value that depends on the image, its neurons, in the shape of a batch of one."""
        self.count = 0
        self.closing: str | None = None

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        fed_by = [node for node in n.all_input_nodes if node in self.vertices]
        is_size = n.meta["operation"] in ("size", "dim", "getattr") and not isinstance(value, Tensor)
        if n.op == "placeholder":
            self.vertices[n] = self._numbered(value)
        elif n.op == "output":
            last = [link.call.output[0].numel() for link in self.links.values()][-1:] or [self.count]
            if any(
                not self.vertices[each].flatten().equal(torch.arange(self.count - last[0], self.count))
                for each in fed_by
            ):
                raise unreadable(n.meta["layer"], "its logits must be the neurons of its last layer")
        elif fed_by and not is_size:
            self.vertices[n] = self._inspect(n, fed_by, value)
        return value

    def _numbered(self, value: Tensor) -> Tensor:
        self.count += value[0].numel()
        return torch.arange(self.count - value[0].numel(), self.count).view_as(value[:1])

    def _inspect(self, node: fx.Node, fed_by: list[fx.Node], value: Any) -> Tensor:
        name, operation = node.meta["layer"], node.meta["operation"]
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        target: Any = self.fetch_attr(str(node.target)) if node.op == "call_module" else node.target
        if _mixes_images_or_is_random(target, kwargs):
            raise unreadable(name, f"its {operation} stays in training mode")
        if isinstance(target, nn.Module) and not torch.equal(target.forward(*args, **kwargs), value):
            raise unreadable(name, "a hook changes what it does")
        first, *others = (self.vertices[source] for source in fed_by)
        if operation in _AFTER_THE_LOGITS:
            self.closing = name
            return first
        if _keeps_neurons(operation, first, others, value):
            return first.view_as(value[:1])
        if operation in _CONCATENATIONS and all(part in self.vertices for part in node.all_input_nodes):
            parts, options = fx.node.map_arg((node.args, node.kwargs), self.vertices.__getitem__)
            if len(joined := target(*parts, **options)) == 1:
                return joined
        if self.closing:
            raise unreadable(self.closing, "a softmax can only follow the last layer")
        if operation in _SUMS and list(node.args) == fed_by and not kwargs:
            call, vertices = Call(operation, summands(*args), (), {}, value), summands(first, *others)
        elif operation in READERS.keys() - _SUMS and fed_by == list(node.args[:1]) and isinstance(value, Tensor):
            call, vertices = Call(target, args[0].clone(), args[1:], kwargs, value), first
        else:
            raise unreadable(name, f"no edges are defined for its {operation}")
        self.links[node] = Link(name, operation, call, vertices.flatten())
        return self._numbered(value)


def _mixes_images_or_is_random(target: Any, kwargs: dict[str, Any]) -> bool:
    return target.running_mean is None if isinstance(target, NORMS) else bool(kwargs.get("training"))


def _keeps_neurons(operation: str, first: Tensor, others: list[Tensor], output: Any) -> bool:
    if operation in _RESHAPES:
        return output[0].numel() == first.numel()
    return operation in _NEURONWISE and output[:1].shape == first.shape and all(map(first.equal, others))
