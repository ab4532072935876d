"""Lowering the ops that only move values, and bringing operands into one order of axes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from streampack.graph.building.rewriting import numbers_of
from streampack.graph.building.wires import UnsupportedError, Wire, inverse
from streampack.graph.lowering.net import (
    CHANNELS_LAST,
    INT32,
    Edge,
    Net,
    Node,
    Placed,
    Shape,
    Table,
    non_unit_axes,
    plain,
    shape_of,
)

MOVING: Table[Any] = Table()


def scalar(wire: Wire, node: Node[Any]) -> float | None:
    """The number in a constant operand of one element. None for other operands, or if it would add axes."""
    is_scalar = wire.array is not None and wire.array.size == 1
    keeps_rank = all(shape_of(other) == shape_of(node.result) for other in node.inputs if other is not wire)
    return float(wire.array.item()) if wire.array is not None and is_scalar and keeps_rank else None


def operands(node: Node[Any]) -> tuple[list[Edge], tuple[int, ...]]:
    """The node's inputs with the result's rank, and their common order of axes.

    The order is one that an input already has, to save a transpose.
    """
    net, rank = node.net, len(shape_of(node.result))
    order, edges = net.order_of(node.inputs, rank), []
    for wire in node.inputs:
        missing = rank - len(shape_of(wire))
        sizes = (1,) * missing + shape_of(wire)
        own_order = tuple(axis - missing for axis in order if axis >= missing)
        edges.append(net.edge(wire, own_order, tuple(sizes[axis] for axis in order)))
    return edges, order


def as_any_image(node: Node[Any]) -> Placed:
    """The first input with its channels last, in an edge of four axes: for ops that treat pixels alike."""
    order = (0, *range(2, node.rank), 1)
    shape = shape_of(node.x, order)
    image = shape if node.rank == 4 else (shape[0], 1, prod(shape[1:-1]), shape[-1])
    return Placed(node.net.edge(node.x, order, image), shape, order)


def with_shape(net: Net, wire: Wire | None, x: Placed, shape: Shape) -> Placed:
    """Reshape x, without adding an op where possible.

    `wire` is the ONNX value that x holds. It may be None if only axes of length 1 come and go.
    """
    old, plain_order = tuple(x.shape[axis] for axis in inverse(x.order)), tuple(range(len(shape)))
    held, before, after = (
        non_unit_axes(old, x.order),
        non_unit_axes(old, range(len(old))),
        non_unit_axes(shape, plain_order),
    )
    if old == shape:
        return x
    if held == before:
        # If the edge already holds the result as a channels-last image, it stays one.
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
    return Placed(net.flattened(wire, shape) or net.edge(wire), shape, plain_order)


@MOVING.lowers("Flatten Reshape Squeeze Unsqueeze")
def reshape(node: Node[Any]) -> Placed:
    return with_shape(node.net, node.x, node.net.placed(node.x), shape_of(node.result))


@MOVING.lowers("Transpose")
def transpose(node: Node[Any]) -> Placed:
    x, back = node.net.placed(node.x), inverse(tuple(node.attribute("perm") or range(node.rank)[::-1]))
    return Placed(x.edge, x.shape, tuple(back[axis] for axis in x.order))


@MOVING.lowers("Concat")
def concatenate(node: Node[Any]) -> Placed:
    net = node.net
    order = net.order_of(node.inputs, node.rank)
    edges = [net.edge(wire, order) for wire in node.inputs if 0 not in shape_of(wire)]
    axis = order.index(range(node.rank)[node.attribute("axis")])
    return plain(
        net.joined(edges, shape_of(node.result, order), axis) if edges[1:] else edges[0],
        order,
    )


def gathered(net: Net, x: Edge, picks: Sequence[Sequence[int]]) -> Edge:
    """The elements of x at the indexes `picks`, which has one list for each axis."""
    for axis, numbers in enumerate(picks):
        if numbers != range(x.shape[axis]) and list(numbers) != list(range(x.shape[axis])):
            x = net.picked(x, net.numbers("indexes", numbers, INT32), axis)
    return x


@MOVING.lowers("Expand Tile")
def repeat(node: Node[Any]) -> Placed:
    net, sizes = node.net, shape_of(node.result)
    x = with_shape(net, None, net.placed(node.x), (1,) * (len(sizes) - node.rank) + shape_of(node.x))
    picks = [
        [index % old for index in range(sizes[axis])] for axis, old in zip(x.order, x.shape, strict=True)
    ]
    return plain(gathered(net, net.reshaped(x.edge, x.shape), picks), x.order)


def sliced(net: Net, x: Edge, parts: Mapping[int, slice]) -> Edge:
    ranges = [range(size)[parts.get(axis, slice(None))] for axis, size in enumerate(x.shape)]
    if ranges == list(map(range, x.shape)):
        return x
    return net.strided(x, ranges) or gathered(net, x, ranges)


@MOVING.lowers("Slice")
def part(node: Node[Any]) -> Placed:
    x, starts, ends = node.net.placed(node.x), node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = node.setting("axes", 3, range(len(starts))), node.setting("steps", 4, [1] * len(starts))
    parts = {
        x.axis(axis): slice(max(start, -shape_of(node.x)[axis]), end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }
    return plain(sliced(node.net, node.net.edge(node.x, x.order), parts), x.order)


@MOVING.lowers("Split")
def split(node: Node[Any]) -> list[Placed]:
    x, axis = node.net.placed(node.x), node.attribute("axis", 0)
    edge, cuts = (
        node.net.edge(node.x, x.order),
        list(accumulate((shape_of(wire)[axis] for wire in node.step.outputs), initial=0)),
    )
    return [
        plain(sliced(node.net, edge, {x.axis(axis): slice(*cuts[index : index + 2])}), x.order)
        for index in range(len(cuts) - 1)
    ]


@MOVING.lowers("Gather")
def gather(node: Node[Any]) -> Placed:
    net, (table, indexes), axis = node.net, node.inputs, range(node.rank)[node.attribute("axis", 0)]
    if (fixed := net.constant(indexes)) is None:
        edge = net.picked(net.edge(table), net.edge(indexes), axis)
        return Placed(edge, shape_of(node.result), tuple(range(len(shape_of(node.result)))))
    x, places, size = net.placed(table), numbers_of(fixed, "checked"), shape_of(table)[axis]
    if places.min() < -size or places.max() >= size:
        raise UnsupportedError(f"one of its indexes lies outside an axis of {size}")
    order = x.order if places.ndim == 1 else tuple(range(node.rank))
    numbers = net.numbers("indexes", places.ravel() % size, INT32)
    edge = net.picked(net.edge(table, order), numbers, order.index(axis))
    return (
        plain(edge, order)
        if places.ndim == 1
        else Placed(edge, shape_of(node.result), tuple(range(len(shape_of(node.result)))))
    )


def padding_of(node: Node[Any], x: Placed) -> tuple[dict[int, tuple[int, int]], float]:
    """A Pad's margins before and after each axis of x that it changes, and its fill value."""
    pads, axes = node.setting("pads", 1), enumerate(node.setting("axes", 3, range(node.rank)))
    if min(pads) < 0:
        raise UnsupportedError("it has negative pads")
    margins = {x.axis(axis): (pads[index], pads[len(pads) // 2 + index]) for index, axis in axes}
    return {axis: pair for axis, pair in margins.items() if any(pair)}, float(
        np.ravel(node.setting("value", 2, 0))[0]
    )
