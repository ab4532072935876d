"""Activations, arithmetic, logic and sampling. Barracuda has integers and booleans as floats."""

from functools import partial, reduce
from math import inf, prod

import numpy as np

from streampack.model.barracuda import slotted
from streampack.passes.building.wires import UnsupportedError
from streampack.targets.barracuda.net import Net, Node, lowers
from streampack.targets.lowering.moving import operands, scalar
from streampack.targets.lowering.net import Edge, Placed, plain, shape_of

_PLAIN = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sin
    Sinh Sqrt Tan Tanh
"""
# Each with its attributes for the fields alpha and beta, and their defaults.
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
_LARGEST = float(np.finfo(np.float32).max)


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
    low, high = (float(np.clip(np.ravel(bound)[0], -_LARGEST, _LARGEST)) for bound in bounds)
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
    if node.op == "Softplus":  # Barracuda's overflows above 88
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


@lowers("Where")
def where(node: Node) -> Placed:
    net, ((condition, first, second), order) = node.net, operands(node)
    if condition.shape != first.shape == second.shape:  # then the faster worker does not broadcast it
        condition = net.pointwise("LogicalOr", condition, net.pointwise("Less", first, first))
    return Placed(net.pointwise("Where", condition, first, second), shape_of(node.result, order), order)


@lowers("LeakyRelu PRelu")
def parametric_relu(node: Node) -> Placed:
    """Not Barracuda's PRelu, on which its faster worker fails. Its LeakyRelu takes no slope above 1."""
    slope = scalar(node.inputs[1], node) if node.inputs[1:] else node.attribute("alpha", 0.01)
    if slope is not None and slope <= 1:
        return _each(node, "LeakyRelu", alpha=slope)
    net, ((x, *given), order) = node.net, operands(node)
    x.is_shared, slopes = True, given[0] if given else net.number(node.attribute("alpha"), x)
    below = net.pointwise("Mul", net.activation("Clip", x, alpha=-_LARGEST, beta=0), slopes)
    return Placed(net.pointwise("Add", net.activation("Relu", x), below), shape_of(node.result, order), order)


@lowers("Cast")
def cast(node: Node) -> Placed:
    net, x, old, new = node.net, node.net.placed(node.x), node.x.dtype, node.result.dtype
    if new.name == "bool":
        return x._replace(edge=net.pointwise("LogicalNot", net.pointwise("LogicalNot", x.edge)))
    if new.bits < 16 and old.name != "bool":
        raise UnsupportedError(f"it narrows to {new.name}")
    return x._replace(edge=truncated(net, x.edge)) if old.is_float and not new.is_float else x


@lowers("OneHot")
def one_hot(node: Node) -> Placed:
    net, shape, (off, on) = node.net, shape_of(node.result), node.setting("values", 2)
    axis = range(len(shape))[node.attribute("axis", -1)]
    indexes = net.wrapped(net.edge(node.x, None, (prod(shape_of(node.x)),)), shape[axis])
    result = net.op(
        "OneHot", [indexes], (*indexes.shape, shape[axis]), pool=[shape[axis]], axis=1, alpha=on, beta=off
    )
    order = (*(other for other in range(len(shape)) if other != axis), axis)
    return Placed(result, shape_of(node.result, order), order)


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
