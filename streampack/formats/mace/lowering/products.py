"""Products, reductions and Softmax."""

from itertools import groupby
from math import prod

import numpy as np

from streampack.formats.mace.lowering.elementwise import combined, root, squared
from streampack.formats.mace.lowering.net import SUB, SUM, Net, Node, lowers
from streampack.formats.mace.lowering.windows import AVERAGE, VALID
from streampack.graph.building.wires import UnsupportedError, Wire
from streampack.graph.lowering.moving import with_shape
from streampack.graph.lowering.net import Edge, Placed, plain, shape_of

MEAN, MINIMUM, MAXIMUM, _PRODUCT, _SUM = range(5)
_REDUCTIONS = {
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), MEAN),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool"), MAXIMUM),
    "ReduceMin": MINIMUM,
    "ReduceProd": _PRODUCT,
    **dict.fromkeys(("ReduceSum", "ReduceL2"), _SUM),
}


def _bias(node: Node, columns: int) -> list[Edge]:
    if (given := node.input(2)) is None:
        return []
    if given.array is None or given.array.size not in (1, columns) or shape_of(given)[:-1] not in ((), (1,)):
        raise UnsupportedError("its bias must be a constant vector")
    beta = node.attribute("beta", 1)
    if beta == 1 and given.array.size == columns:
        return [node.net.weight(given, None, (columns,))]
    return [node.net.numbers("bias", np.broadcast_to(given.array.ravel() * beta, columns))]


@lowers("Gemm MatMul")
def product(node: Node) -> Placed:
    net, (left, right), shape = node.net, node.inputs[:2], shape_of(node.result)
    flip_left, flip_right = (bool(node.attribute(f"trans{side}")) for side in "AB")
    if node.attribute("alpha", 1) != 1:
        raise UnsupportedError("MACE's product has no factor alpha")
    bias, is_matrix = _bias(node, shape[-1]), right.is_constant and len(shape_of(right)) == 2
    if net.quantizes and is_matrix and not flip_left and not left.is_constant:
        return Placed(_as_convolution(node, left, right, bias, flip_right), shape, tuple(range(len(shape))))
    batches = [shape_of(wire)[:-2] for wire in (left, right)]
    if any(batch != shape[:-2] and prod(batch) != 1 for batch in batches):
        raise UnsupportedError("MACE cannot broadcast its batches")
    # The cpu is fastest if the matrix has a row for each output.
    turns = is_matrix and net.runtime == "cpu" and not flip_right
    a, b = (
        net.edge(wire, order, shape_of(wire, order)[0 if batch == shape[:-2] else -2 :])
        for wire, order, batch in zip((left, right), (None, (1, 0) if turns else None), batches, strict=True)
    )
    flags = {"transpose_a": flip_left, "transpose_b": flip_right or turns}
    # With one column the runtime adds the bias wrongly. For TensorFlow, MACE's converter keeps it apart too.
    if not bias or (shape[-1] > 1 and not net.is_tensorflow):
        return plain(net.op("MatMul", [a, b, *bias], shape, **flags))
    return plain(net.op("BiasAdd", [net.op("MatMul", [a, b], shape, **flags), *bias], shape))


def _as_convolution(node: Node, left: Wire, right: Wire, bias: list[Edge], is_flipped: bool) -> Edge:
    """Lower a matrix product to a Conv2D, the only product that takes a bias in uint8.

    A flattened image needs no reshape, because the filter is shaped to cover all of it.
    """
    net, (*rows, depth), columns = node.net, shape_of(left), shape_of(node.result)[-1]
    held = net.values[left].edge.shape
    if len(held) == 4 and held[3] == depth:
        image, kernel = held, (1, 1, depth)
    else:
        image = held if len(held) == 4 and held[0] == prod(rows) else (prod(rows), 1, 1, depth)
        kernel = (image[1], image[2], image[3])
    is_hwio = net.runtime == "dsp"
    filters = net.weight(
        right,
        (1, 0) if is_flipped == is_hwio else None,
        (*kernel, columns) if is_hwio else (columns, *kernel),
    )
    shape = (image[0], image[1] - kernel[0] + 1, image[2] - kernel[1] + 1, columns)
    inputs = [net.edge(left, None, image), filters, *bias]
    return net.image_op("Conv2D", inputs, shape, padding=VALID, strides=(1, 1), dilations=(1, 1))


@lowers(_REDUCTIONS)
def reduce(node: Node) -> Placed:
    x = node.net.placed(node.x)
    return (
        root(node.net, _reduced(node, squared(node.net, x))) if node.op == "ReduceL2" else _reduced(node, x)
    )


def _reduced(node: Node, x: Placed) -> Placed:
    net, kind = node.net, _REDUCTIONS[node.op]
    given = range(2, node.rank) if node.op.startswith("Global") else node.setting("axes", 1)
    if not given and node.attribute("noop_with_empty_axes"):
        return x
    axes = sorted({x.axis(axis) for axis in given or range(node.rank)})
    if all(x.shape[axis] == 1 for axis in axes):
        return with_shape(net, None, x, shape_of(node.result))
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if node.rank > 4:
        edge = _reduced_in_steps(net, kind, x, axes)
        return with_shape(net, None, Placed(edge, kept, x.order), shape_of(node.result))
    # Only the height and width may be dropped: dropping others would leave the rest in the runtime's order.
    drops = node.rank == 4 and axes == [1, 2] and len(shape_of(node.result)) == 2 and not net.quantizes
    shape = (kept[0], kept[3]) if drops else kept
    edge = net.reshaped(x.edge, x.shape)
    if net.in_bf16 and kind == MEAN and node.rank == 4 and axes == [1, 2]:
        # Reduce would add up in bf16, and Pooling does not.
        edge = net.image_op(
            "Pooling", [edge], kept, pooling_type=AVERAGE, padding=VALID, strides=(1, 1), kernels=x.shape[1:3]
        )
    elif net.runtime == "gpu" and node.rank == 4 and 3 in axes and x.shape[3] % 4:
        # The gpu pads the channels to a multiple of four, and would include that padding. Without keepdims,
        # MACE runs the op on the cpu.
        rest = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        edge = net.op("Reduce", [edge], rest or (1,), reduce_type=kind, axis=axes, keepdims=0)
    else:
        edge = net.neutral_op("Reduce", [edge], shape, reduce_type=kind, axis=axes, keepdims=not drops)
    return with_shape(net, None, Placed(edge, kept, x.order), shape_of(node.result))


def _reduced_in_steps(net: Net, kind: int, x: Placed, axes: list[int]) -> Edge:
    """Reduce more than MACE's four axes: each run of neighbouring axes becomes the middle one of three."""
    edge, before, start = x.edge, 1, 0
    for is_reduced, run in groupby(range(len(x.shape)), axes.__contains__):
        stop = start + len(list(run))
        size, after, start = prod(x.shape[start:stop]), prod(x.shape[stop:]), stop
        if not is_reduced:
            before *= size
        elif size > 1:
            inputs = [net.reshaped(edge, (before, size, after))]
            edge = net.op("Reduce", inputs, (before, 1, after), reduce_type=kind, axis=[1], keepdims=1)
    return edge


def _log_softmax(net: Net, x: Edge) -> Edge:
    """LogSoftmax without underflow.

    MACE takes the logarithm of each probability, which underflows for results below -87. The largest result
    never does. All results differ from their inputs by the same amount, so the largest gives the others.
    """
    logarithms = net.neutral_op("Softmax", [x], x.shape, use_log=1)
    if x.shape[-1] == 1:
        return logarithms
    rows = (prod(x.shape[:-1]), x.shape[-1])

    def largest(edge: Edge) -> Edge:
        return net.op(
            "Reduce", [net.reshaped(edge, rows)], (rows[0], 1), reduce_type=MAXIMUM, axis=[1], keepdims=1
        )

    return combined(net, SUM, combined(net, SUB, net.reshaped(x, rows), largest(x)), largest(logarithms))


@lowers("Softmax LogSoftmax")
def softmax(node: Node) -> Placed:
    net, sizes = node.net, shape_of(node.x)
    axis = range(node.rank)[node.attribute("axis", -1 if node.step.opset >= 13 else 1)]
    x, classes = net.placed(node.x), sizes[axis]
    order = (*(other for other in x.order if other != axis), axis)
    if node.step.opset < 13 and prod(sizes[axis:]) != classes:  # the old op flattens all later axes
        order, classes = tuple(range(node.rank)), prod(sizes[axis:])
    shape = shape_of(node.x, order)
    # A pending reshape that keeps the classes together can go on waiting.
    usable = [
        held
        for held in (x.edge.shape * (order == x.order), shape)
        if len(held) in (2, 4) and held[-1] == classes
    ]
    edge = net.edge(node.x, order, usable[0] if usable else (prod(sizes) // classes, classes))
    result = (
        _log_softmax(net, edge) if node.op == "LogSoftmax" else net.neutral_op("Softmax", [edge], edge.shape)
    )
    return Placed(result, shape, order)
