"""Lowering the ops that depend on the positions of elements: OneHot, Trilu and GatherND."""

from functools import partial, reduce
from math import prod

import numpy as np

from streampack.formats.barracuda.net import LARGEST_EXACT_INTEGER, Net, Node, lowers
from streampack.formats.barracuda.pointwise import selected
from streampack.graph.building.wires import UnsupportedError
from streampack.graph.lowering.moving import sliced
from streampack.graph.lowering.net import INT32, Edge, Placed, Shape, plain, shape_of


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


def _counting(net: Net, shape: Shape, axis: int) -> Edge:
    """0, 1, 2, ... along one axis, to be broadcast along the others."""
    sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
    return net.numbers("places", np.arange(shape[axis]).reshape(sizes), INT32)


@lowers("Trilu")
def triangle(node: Node) -> Placed:
    net, x = node.net, node.net.placed(node.x)
    edge = net.reshaped(x.edge, x.shape)
    rows, columns = (_counting(net, x.shape, x.axis(axis)) for axis in (-2, -1))
    diagonal = net.pointwise("Add", rows, net.number(np.ravel(node.setting("k", 1, 0))[0], edge))
    is_kept = net.pointwise("GreaterEqual" if node.attribute("upper", 1) else "LessEqual", columns, diagonal)
    return plain(selected(net, is_kept, edge, net.number(0, edge)), x.order)


@lowers("GatherND")
def gather_points(node: Node) -> Placed:
    """Lower GatherND to a Gather, with the batch axes and the indexed axes flattened into one."""
    net, (table, points), shared = node.net, node.inputs, node.attribute("batch_dims", 0)
    sizes, depth, shape = shape_of(table), shape_of(points)[-1], shape_of(node.result)
    batch, indexed = prod(sizes[:shared]), sizes[shared : shared + depth]
    if batch * prod(indexed) > LARGEST_EXACT_INTEGER:
        raise UnsupportedError("Barracuda has indexes as floats, which cannot count that many places")
    given = net.edge(points, None, (batch, prod(shape_of(points)[shared:-1]), depth))
    places = [
        net.wrapped(sliced(net, given, {2: slice(at, at + 1)}), size) for at, size in enumerate(indexed)
    ]
    if batch > 1:
        places.insert(0, _counting(net, given.shape, 0))
    strides = [prod(indexed[axis:]) for axis in range(depth + 1)][-len(places) :]
    offsets = (
        place if stride == 1 else net.pointwise("Mul", place, net.number(stride, place))
        for place, stride in zip(places, strides, strict=True)
    )
    rows = net.edge(table, None, (batch * prod(indexed), prod(sizes[shared + depth :])))
    result = net.picked(rows, reduce(partial(net.pointwise, "Add"), offsets), 0)
    return Placed(result, shape, tuple(range(len(shape))))
