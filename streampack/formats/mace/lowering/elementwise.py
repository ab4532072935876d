"""Activations and arithmetic."""

from math import e, inf, prod
from typing import Any

import numpy as np

from streampack.formats.mace.lowering.net import (
    ABS,
    CLIP,
    DIV,
    FLOOR_DIV,
    MAX,
    MIN,
    NEG,
    POW,
    PROD,
    SUB,
    SUM,
    Net,
    Node,
    lowers,
)
from streampack.graph.building import weights
from streampack.graph.building.builder import weight
from streampack.graph.building.rewriting import numbers_of
from streampack.graph.building.wires import Array, UnsupportedError
from streampack.graph.lowering.casting import check_rounding
from streampack.graph.lowering.moving import as_any_image, operands, scalar
from streampack.graph.lowering.net import INT32, Edge, Op, Placed, plain, shape_of

_BINARY = {"Add": SUM, "Sub": SUB, "Mul": PROD, "Div": DIV, "Min": MIN, "Max": MAX, "Pow": POW, "Sum": SUM}
_UNARY: dict[str, dict[str, Any]] = {
    "Abs": {"type": ABS},
    "Exp": {"type": POW, "scalar_input": e, "scalar_input_index": 0},
    "Floor": {"type": FLOOR_DIV, "scalar_input": 1.0},
    "Neg": {"type": NEG},
    "Reciprocal": {"type": DIV, "scalar_input": 1.0, "scalar_input_index": 0},
    "Sqrt": {"type": POW, "scalar_input": 0.5},
}
_ACTIVATIONS = {"Elu": 1.0, "LeakyRelu": 0.01, "Sigmoid": None, "Tanh": None}
_TAKE_ACTIVATIONS = ("BatchNorm", "Conv2D", "Deconv2D", "DepthwiseConv2d", "FullyConnected")
_LARGEST = float(np.finfo(np.float32).max)


def _each(net: Net, kind: str, x: Placed, **arguments: Any) -> Placed:
    """Add an elementwise op. A pending reshape or transpose of x stays pending."""
    edge = _for_eltwise(net, x.edge) if kind == "Eltwise" else x.edge
    return x._replace(edge=net.neutral_op(kind, [edge], edge.shape, **arguments))


def _for_eltwise(net: Net, edge: Edge) -> Edge:
    """Give an operand four axes on the gpu, whose Eltwise is only known to be right on images."""
    if net.runtime != "gpu":
        return edge
    return net.reshaped(edge, (prod(edge.shape[:-3]), *(1, 1, 1, *edge.shape)[-3:]))


def _with_scalar(net: Net, kind: int, x: Placed, number: float, *, is_first: bool = False) -> Placed:
    return _each(
        net, "Eltwise", x, type=kind, scalar_input=float(number), scalar_input_index=int(not is_first)
    )


def squared(net: Net, x: Placed) -> Placed:
    return x._replace(edge=combined(net, PROD, x.edge, x.edge))


def root(net: Net, x: Placed) -> Placed:
    return _each(net, "Eltwise", x, **_UNARY["Sqrt"])


def copied(net: Net, edge: Edge) -> Edge:
    """Copy an edge into a buffer of its own. On the gpu, only an edge of four axes keeps its shape."""
    if net.runtime == "gpu" and len(edge.shape) != 4:
        return net.picked(net.reshaped(edge, (1, prod(edge.shape))), net.numbers("row", [0], INT32), 0)
    copy = _with_scalar(net, PROD, plain(edge), 1).edge
    net.ops[-1].is_copy = True
    return copy


def _fusing(net: Net, x: Placed) -> Op | None:
    """The op that makes x, if an activation may be fused into it."""
    op = None if x.edge.is_shared else x.edge.maker
    return op if op and (op.bounds or "activation" not in op.arguments) else None


def _fused(net: Net, x: Placed, op: Op, **arguments: Any) -> Placed:
    op.arguments |= arguments
    x.edge.name = net.label
    return x


def clip(net: Net, x: Placed, low: float, high: float, *, is_fake: bool = False) -> Placed:
    low, high = -inf if low <= -_LARGEST else low, inf if high >= _LARGEST else high
    op = _fusing(net, x)
    if op and op.bounds and low < op.bounds[1] and op.bounds[0] < high:
        low, high = max(low, op.bounds[0]), min(high, op.bounds[1])
    is_relu = low == 0 < high
    arguments = {"activation": "RELU"} if high == inf else {"activation": "RELUX", "max_limit": float(high)}
    if op and (
        # In uint8 the output's range does the clipping, for any op that has a range of its own.
        low <= 0 < high
        and (op.type in _TAKE_ACTIVATIONS or is_plain_sum(op) or (op.type, net.runtime) == ("Concat", "cpu"))
        if net.quantizes and op.type != "Activation"
        else is_relu and op.type in (*_TAKE_ACTIVATIONS, "Activation")
    ):
        op.bounds = low, high
        return _fused(net, x, op, **(arguments if is_relu else {}))
    if is_fake and not x.edge.is_shared:
        x.edge.limits = x.edge.limits or (low, high)
    if is_relu and not is_fake:
        result = _each(net, "Activation", x, **arguments)
        net.ops[-1].bounds = low, high
        return result
    if -inf < low < high < inf:
        result = _each(net, "Eltwise", x, type=CLIP, coeff=[float(low), float(high)])
        net.ops[-1].is_fake = is_fake
        return result
    x = _with_scalar(net, MAX, x, low) if low > -inf else x
    return _with_scalar(net, MIN, x, high) if high < inf else x


def is_plain_sum(op: Op) -> bool:
    """Whether the op adds or subtracts two activations of one shape: the cpu's only arithmetic in uint8."""
    are_alike = len(op.inputs) == 2 and all(
        edge.shape == op.output.shape and not (edge.weight or edge.is_integer) for edge in op.inputs
    )
    return op.type == "Eltwise" and op.arguments["type"] in (SUM, SUB) and are_alike


@lowers("Relu Clip")
def clipping(node: Node) -> Placed:
    bounds = (0, inf) if node.op == "Relu" else (node.setting("min", 1, -inf), node.setting("max", 2, inf))
    low, high = (float(np.ravel(bound)[0]) for bound in bounds)
    return clip(node.net, node.net.placed(node.x), low, high, is_fake=bool(node.result.limits))


def _activate(net: Net, x: Placed, **arguments: Any) -> Placed:
    op = _fusing(net, x)
    if op and op.type in _TAKE_ACTIVATIONS and not op.bounds and not net.quantizes:
        return _fused(net, x, op, **arguments)
    return _each(net, "Activation", x, **arguments)


@lowers(_ACTIVATIONS)
def activation(node: Node) -> Placed:
    default = _ACTIVATIONS[node.op]
    more = {"activation_coefficient": float(node.attribute("alpha", default))} if default else {}
    return _activate(node.net, node.net.placed(node.x), activation=node.op.upper(), **more)


@lowers("HardSigmoid HardSwish")
def hard_sigmoid(node: Node) -> Placed:
    net, x = node.net, node.net.placed(node.x)
    alpha, beta = (
        float(node.attribute("alpha", 0.2 if node.op == "HardSigmoid" else 1 / 6)),
        float(node.attribute("beta", 0.5)),
    )
    if net.runtime == "cpu":
        gate = _each(
            net, "Activation", x, activation="HARDSIGMOID", hardsigmoid_alpha=alpha, hardsigmoid_beta=beta
        )
    else:
        gate = clip(net, _with_scalar(net, SUM, _with_scalar(net, PROD, x, alpha), beta), 0, 1)
    if node.op == "HardSigmoid":
        return gate
    both = [gate.edge, net.reshaped(x.edge, gate.edge.shape)]
    return x._replace(edge=net.neutral_op("Eltwise", both, gate.edge.shape, type=PROD))


@lowers(_UNARY)
def unary(node: Node) -> Placed:
    return _each(node.net, "Eltwise", node.net.placed(node.x), **_UNARY[node.op])


def _per_channel(edge: Edge, shape: tuple[int, ...]) -> Array | None:
    is_vector = edge.weight and shape and edge.shape == (1,) * (len(shape) - 1) + shape[-1:]
    return edge.weight.array.ravel() if is_vector and edge.weight and edge.weight.array is not None else None


def scale_and_shift(net: Net, x: Edge, factors: Edge, offsets: Edge) -> Edge:
    if not net.quantizes:
        return net.image_op("BatchNorm", [x, factors, offsets], x.shape)
    inputs = [x, net.reshaped(factors, (1, 1, x.shape[3], 1)), offsets]
    return net.image_op("DepthwiseConv2d", inputs, x.shape, padding=0, strides=(1, 1), dilations=(1, 1))


def _with_vector(net: Net, kind: int, x: Edge, vector: Edge, numbers: Array) -> Edge | None:
    vector, op, is_image = (
        net.reshaped(vector, numbers.shape),
        None if x.is_shared else x.maker,
        len(x.shape) == 4,
    )
    if kind == PROD and is_image:
        return scale_and_shift(net, x, vector, net.numbers("offset", np.zeros_like(numbers)))
    if kind != SUM:
        return None
    takes_bias = op and op.type in _TAKE_ACTIVATIONS and not op.bounds and "activation" not in op.arguments
    if op and takes_bias and all(bias.weight and bias.weight.array is not None for bias in op.inputs[2:]):
        earlier = op.inputs[2].weight.array if op.inputs[2:] and op.inputs[2].weight else None
        op.inputs[2:] = [vector if earlier is None else net.numbers("bias", numbers + earlier)]
        x.name, x.limits = net.label, None
        return x
    if net.quantizes and is_image:
        return scale_and_shift(net, x, net.numbers("scale", np.ones_like(numbers)), vector)
    return net.neutral_op("BiasAdd", [x, vector], x.shape)


@lowers(_BINARY)
def binary(node: Node) -> Placed:
    net, kind = node.net, _BINARY[node.op]
    if len(node.inputs) == 1:
        return net.placed(node.x)
    if node.attribute("axis") is not None:
        raise UnsupportedError("it broadcasts as before opset 7")
    for index, wire in enumerate(node.inputs if len(node.inputs) == 2 else ()):
        if (number := scalar(wire, node)) is not None and node.inputs[1 - index] is not wire:
            x = net.placed(node.inputs[1 - index])
            if kind in (MIN, MAX):
                return clip(net, x, *((-inf, number) if kind == MIN else (number, inf)))
            return _with_scalar(net, kind, x, number, is_first=index == 0)
    (result, *others), order = operands(node)
    shape = shape_of(node.result, order)
    if (
        kind == SUM
        and others[1:]
        and not net.quantizes
        and all(edge.shape == shape and not edge.weight for edge in (result, *others))
    ):
        return plain(net.neutral_op("AddN", [result, *others], shape), order)
    for other in others:
        result = combined(net, kind, result, other)
    return Placed(result, shape, order)


def combined(net: Net, kind: int, first: Edge, second: Edge) -> Edge:
    shape = np.broadcast_shapes(*(edge.shape for edge in (first, second)))
    for x, vector in ((first, second), (second, first)):
        numbers = _per_channel(vector, shape) if x.shape == shape else None
        if numbers is not None and (result := _with_vector(net, kind, x, vector, numbers)):
            return result
    if net.runtime == "gpu" and len(shape) > 4 and first.shape != second.shape:
        raise UnsupportedError("the gpu cannot broadcast its inputs")
    first, second = _for_eltwise(net, first), _for_eltwise(net, second)
    shape = np.broadcast_shapes(first.shape, second.shape)
    if net.runtime == "gpu":
        if (lone := (shape[0], 1, 1, 1)) != shape and {first.shape, second.shape} == {shape, lone}:
            # The gpu would take the one value for a vector of channels.
            column = (shape[0], 1, prod(shape[1:]), 1)
            both = [net.reshaped(edge, column) if edge.shape == shape else edge for edge in (first, second)]
            return net.reshaped(net.neutral_op("Eltwise", both, column, type=kind), shape)
        if shape[0] > 1 and {first.shape, second.shape} == {shape, (1, 1, 1, shape[3])}:
            # The gpu takes a vector of channels for each image, so the batch becomes one tall image.
            tall = (1, shape[0] * shape[1], *shape[2:])
            both = [net.reshaped(edge, tall) if edge.shape == shape else edge for edge in (first, second)]
            return net.reshaped(net.neutral_op("Eltwise", both, tall, type=kind), shape)
        known = {shape, (shape[0], 1, 1, shape[3]), (*shape[:3], 1)}
        if shape not in (first.shape, second.shape) or not known >= {first.shape, second.shape}:
            raise UnsupportedError("the gpu cannot broadcast its inputs")
    # On an image, the runtime takes the larger input's shape for the result's.
    make = net.neutral_op if shape in (first.shape, second.shape) else net.op
    return make("Eltwise", [first, second], shape, type=kind)


@lowers("PRelu")
def parametric_relu(node: Node) -> Placed:
    net = node.net
    if (slope := scalar(node.inputs[1], node)) is not None:
        return _activate(net, net.placed(node.x), activation="LEAKYRELU", activation_coefficient=slope)
    (x, slopes), order = operands(node)
    if len(x.shape) == 4 and not net.quantizes and _per_channel(slopes, x.shape) is not None:
        inputs = [x, net.reshaped(slopes, x.shape[3:])]
        return plain(net.neutral_op("Activation", inputs, x.shape, activation="PRELU"), order)
    above, below = (_with_scalar(net, kind, plain(x), 0).edge for kind in (MAX, MIN))
    return Placed(combined(net, SUM, above, combined(net, PROD, below, slopes)), x.shape, order)


@lowers("BatchNormalization")
def batch_norm(node: Node) -> Placed:
    net, (x, shape, order) = node.net, as_any_image(node)
    return Placed(scale_and_shift(net, x, *map(net.weight, node.inputs[1:])), shape, order)


@lowers("Cast")
def cast(node: Node) -> Placed:
    """Convert a weight, or drop a cast between two floats or between two integers.

    A net has one type of float and one of integer, so no other cast can run.
    """
    net, x, old, new = node.net, node.net.placed(node.x), node.x.dtype, node.result.dtype
    check_rounding(node)
    stored, is_index = x.edge.weight, new.name in ("int32", "int64")
    if stored and stored.tensor and new.is_float and not stored.dtype.is_float:
        tensor = weights.scaled(stored.tensor, 0, np.ones(1))
        assert tensor
        return x._replace(edge=net.weight(weight(tensor, stored.label), None, x.edge.shape))
    if stored and (is_index or new.is_float) and stored.dtype.is_float != new.is_float:
        converted = net.build.constant(numbers_of(stored, f"made {new.name}"), new)
        converted.label = stored.label
        return x._replace(edge=net.weight(converted, None, x.edge.shape))
    if not (is_index or new.is_float) or old.is_float != new.is_float:
        raise UnsupportedError(f"a cast from {old.name} to {new.name} is not lowered")
    return x
