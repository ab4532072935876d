"""Convolutions, pooling, normalization, padding and resizing. Barracuda has pairs with the width first."""

from math import prod
from typing import Any

import numpy as np

from streampack.formats.barracuda.net import Net, Node, lowers
from streampack.graph.building.wires import Array, UnsupportedError, Wire
from streampack.graph.lowering.moving import as_any_image, gathered, padding_of, sliced
from streampack.graph.lowering.net import CHANNELS_LAST, Edge, Placed, Shape, plain, shape_of
from streampack.graph.lowering.resizing import resizing_of
from streampack.graph.lowering.windows import Window, filter_of, image_of, rows_of, whole_size, window_of

_PADS = {"constant": "Border2D", "reflect": "Pad2DReflect", "edge": "Pad2DEdge"}
_HWIO = (2, 3, 1, 0)
_LARGEST_SPREAD = 1 << 24  # elements, of a dilated filter with its zeros


def _fields(window: Window) -> dict[str, Any]:
    """A window's stride and padding, as fields of a layer.

    The padding is always explicit, because for "same" Barracuda takes the vertical padding from the width.
    """
    return {"stride": window.strides[::-1], "pad": (*window.before[::-1], *window.after[::-1])}


def bias_of(net: Net, given: Wire | None, count: int) -> Edge:
    return net.weight(given, None, (1, count)) if given else net.numbers("bias", np.zeros((1, count)))


def _undilated(net: Net, filters: Wire, window: Window) -> Wire:
    def with_zeros(numbers: Array) -> Array:
        spread = np.zeros((*numbers.shape[:2], *window.spans), numbers.dtype)
        spread[..., :: window.dilations[0], :: window.dilations[1]] = numbers
        return spread

    if max(window.dilations) == 1:
        return filters
    if (count := prod((*shape_of(filters)[:2], *window.spans))) > _LARGEST_SPREAD:
        raise UnsupportedError(
            f"Barracuda has no dilation, and with zeros between its taps the filter would have {count:,} "
            f"elements; the limit is {_LARGEST_SPREAD:,}"
        )
    return net.rewritten(filters, "dilated", window.dilations, with_zeros)


def _strays_into_padding(window: Window, old: int, new: int, *, is_depthwise: bool) -> bool:
    """Whether a column of the filter only ever sees padding, in a way that Barracuda's faster worker fails
    on.
    """
    stride, before = window.strides[1], window.before[1]
    if stride > 1 and (new - 1) * stride < before:
        return True
    return not is_depthwise and (before > new * stride or window.spans[1] - 1 - before > old)


@lowers("Conv")
def convolve(node: Node) -> Placed:
    net, (x, shape, order), filters = node.net, image_of(node), filter_of(node)
    window, groups = window_of(node, shape_of(filters)[2:], x.shape, shape), node.attribute("group", 1)
    filters, given, channels = _undilated(net, filters, window), node.input(2), x.shape[3]
    if _strays_into_padding(window, x.shape[2], shape[2], is_depthwise=1 < groups == channels):
        x = _padded(net, x, (*window.before, 0), (*window.after, 0))
        window = window._replace(before=(0, 0), after=(0, 0))
    if groups in (1, channels):
        if groups > 1 and shape[3] != channels:  # Barracuda has one filter for each channel
            x = gathered(
                net, x, [*map(range, x.shape[:3]), np.arange(channels).repeat(shape[3] // channels).tolist()]
            )
        inputs = [x, net.weight(filters, _HWIO), bias_of(net, given, shape[3])]
        result = net.op("Conv2D" if groups == 1 else "DepthwiseConv2D", inputs, shape, **_fields(window))
        return Placed(result, shape_of(node.result, order), order)
    parts, taken, made = [], channels // groups, shape[3] // groups
    for group in range(groups):
        span = group * made, (group + 1) * made
        inputs = [
            sliced(net, x, {3: slice(group * taken, (group + 1) * taken)}),
            net.weight(rows_of(net, filters, *span), _HWIO),
            bias_of(net, given and rows_of(net, given, *span), made),
        ]
        parts.append(net.op("Conv2D", inputs, (*shape[:3], made), **_fields(window)))
    return Placed(net.joined(parts, shape, 3), shape_of(node.result, order), order)


@lowers("ConvTranspose")
def transposed_convolution(node: Node) -> Placed:
    net, (x, shape, order), filters = node.net, image_of(node), filter_of(node)
    window = window_of(node, shape_of(filters)[2:], shape, x.shape)
    whole, before = np.array(whole_size(node, window, x.shape)), np.array(window.before)
    strides = window.strides if x.shape[1] > 1 else window.strides[1:] * 2
    if strides[0] != strides[1]:
        raise UnsupportedError("Barracuda gets strides wrong that differ between height and width")
    # Conv2DTrans pads both sides alike, and can add to the end. Any other padding is cut off afterwards.
    extra = shape[1:3] - (whole - 2 * before)
    fits = ((extra >= 0) & (extra < strides) & (before < window.spans)).all()
    pads, extra = (before, extra) if fits else (before * 0, np.maximum(before + shape[1:3] - whole, 0))
    inputs = [
        x,
        net.weight(_undilated(net, filters, window), (2, 3, 0, 1)),
        bias_of(net, node.input(2), shape[3]),
    ]
    fields = {"stride": strides, "pad": pads[::-1].tolist() * 2, "pool": extra[::-1].tolist()}
    result = net.op(
        "Conv2DTrans", inputs, (shape[0], *(whole - 2 * pads + extra).tolist(), shape[3]), **fields
    )
    cuts = {axis: slice(start, start + shape[axis]) for axis, start in enumerate((before - pads).tolist(), 1)}
    return Placed(sliced(net, result, cuts), shape_of(node.result, order), order)


def _padded(net: Net, x: Edge, before: Shape, after: Shape, kind: str = "Border2D", value: float = 0) -> Edge:
    """Pad an image. `before` and `after` have the margins for its height, width and channels."""
    shape = (x.shape[0], *map(sum, zip(x.shape[1:], before, after, strict=True)))
    pads = [pad for height, width, channels in (before, after) for pad in (width, height, channels)]
    return net.op(kind, [x], shape, pad=pads, beta=value)


@lowers("AveragePool MaxPool")
def pool(node: Node) -> Placed:
    net, (x, shape, order) = node.net, image_of(node)
    window = window_of(node, node.attribute("kernel_shape"), x.shape, shape)
    if max(window.dilations) > 1:
        raise UnsupportedError("Barracuda has no dilated pooling")
    if node.attribute("count_include_pad") and any(window.before + window.after):
        x, window = _padded(net, x, (*window.before, 0), (*window.after, 0)), window._replace(before=(0, 0))
    # The end gets just enough padding for the last window, which also covers ceil_mode.
    after = np.maximum(
        (np.array(shape[1:3]) - 1) * window.strides + window.kernel - x.shape[1:3] - window.before, 0
    )
    kind, fields = (
        "MaxPool2D" if node.op == "MaxPool" else "AvgPool2D",
        _fields(window._replace(after=after.tolist())),
    )
    return Placed(
        net.op(kind, [x], shape, pool=window.kernel[::-1], **fields), shape_of(node.result, order), order
    )


@lowers("BatchNormalization InstanceNormalization")
def normalize(node: Node) -> Placed:
    net, (x, shape, order) = node.net, as_any_image(node)
    inputs = [x, *(net.weight(wire, None, (1, shape[-1])) for wire in node.inputs[1:])]
    if node.op == "BatchNormalization":
        return Placed(net.op("ScaleBias", inputs, x.shape), shape, order)
    return Placed(
        net.op("Normalization", inputs, x.shape, beta=node.attribute("epsilon", 1e-5)), shape, order
    )


@lowers("Pad")
def pad(node: Node) -> Placed:
    net, x, mode = node.net, node.net.placed(node.x), node.attribute("mode", "constant")
    if mode not in _PADS:
        raise UnsupportedError(f"Barracuda has no padding of mode {mode}")
    margins, value = padding_of(node, x)
    how, sizes = (_PADS[mode], value), list(x.shape)
    edge = net.reshaped(x.edge, x.shape) if node.rank == 4 else x.edge
    if node.rank == 4 and margins and 0 not in margins:
        before, after = zip(*(margins.get(axis, (0, 0)) for axis in (1, 2, 3)), strict=True)
        return plain(_padded(net, edge, before, after, *how), x.order)
    for axis, (first, last) in margins.items():
        edge = net.reshaped(edge, (prod(sizes[:axis]), 1, sizes[axis], prod(sizes[axis + 1 :])))
        edge = _padded(net, edge, (0, first, 0), (0, last, 0), *how)
        sizes[axis] += first + last
    return Placed(edge, tuple(sizes), x.order)


@lowers("DepthToSpace SpaceToDepth")
def shuffle_depth(node: Node) -> Placed:
    net, shape, is_plain = (
        node.net,
        shape_of(node.result, CHANNELS_LAST),
        node.attribute("mode", "DCR") == "DCR",
    )
    if node.op == "SpaceToDepth" and not is_plain:
        raise UnsupportedError("Barracuda only has its mode DCR")
    fields = {"pool": [node.attribute("blocksize")] * 2, "axis": int(not is_plain)}
    return plain(net.op(node.op, [net.edge(node.x, CHANNELS_LAST)], shape, **fields), CHANNELS_LAST)


@lowers("Resize Upsample")
def resize(node: Node) -> Placed:
    net, resizing = node.net, resizing_of(node)
    x, shape = net.edge(node.x, resizing.order), shape_of(node.result, resizing.order)
    sizes = {axis: (x.shape[axis], shape[axis]) for axis in (1, 2)}
    own = (
        resizing._replace(mode="asymmetric", rounding="floor")
        if resizing.rounding
        else resizing._replace(mode="half_pixel")
    )
    if all(
        new % old == 0 and np.array_equal(resizing.positions(old, new), own.positions(old, new))
        for old, new in sizes.values()
    ):
        factors = [new // old for old, new in sizes.values()]
        return plain(
            net.op("Upsample2D", [x], shape, pool=factors[::-1], axis=-1 if resizing.rounding else 1),
            resizing.order,
        )
    for axis, (old, new) in sizes.items():
        x = _interpolated(net, x, axis, resizing.positions(old, new))
    return plain(x, resizing.order)


def _interpolated(net: Net, x: Edge, axis: int, positions: Array) -> Edge:
    def at(pixels: Array) -> Edge:
        return gathered(net, x, [*map(range, x.shape[:axis]), pixels.astype(int).tolist()])

    below = at(np.floor(positions))
    if not (shares := positions % 1).any():
        return below
    factors = net.numbers("shares", shares.reshape([-1 if place == axis else 1 for place in range(4)]))
    return net.pointwise(
        "Add", below, net.pointwise("Mul", net.pointwise("Sub", at(np.ceil(positions)), below), factors)
    )
