"""Products, reductions, Softmax and the LSTM."""

from math import prod

import numpy as np

from streampack.formats.barracuda.images import bias_of
from streampack.formats.barracuda.net import LARGEST, Net, Node, lowers, slot
from streampack.formats.barracuda.pointwise import truncated
from streampack.graph.building.wires import UnsupportedError, Wire
from streampack.graph.lowering.moving import with_shape
from streampack.graph.lowering.net import Edge, Placed, plain, shape_of
from streampack.graph.lowering.windows import rows_of

_REDUCTIONS = {
    **{
        name: name
        for name in ("ArgMax", "ArgMin", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
    },
    "GlobalAveragePool": "ReduceMean",
    "GlobalMaxPool": "ReduceMax",
    "ReduceL2": "ReduceSum",
}
_GLOBAL_POOLS = {"ReduceMean": "GlobalAvgPool2D", "ReduceMax": "GlobalMaxPool2D"}
_EXTREMES = {"ReduceMax": ("GreaterEqual", -LARGEST), "ReduceMin": ("LessEqual", LARGEST)}
_GATES = 4


@lowers("Gemm MatMul")
def product(node: Node) -> Placed:
    net, (left, right), shape, given = node.net, node.inputs[:2], shape_of(node.result), node.input(2)
    turns = [(1, 0) if node.attribute(f"trans{side}") else None for side in "AB"]
    factor, share = node.attribute("alpha", 1), node.attribute("beta", 1)
    if len(shape_of(right)) > 2:
        return _batched(node, left, right)
    *rows, depth = shape_of(left, turns[0])
    x, matrix = net.edge(left, turns[0], (prod(rows), depth)), net.edge(right, turns[1])
    is_bias = (
        given
        and given.is_constant
        and shape_of(given) in (shape[-1:], (1, shape[-1]))
        and factor == share == 1
    )
    if matrix.weight:
        result = net.op(
            "Dense", [x, matrix, bias_of(net, given if is_bias else None, shape[-1])], (prod(rows), shape[-1])
        )
    else:
        result = net.op("MatMul", [x, matrix], (prod(rows), shape[-1]), pool=[2, 2])
    result = _times(net, result, factor)
    if given and not (is_bias and matrix.weight):
        result = net.pointwise(
            "Add", result, _times(net, net.edge(given, None, (1, 1, *shape_of(given))[-2:]), share)
        )
    return Placed(result, shape, tuple(range(len(shape))))


def _times(net: Net, x: Edge, factor: float) -> Edge:
    return x if factor == 1 else net.pointwise("Mul", x, net.number(factor, x))


def _batched(node: Node, *operands: Wire) -> Placed:
    """Barracuda holds a stack of matrices with each one transposed."""
    net, (*batch, rows, columns), edges = node.net, shape_of(node.result), []
    for wire in operands:
        *own, height, width = shape_of(wire)
        if prod(own) not in (1, prod(batch)):
            raise UnsupportedError("Barracuda cannot broadcast its batches")
        edges.append(net.edge(wire, (*range(len(own)), len(own) + 1, len(own)), (prod(own), width, height)))
    result = net.op("MatMul", edges, (prod(batch), columns, rows), pool=[3, 3])
    return Placed(result, (*batch, columns, rows), (*range(len(batch)), len(batch) + 1, len(batch)))


def _reduced(net: Net, kind: str, x: Edge, axes: list[int]) -> Edge:
    if len(x.shape) == 4 and axes == [1, 2] and kind in _GLOBAL_POOLS:
        return net.op(_GLOBAL_POOLS[kind], [x], (x.shape[0], 1, 1, x.shape[3]))
    for axis in axes:
        x = net.op(kind, [x], (*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis=slot(x, axis))
    return x


@lowers(_REDUCTIONS)
def reduce(node: Node) -> Placed:
    net, x, kind = node.net, node.net.placed(node.x), _REDUCTIONS[node.op]
    given = range(2, node.rank) if node.op.startswith("Global") else node.setting("axes", 1)
    if node.op.startswith("Arg"):
        given = [node.attribute("axis", 0)]
    if node.attribute("select_last_index"):
        raise UnsupportedError("among equal values, Barracuda only selects the first")
    if node.rank == 0 or (not given and node.attribute("noop_with_empty_axes")):
        return x._replace(edge=net.activation("Abs", x.edge)) if node.op == "ReduceL2" else x
    axes, edge = sorted({x.axis(axis) for axis in given or range(node.rank)}), net.reshaped(x.edge, x.shape)
    edge = net.pointwise("Mul", edge, edge) if node.op == "ReduceL2" else edge
    whole, edge = edge, _reduced(net, kind, edge, axes)
    if net.tests_for_infinity and kind in _EXTREMES:
        # Barracuda starts a maximum or minimum at the last finite float, and so returns that instead of an
        # infinity. Where no value reaches the start, dividing by 0 restores the infinity.
        comparison, start = _EXTREMES[kind]
        reaches = net.pointwise(comparison, whole, net.number(start, whole))
        edge = net.pointwise("Div", edge, _reduced(net, "ReduceMax", reaches, axes))
    edge = net.activation("Sqrt", edge) if node.op == "ReduceL2" else edge
    if node.op in ("ReduceL2", "ReduceMean") and not node.result.dtype.is_float:
        edge = truncated(net, edge)
    return with_shape(net, None, Placed(edge, edge.shape[: node.rank], x.order), shape_of(node.result))


@lowers("Softmax LogSoftmax")
def softmax(node: Node) -> Placed:
    net, x, sizes = node.net, node.net.placed(node.x), shape_of(node.x)
    axis = range(node.rank)[node.attribute("axis", -1 if node.step.opset >= 13 else 1)]
    if node.step.opset < 13 and prod(sizes[axis:]) != sizes[axis]:  # the old op flattens all later axes
        edge = net.edge(node.x, None, (prod(sizes[:axis]), prod(sizes[axis:])))
        return Placed(net.activation(node.op, edge, axis=slot(edge, 1)), sizes, tuple(range(node.rank)))
    edge = net.reshaped(x.edge, x.shape)
    return plain(net.activation(node.op, edge, axis=slot(edge, x.axis(axis))), x.order)


@lowers("LSTM")
def long_short_term(node: Node) -> list[Placed]:
    net, (steps, batch, _), size = node.net, shape_of(node.x), node.attribute("hidden_size")
    extras = {
        "a reverse direction": node.attribute("direction", "forward") != "forward",
        "other activations": node.attribute("activations") not in (None, [b"Sigmoid", b"Tanh", b"Tanh"]),
        "sequence lengths": node.input(4),
        "peepholes": node.input(7),
        **{f"the attribute {name}": node.attribute(name) for name in ("clip", "input_forget", "layout")},
    }
    if lacking := [what for what, is_there in extras.items() if is_there]:
        raise UnsupportedError(f"Barracuda has no LSTM with {lacking[0]}")
    matrices = [part for index in (1, 2) for part in _gates(net, node.input(index), _GATES, size)]
    given = node.input(3) or net.build.constant(np.zeros((1, 2 * _GATES * size)), node.x.dtype)
    datasets = [net.weight(part, (1, 0)) for part in matrices]
    datasets += [net.weight(part, None, (1, size)) for part in _gates(net, given, 2 * _GATES, size)]
    # The worker finds a memory by its name within the name of the state's layer, and then frees that layer.
    names, states = [f"lstm{len(net.memories) // 2}_wm_{kind}" for kind in "hc"], []
    for name, wire in zip(names, (node.input(5), node.input(6)), strict=True):
        start = net.edge(wire, None, (batch, size)) if wire else net.numbers("zeros", np.zeros((1, size)))
        # A worker drops identity layers when it is created, and the LSTM would then not set its memories. So
        # if the final states are read, the initial ones pass through a Clip that changes nothing.
        is_read = len(node.step.outputs) > 1
        states.append(
            net.activation("Clip", start, alpha=-LARGEST, beta=LARGEST)
            if is_read
            else net.activation("None", start)
        )
        states[-1].name = f"{name}_start"
    result = net.op(
        "LSTM", [net.edge(node.x, (0, 2, 1)), *states, *datasets], (steps, batch, size, 1), pool=[size]
    )
    results = [plain(result, (0, 2, 3, 1))]
    for name in names:
        memory = Edge(name, (batch, size), result.maker)
        net.memories.append((memory, last := net.activation("None", memory)))
        last.name = f"{name}_last"
        results.append(Placed(last, (1, batch, size), (0, 1, 2)))
    return results


def _gates(net: Net, wire: Wire | None, count: int, size: int) -> list[Wire]:
    if (wire := net.constant(wire)) is None:
        raise UnsupportedError("its weights must be constant")
    stacked = net.constant_reshaped(wire, shape_of(wire)[1:])
    return [rows_of(net, stacked, gate * size, (gate + 1) * size) for gate in range(count)]
