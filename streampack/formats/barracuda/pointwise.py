"""Activations, arithmetic, logic and sampling. Barracuda has integers and booleans as floats."""

from functools import partial, reduce
from math import inf

import numpy as np

from streampack.formats.barracuda.net import LARGEST, Net, Node, lowers
from streampack.formats.barracuda.schema import slotted
from streampack.graph.building.shortcuts import keeps_values
from streampack.graph.building.wires import UnsupportedError
from streampack.graph.lowering.casting import check_rounding
from streampack.graph.lowering.moving import operands, scalar
from streampack.graph.lowering.net import Edge, Placed, plain, shape_of

_PLAIN = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sin
    Sinh Sqrt Tan Tanh
"""
# For each activation: the ONNX attributes that fill the layer's fields alpha and beta, with their defaults.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in _PLAIN.split()},
    "Elu": {"alpha": 1},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
}
_LAYERS = {
    **{name: name for name in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Greater", "Less", "Equal")},
    **{name: f"Logical{name}" for name in ("And", "Or", "Xor")},
    "GreaterOrEqual": "GreaterEqual",
    "LessOrEqual": "LessEqual",
    "Sum": "Add",
}


def _each(node: Node, name: str, **arguments: float) -> Placed:
    x = node.net.placed(node.x)
    return x._replace(edge=node.net.activation(name, x.edge, **arguments))


@lowers(_ACTIVATIONS)
def activation(node: Node) -> Placed:
    numbers = (node.attribute(*pair) for pair in _ACTIVATIONS[node.op].items())
    return _each(node, node.op, **dict(zip(("alpha", "beta"), numbers, strict=False)))


@lowers("Clip")
def clip(node: Node) -> Placed:
    bounds = node.setting("min", 1, -inf), node.setting("max", 2, inf)
    low, high = (float(np.clip(np.ravel(bound)[0], -LARGEST, LARGEST)) for bound in bounds)
    return (
        _each(node, "Relu6")
        if (low, high) == (0, 6)
        else _each(node, "Clip", alpha=min(low, high), beta=high)
    )


@lowers("HardSwish Softplus Softsign Not Sign")
def formula(node: Node) -> Placed:
    net, x = node.net, node.net.placed(node.x)
    x.edge.is_shared, edge = True, x.edge
    if node.op == "HardSwish":
        return x._replace(
            edge=net.pointwise("Mul", edge, net.activation("HardSigmoid", edge, alpha=1 / 6, beta=0.5))
        )
    if node.op == "Softsign":
        return x._replace(
            edge=net.pointwise(
                "Div", edge, net.pointwise("Add", net.activation("Abs", edge), net.number(1, edge))
            )
        )
    if node.op == "Softplus":  # Barracuda's Softplus overflows above 88
        tail = net.activation("Softplus", net.activation("Neg", net.activation("Abs", edge)))
        return x._replace(edge=net.pointwise("Add", net.activation("Relu", edge), tail))
    return x._replace(edge=net.pointwise("LogicalNot" if node.op == "Not" else "Sign", edge))


def truncated(net: Net, x: Edge) -> Edge:
    return net.pointwise("Mul", net.pointwise("Sign", x), net.activation("Floor", net.activation("Abs", x)))


@lowers(_LAYERS)
def binary(node: Node) -> Placed:
    net = node.net
    if node.attribute("axis") is not None:
        raise UnsupportedError("it broadcasts as before opset 7")
    edges, order = operands(node)
    result = reduce(partial(net.pointwise, _LAYERS[node.op]), edges)
    is_whole = node.op in ("Div", "Pow") and not node.result.dtype.is_float
    return Placed(truncated(net, result) if is_whole else result, shape_of(node.result, order), order)


@lowers("Mod")
def remainder(node: Node) -> Placed:
    """Compute Mod from a quotient. That is only exact for integers, or if the divisor is a power of two."""
    net, ((x, divisor), order), numbers = node.net, operands(node), node.inputs[1].array
    if node.result.dtype.is_float and (
        numbers is None or (abs(np.frexp(numbers.astype(float))[0]) != 0.5).any()
    ):
        raise UnsupportedError("Barracuda has no remainder, and only one by a power of two can be made exact")
    quotient = net.pointwise("Div", x, divisor)
    whole = truncated(net, quotient) if node.attribute("fmod") else net.activation("Floor", quotient)
    result = net.pointwise("Sub", x, net.pointwise("Mul", whole, divisor))
    return Placed(result, shape_of(node.result, order), order)


@lowers("IsNaN")
def is_nan(node: Node) -> Placed:
    net, x = node.net, node.net.placed(node.x)
    return x._replace(edge=net.pointwise("LogicalNot", net.pointwise("Equal", x.edge, x.edge)))


@lowers("IsInf")
def is_infinite(node: Node) -> Placed:
    net, x = node.net, node.net.placed(node.x)
    signs = {
        (True, True): "Abs",
        (True, False): "None",
        (False, True): "Neg",
    }.get((bool(node.attribute("detect_positive", 1)), bool(node.attribute("detect_negative", 1))))
    if signs is None:
        return x._replace(edge=net.pointwise("Less", x.edge, x.edge))
    return x._replace(
        edge=net.pointwise("Greater", net.activation(signs, x.edge), net.number(LARGEST, x.edge))
    )


def selected(net: Net, condition: Edge, first: Edge, second: Edge) -> Edge:
    # If the two choices have one shape, the faster worker does not broadcast the condition.
    if (condition.shape or (1,)) != (first.shape or (1,)) == (second.shape or (1,)):
        condition = net.pointwise("LogicalOr", condition, net.pointwise("Less", first, first))
    return net.pointwise("Where", condition, first, second)


@lowers("Where")
def where(node: Node) -> Placed:
    edges, order = operands(node)
    return Placed(selected(node.net, *edges), shape_of(node.result, order), order)


@lowers("LeakyRelu PRelu")
def parametric_relu(node: Node) -> Placed:
    """Use LeakyRelu for one slope of at most 1, which is all that it takes, and otherwise a formula.

    Barracuda's PRelu is avoided, because its faster worker fails on it.
    """
    slope = scalar(node.inputs[1], node) if node.inputs[1:] else node.attribute("alpha", 0.01)
    if slope is not None and slope <= 1:
        return _each(node, "LeakyRelu", alpha=slope)
    net, ((x, *given), order) = node.net, operands(node)
    x.is_shared, slopes = True, given[0] if given else net.number(node.attribute("alpha"), x)
    below = net.pointwise("Mul", net.activation("Clip", x, alpha=-LARGEST, beta=0), slopes)
    return Placed(net.pointwise("Add", net.activation("Relu", x), below), shape_of(node.result, order), order)


@lowers("Cast")
def cast(node: Node) -> Placed:
    net, x, old, new = node.net, node.net.placed(node.x), node.x.dtype, node.result.dtype
    if new.name == "bool":
        return x._replace(edge=net.pointwise("LogicalNot", net.pointwise("LogicalNot", x.edge)))
    check_rounding(node)
    if new.bits < 16 and old.name != "bool" and not keeps_values(old, new):
        raise UnsupportedError(f"Barracuda has integers as floats, and so cannot narrow them to {new.name}")
    return x._replace(edge=truncated(net, x.edge)) if old.is_float and not new.is_float else x


def _seed(node: Node) -> list[int]:
    return [int(node.attribute("seed", 0)) % 2**31]


@lowers("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def random(node: Node) -> Placed:
    net, kind, shape = node.net, node.op.removesuffix("Like"), shape_of(node.result)
    offset = node.attribute("mean" if kind == "RandomNormal" else "low", 0)
    scale = node.attribute("scale", 1) if kind == "RandomNormal" else node.attribute("high", 1) - offset
    fields = {"alpha": scale, "beta": offset, "pad": _seed(node)}
    if node.inputs and not node.x.is_constant:
        x = net.placed(node.x)
        return x._replace(edge=net.op(kind, [x.edge], x.edge.shape, **fields))
    return plain(net.op(kind, [], shape, pool=slotted(shape), **fields))


@lowers("Multinomial")
def sample(node: Node) -> Placed:
    shape = shape_of(node.result)
    return plain(node.net.op("Multinomial", [node.net.edge(node.x)], shape, pool=shape[1:], pad=_seed(node)))
