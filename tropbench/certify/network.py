"""A model's graph as layers that can be bounded, around some images. Any other layer is refused by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from tropbench.certify.layers import Dense, Interval, Layer, Mixing, Reshape, Scale, Sum
from tropbench.certify.leads import Distances, Pieces, Top
from tropbench.certify.relaxations import RELU, SIGMOID, TANH, Activation
from tropbench.certify.windows import Convolution, MaxPool, SumPool
from tropbench.errors import InputError
from tropbench.models import AsymmetricTropicalLayer, Maxout, TropicalLayer
from tropbench.models.graph import arguments, pair
from tropbench.models.inference import as_logits

_SIZES = {"size", "dim", "numel", "shape", "ndim", "dtype", "device"}


@dataclass(frozen=True)
class Network:
    layers: Sequence[Layer]
    """The input first, and each after its sources."""
    top: Top

    @classmethod
    def around(cls, graph: nn.Module, images: Tensor) -> Network:
        """This is one pass of the model, and the bounds are differentiable in its weights."""
        top = _as_top(_Reader(graph).run(Layer((), images)))
        return cls(_in_order(top.sources[0]), top)

    def feature_box(self, radius: Tensor | float) -> Interval:
        """By intervals alone, when each pixel moves by up to `radius` within [0, 1]."""
        boxes = {self.layers[0]: self.pixel_box(radius)}
        for layer in self.layers[1:]:
            boxes[layer] = layer.interval(*(boxes[source] for source in layer.sources))
        return boxes[self.layers[-1]]

    def least_leads(self, radius: Tensor | float, labels: Tensor) -> Tensor:
        """(images,): of each image's class over all others, by intervals alone."""
        leads = self.top.least_leads(self.feature_box(radius), labels)
        return leads.scatter(1, labels[:, None], torch.inf).amin(1)

    def pixel_box(self, radius: Tensor | float) -> Interval:
        images = self.layers[0].centre
        reach = radius.view(-1, *[1] * (images.ndim - 1)) if isinstance(radius, Tensor) else radius
        return Interval.between((images - reach).clamp(min=0), (images + reach).clamp(max=1))


def _in_order(last: Layer) -> list[Layer]:
    """Without recursion, since a network may be deeper than Python's stack."""
    done: dict[Layer, None] = {}
    waiting = [last]
    while waiting:
        if missing := [source for source in waiting[-1].sources if source not in done]:
            waiting += missing
        else:
            done[waiting.pop()] = None
    return list(done)


def _centre(value: Any, seen: list[Layer]) -> Any:
    if isinstance(value, Layer):
        seen.append(value)
        return value.centre
    return value


def _as_top(last: Layer) -> Top:
    if isinstance(last, Top):
        return last
    if isinstance(last, Dense) and len(last.shape) == 1 and last.shape[0] > 1:
        bias = torch.zeros_like(last.weight[:, 0]) if last.bias is None else last.bias
        return Pieces(last.sources, last.centre, last.weight[:, None], bias[:, None])
    logits = as_logits(last.centre, len(last.centre))
    features = Reshape([last], last.centre.reshape(len(logits), -1))
    weight = torch.eye(logits.shape[1]).to(logits)[:, None, -features.shape[0] :]
    return Pieces([features], logits, weight, torch.zeros_like(weight[..., 0]))


class _Unknown(Exception):
    """An operation, or a use of one, that has no bounds."""


class _Reader(fx.Interpreter):
    """Runs the graph. Whatever depends on the pixels comes out as a `Layer`."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__(graph)
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        sources: list[Layer] = []
        plain = fx.node.map_aggregate((args, kwargs), lambda each: _centre(each, sources))
        operation = n.meta["operation"]
        if n.op == "output" or not sources:
            return super().run_node(n)
        if {operation, args[1] if operation == "getattr" else None} & _SIZES:
            return getattr(self, n.op)(n.target, *plain)

        def function(*values: Tensor) -> Tensor:
            given = iter(value.clone() if n.meta["in_place"] else value for value in values)
            own = fx.node.map_aggregate((args, kwargs), lambda each: next(given) if isinstance(each, Layer) else each)
            return getattr(self, n.op)(n.target, *own)

        module = self.fetch_attr(str(n.target)) if n.op == "call_module" else None
        output = function(*(each.centre for each in sources))
        reading = _after_top if any(isinstance(each, Top) for each in sources) else _READINGS.get(operation, _unknown)
        try:
            _need(isinstance(output, Tensor) and output.dtype == sources[0].centre.dtype)
            return reading(_Call(operation, args, kwargs, module, sources, function, output))
        except _Unknown:
            raise InputError(f"there are no bounds for {operation}, as used in {n.meta['layer']}") from None


@dataclass(frozen=True)
class _Call:
    operation: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: Any
    sources: list[Layer]
    function: Callable[..., Tensor]
    """Of the sources' values."""
    output: Tensor

    def named(self) -> dict[str, Any]:
        """For a call in which only the input depends on the pixels."""
        named = arguments(self.operation, self.args, self.kwargs)
        _need(self.sources == [named["input"]])
        return named


def _need(condition: object) -> None:
    if not condition:
        raise _Unknown


def _unknown(call: _Call) -> Layer:
    raise _Unknown


def _after_top(call: _Call) -> Layer:
    """Only what keeps the order of the logits: log_softmax, or one positive factor and one shift for all."""
    top, reading = call.sources[0], _READINGS.get(call.operation)
    _need(call.output.shape == top.centre.shape and len(call.sources) == 1)
    if reading is _log_softmax:
        return reading(call)
    if reading in (_reshape, _dropout):
        return top
    scale = _arithmetic(call) if reading is _arithmetic else None
    if not (
        isinstance(scale, Scale)
        and scale.factor.min() == scale.factor.max() > 0
        and scale.shift.min() == scale.shift.max()
    ):
        raise _Unknown
    factor = scale.factor.max()
    if isinstance(top, Distances):
        return replace(top, centre=call.output, signs=factor * top.signs)
    assert isinstance(top, Pieces)
    return replace(top, centre=call.output, weight=factor * top.weight, bias=factor * top.bias)


def _log_softmax(call: _Call) -> Layer:
    _need(call.output.ndim == 2 and call.named()["dim"] in (1, -1, None))
    return replace(_as_top(call.sources[0]), centre=call.output)


def _top(call: _Call) -> Layer:
    layer, features = call.module, call.sources[0].centre
    _need(features.ndim == 2 and not (layer._forward_hooks or layer._forward_pre_hooks))
    if type(layer) is Maxout:
        weight, bias = (each.unflatten(0, (-1, layer.pieces)) for each in (layer.linear.weight, layer.linear.bias))
        return Pieces(call.sources, call.output, weight, bias)
    if type(layer) is TropicalLayer:
        return Distances(
            call.sources, call.output, layer.weight, 1 - 2 * torch.arange(2, device=features.device).to(features)
        )
    # Less its mean, a weight gives the same asymmetric distances, and the sum of the offsets is that of all classes.
    weight = layer.weight - layer.weight.mean(1, keepdim=True)
    return Distances(call.sources, call.output, weight, features.new_full((1,), -features.shape[1]))


def _dense(call: _Call) -> Layer:
    named = call.named()
    _need(named["weight"].ndim == 2)
    return Dense(call.sources, call.output, named["weight"], named["bias"])


def _convolution(call: _Call) -> Layer:
    named = call.named()
    size, dilation, padding = tuple(named["weight"].shape[2:]), pair(named["dilation"]), named["padding"]
    if isinstance(padding, str):
        padding = [(side - 1) * step // 2 * (padding == "same") for side, step in zip(size, dilation, strict=True)]
    _need(call.output.ndim == 4)
    window = (pair(size), pair(named["stride"]), pair(padding), dilation)
    return Convolution(call.sources, call.output, *window, named["weight"], named["bias"], named["groups"])


def _pooling(call: _Call) -> Layer:
    named, source = call.named(), call.sources[0]
    _need(call.output.ndim == 4)
    if "output_size" in named:
        (height, width), (down, across) = source.shape[1:], call.output.shape[2:]
        if height % down or width % across:
            return _mixing(call) if "avg" in call.operation else _unknown(call)
        named = {"kernel_size": (height // down, width // across), "stride": None, "padding": 0}
    size = pair(named["kernel_size"])
    window = (size, pair(named["stride"] or size), pair(named["padding"]), pair(named.get("dilation", 1)))
    if "max" in call.operation:
        return MaxPool(call.sources, call.output, *window)
    # A sum over the window, and a divisor that may differ at the edges.
    ones = torch.ones_like(source.centre[:1, :1])
    total = SumPool(call.sources, call.output, *window)
    factor = call.function(ones) / total.interval(Interval(ones, ones)).middle
    factor = factor[0, 0, 0, 0] if factor.min() == factor.max() else factor
    return Scale([replace(total, centre=call.output / factor)], call.output, factor, torch.zeros_like(factor))


def _normalisation(call: _Call) -> Layer:
    layer, source = call.module, call.sources[0]
    _need(not (layer._forward_hooks or layer._forward_pre_hooks))
    variance, mean = layer.running_var, layer.running_mean
    if layer.training or mean is None:  # The statistics are those of the original images.
        axes = [0, *range(2, source.centre.ndim)]
        mean = source.centre.mean(axes)
        variance = (source.centre.square().mean(axes) - mean**2).relu()
    factor = (variance + layer.eps).rsqrt() * (1 if layer.weight is None else layer.weight)
    shift = (0 if layer.bias is None else layer.bias) - factor * mean
    return Scale(
        call.sources, call.output, *(each.view(-1, *[1] * (len(source.shape) - 1)) for each in (factor, shift))
    )


def _arithmetic(call: _Call) -> Layer:
    """A sum or a difference of two layers, or any of the four operations with a constant."""
    source, is_product = call.sources[0], call.operation in ("mul", "div", "truediv")
    _need(not call.kwargs and len(call.args) < 3)
    if len(call.sources) == 2:
        first, second = call.sources
        _need(not is_product)
        if call.operation == "sub":
            second = Scale([second], -second.centre, *second.centre.new_tensor([-1, 0]))
        return (
            Sum([first, second], call.output)
            if first.shape == second.shape
            else Mixing([first, second], call.output, torch.add)
        )
    _need(source.shape == call.output.shape[1:] and (call.args[0] is source or "div" not in call.operation))
    zeros = torch.zeros_like(source.centre[:1])
    if is_product:
        return Scale([source], call.output, call.function(zeros + 1), zeros)
    is_negated = call.operation == "neg" or (call.operation == "sub" and call.args[1] is source)
    return Scale([source], call.output, zeros + (-1 if is_negated else 1), call.function(zeros))


def _reshape(call: _Call) -> Layer:
    source = call.sources[0].centre
    _need(call.output.shape[:1] == source.shape[:1] and len(call.sources) == 1)
    return Reshape(call.sources, call.output)


def _dropout(call: _Call) -> Layer:
    """While training, it is left out."""
    return call.sources[0]


def _mixing(call: _Call) -> Layer:
    _need(call.output.shape[:1] == call.sources[0].centre.shape[:1] and "cubic" not in str(call.kwargs.get("mode")))
    return Mixing(call.sources, call.output, call.function)


def _activation(call: _Call) -> Layer:
    return Activation(call.sources, call.output, {"relu": RELU, "tanh": TANH, "sigmoid": SIGMOID}[call.operation])


_READINGS: dict[str, Callable[[_Call], Layer]] = {
    operation: reading
    for reading, operations in {
        _dense: "linear",
        _convolution: "conv2d",
        _normalisation: f"{nn.BatchNorm1d.__name__} {nn.BatchNorm2d.__name__}",
        _pooling: "avg_pool2d max_pool2d adaptive_avg_pool2d adaptive_max_pool2d",
        _activation: "relu tanh sigmoid",
        _arithmetic: "add sub mul div truediv neg",
        _reshape: "flatten unflatten view reshape squeeze unsqueeze contiguous clone float to",
        _dropout: "dropout dropout1d dropout2d",
        _mixing: "cat concat stack getitem pad mean sum permute transpose repeat expand",
        _log_softmax: "log_softmax",
        _top: " ".join(top.__name__ for top in (TropicalLayer, AsymmetricTropicalLayer, Maxout)),
    }.items()
    for operation in operations.split()
}
