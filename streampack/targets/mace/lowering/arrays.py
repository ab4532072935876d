"""Moving, joining, cutting and padding."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from streampack.model import dtypes
from streampack.passes.building.wires import UnsupportedError, Wire, inverse
from streampack.targets.mace.lowering.net import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    ONNX,
    Edge,
    Net,
    Node,
    Placed,
    Shape,
    long_axes,
    lowers,
    plain,
    shape_of,
)

INT32 = dtypes.BY_NAME["int32"]
_PAD_TYPES = {"constant": 0, "reflect": 1}


def with_shape(net: Net, wire: Wire | None, x: Placed, shape: Shape) -> Placed:
    """A reshape. `wire` is the value, unless only axes of length 1 come and go."""
    old, plain_order = tuple(x.shape[axis] for axis in inverse(x.order)), tuple(range(len(shape)))
    held, before, after = (
        long_axes(old, x.order),
        long_axes(old, range(len(old))),
        long_axes(shape, plain_order),
    )
    if old == shape:
        return x
    if held == before:
        # As an image with its channels last, if it could be one.
        is_image = (
            len(shape) == 4
            and tuple(shape[axis] for axis in CHANNELS_LAST) == x.edge.shape
            and shape[2:] == (1, 1)
        )
        return plain(x.edge, CHANNELS_LAST) if is_image else Placed(x.edge, shape, plain_order)
    if wire is None or [old[axis] for axis in before] == [shape[axis] for axis in after]:
        order = (
            *(axis for axis in plain_order if axis not in after),
            *(after[before.index(axis)] for axis in held),
        )
        return Placed(x.edge, tuple(shape[axis] for axis in order), order)
    if x.order == CHANNELS_LAST and len(shape) == 2 and not net.quantizes:
        arguments = {"data_format": CHANNELS_FIRST, "framework_type": ONNX, "dim": [-1, shape[1]]}
        return plain(net.op("Reshape", [net.edge(wire, x.order)], shape, **arguments))
    return Placed(net.edge(wire), shape, plain_order)


@lowers("Flatten Reshape Squeeze Unsqueeze")
def reshape(node: Node) -> Placed:
    return with_shape(node.net, node.x, node.net.placed(node.x), shape_of(node.result))


@lowers("Transpose")
def transpose(node: Node) -> Placed:
    x, back = node.net.placed(node.x), inverse(tuple(node.attribute("perm") or range(node.rank)[::-1]))
    return x._replace(order=tuple(back[axis] for axis in x.order))


@lowers("Concat")
def concatenate(node: Node) -> Placed:
    net = node.net
    order = net.order_of(node.inputs, node.rank)
    edges = [net.edge(wire, order) for wire in node.inputs if 0 not in shape_of(wire)]
    if net.runtime == "gpu" and node.rank == 4 and any(edge.weight for edge in edges):
        raise UnsupportedError("the gpu crashes on a constant input")
    axis = order.index(range(node.rank)[node.attribute("axis")])
    return plain(
        net.neutral_op("Concat", edges, shape_of(node.result, order), axis=axis) if edges[1:] else edges[0],
        order,
    )


def _gathered(net: Net, x: Edge, picks: Sequence[Sequence[int]]) -> Edge:
    """With these indexes along each axis."""
    for axis, numbers in enumerate(picks):
        if list(numbers) != list(range(x.shape[axis])):
            x = picked(net, x, net.numbers("indexes", numbers, INT32), axis)
    return x


@lowers("Expand Tile")
def repeat(node: Node) -> Placed:
    net, sizes = node.net, shape_of(node.result)
    x = with_shape(net, None, net.placed(node.x), (1,) * (len(sizes) - node.rank) + shape_of(node.x))
    picks = [
        [index % old for index in range(sizes[axis])] for axis, old in zip(x.order, x.shape, strict=True)
    ]
    return plain(_gathered(net, net.reshaped(x.edge, x.shape), picks), x.order)


def sliced(net: Net, x: Edge, parts: Mapping[int, slice]) -> Edge:
    ranges = [range(size)[parts.get(axis, slice(None))] for axis, size in enumerate(x.shape)]
    if ranges == list(map(range, x.shape)):
        return x
    if len(ranges) > 4:
        return _gathered(net, x, ranges)
    # A stop of -1 would count from the end.
    stops = [part.stop if part.stop >= 0 else -size - 1 for part, size in zip(ranges, x.shape, strict=True)]
    numbers = {
        "begin": [part.start for part in ranges],
        "end": stops,
        "strides": [part.step for part in ranges],
    }
    inputs = [x, *(net.numbers(*item, INT32) for item in numbers.items())]
    return net.neutral_op("StridedSlice", inputs, tuple(map(len, ranges)))


@lowers("Slice")
def part(node: Node) -> Placed:
    x, starts, ends = node.net.placed(node.x), node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = node.setting("axes", 3, range(len(starts))), node.setting("steps", 4, [1] * len(starts))
    parts = {
        x.axis(axis): slice(max(start, -shape_of(node.x)[axis]), end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }
    return plain(sliced(node.net, node.net.edge(node.x, x.order), parts), x.order)


@lowers("Split")
def split(node: Node) -> list[Placed]:
    x, axis = node.net.placed(node.x), node.attribute("axis", 0)
    edge, cuts = (
        node.net.edge(node.x, x.order),
        list(accumulate((shape_of(wire)[axis] for wire in node.step.outputs), initial=0)),
    )
    return [
        plain(sliced(node.net, edge, {x.axis(axis): slice(*cuts[index : index + 2])}), x.order)
        for index in range(len(cuts) - 1)
    ]


def padded(net: Net, x: Edge, pairs: Sequence[tuple[int, int]], **arguments: Any) -> Edge:
    if net.runtime == "gpu" and any((*pairs[0], *pairs[3])):
        raise UnsupportedError("the gpu only pads the height and the width")
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    return net.neutral_op("Pad", [x], shape, paddings=[pad for pair in pairs for pad in pair], **arguments)


@lowers("Pad")
def pad(node: Node) -> Placed:
    net, x, mode, pads = (
        node.net,
        node.net.placed(node.x),
        node.attribute("mode", "constant"),
        node.setting("pads", 1),
    )
    if mode not in _PAD_TYPES or node.rank > 4 or min(pads) < 0:
        raise UnsupportedError("MACE only adds a constant or a reflection, to up to four axes")
    axes = enumerate(node.setting("axes", 3, range(node.rank)))
    margins = {x.axis(axis): (pads[index], pads[len(pads) // 2 + index]) for index, axis in axes}
    # The gpu only pads the two middle axes, so fewer than four are put there.
    start = {1: 1, 2: 1, 3: 0 if any(margins.get(2, ())) else 1, 4: 0}[node.rank]
    pairs = [margins.get(axis - start, (0, 0)) for axis in range(4)]
    edge, value = (
        net.edge(node.x, x.order, ((1,) * start + x.shape + (1, 1))[:4]),
        float(np.ravel(node.setting("value", 2, 0))[0]),
    )
    edge = padded(net, edge, pairs, pad_type=_PAD_TYPES[mode], constant_value=value) if any(pads) else edge
    return Placed(edge, shape_of(node.result, x.order), x.order)


def picked(net: Net, x: Edge, indexes: Edge, axis: int) -> Edge:
    return net.op("Gather", [x, indexes], (*x.shape[:axis], *indexes.shape, *x.shape[axis + 1 :]), axis=axis)


@lowers("Gather")
def gather(node: Node) -> Placed:
    net, (table, indexes), axis = node.net, node.inputs, range(node.rank)[node.attribute("axis", 0)]
    if indexes.array is None and indexes.is_constant:
        raise UnsupportedError("its constant indexes are too many")
    if indexes.array is None:
        edge = picked(net, net.edge(table), net.edge(indexes), axis)
        return Placed(edge, shape_of(node.result), tuple(range(len(shape_of(node.result)))))
    x = net.placed(table)
    order = x.order if indexes.array.ndim == 1 else tuple(range(node.rank))
    numbers = net.numbers("indexes", indexes.array.ravel() % shape_of(table)[axis], INT32)
    edge = picked(net, net.edge(table, order), numbers, order.index(axis))
    return (
        plain(edge, order)
        if indexes.array.ndim == 1
        else Placed(edge, shape_of(node.result), tuple(range(len(shape_of(node.result)))))
    )
