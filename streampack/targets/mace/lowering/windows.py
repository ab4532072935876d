"""Convolutions and pooling."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from streampack.passes.building import weights
from streampack.passes.building.builder import weight
from streampack.passes.building.wires import Order, UnsupportedError, Wire
from streampack.stream.workers import read_whole
from streampack.targets.mace.lowering.arrays import padded, sliced
from streampack.targets.mace.lowering.net import ONNX, Edge, Net, Node, Placed, Shape, lowers, shape_of

VALID, SAME = 0, 1
AVERAGE, _MAXIMUM = 1, 2
LOWEST = float(np.finfo(np.float32).min)
_LARGEST_REORDERED = 1 << 20  # elements


class Window(NamedTuple):
    """Always in two dimensions: one alone is the width."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        return tuple(
            (length - 1) * dilation + 1 for length, dilation in zip(self.kernel, self.dilations, strict=True)
        )


def _image(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def _start(node: Node) -> tuple[Edge, Shape, Order]:
    """The input and the result's shape, as images, and the order of the result."""
    if node.rank not in (3, 4):
        raise UnsupportedError("it is neither 1-D nor 2-D")
    order = (0, *range(2, node.rank), 1)
    return (
        node.net.edge(node.x, order, _image(shape_of(node.x, order))),
        _image(shape_of(node.result, order)),
        order,
    )


def _window(node: Node, kernel: Shape, large: Shape, small: Shape) -> Window:
    def both(numbers: Any, missing: int) -> Shape:
        return (missing, missing, *numbers)[-2:]

    pads = node.attribute("pads", [])
    parts = (kernel, 1), (node.attribute("strides", []), 1), (node.attribute("dilations", []), 1)
    window = Window(
        *(both(*part) for part in (*parts, (pads[: len(pads) // 2], 0), (pads[len(pads) // 2 :], 0)))
    )
    if (mode := node.attribute("auto_pad", "")).startswith("SAME"):
        halves = _same(window, large, small)
        window = window._replace(before=halves[mode != "SAME_UPPER"], after=halves[mode == "SAME_UPPER"])
    if max(window.dilations) > 1 and (
        node.op != "Conv" or max(window.strides) > 1 or node.net.runtime == "dsp"
    ):
        raise UnsupportedError("MACE only dilates a plain convolution of stride 1, and not on the dsp")
    return window


def _same(window: Window, large: Shape, small: Shape) -> tuple[Shape, Shape]:
    """The smaller and the larger halves of the padding that gives these sizes."""
    totals = np.maximum((np.array(small[1:3]) - 1) * window.strides + window.spans - large[1:3], 0)
    return tuple((totals // 2).tolist()), tuple((totals - totals // 2).tolist())


def _padding(net: Net, window: Window, x: Shape, result: Shape, *, pools: bool) -> dict[str, Any] | None:
    """None if no arguments give that padding."""
    sizes, wanted, before = np.array(x[1:3]), np.array(result[1:3]), np.array(window.before)
    keeps_size = (wanted == -(-sizes // window.strides)).all()
    if net.is_tensorflow or net.runtime == "dsp":
        if not before.any() and (wanted == (sizes - window.spans) // window.strides + 1).all():
            return {"padding": VALID}
        if keeps_size and window.before == _same(window, x, result)[0]:
            return {"padding": SAME}
    if net.runtime == "dsp":
        is_centred = keeps_size and (2 * before + 1 == window.spans).all()
        return {"padding_values": (2 * before).tolist()} if is_centred else None
    # The runtime takes totals, and puts the smaller half first.
    for rounds_up in (0, 1)[: 1 + pools]:

        def count(totals: Any, rounds_up: int = rounds_up) -> Any:
            return (
                sizes + totals - window.spans + rounds_up * (np.array(window.strides) - 1)
            ) // window.strides + 1

        totals = 2 * before + (count(2 * before) != wanted)
        if (count(totals) == wanted).all():
            return {"padding_values": totals.tolist(), **({"round_mode": rounds_up} if pools else {})}
    return None


def _with_padding(
    net: Net,
    window: Window,
    x: Edge,
    result: Shape,
    fill: float | None,
    *,
    pools: bool = False,
    forced: bool = False,
) -> tuple[Edge, dict[str, Any]]:
    """`fill` is what a Pad op may stand in for the padding with."""
    arguments = None if forced else _padding(net, window, x.shape, result, pools=pools)
    if arguments is None and fill is not None:
        x = padded(
            net, x, [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)], constant_value=fill
        )
        arguments = _padding(net, window._replace(before=(0, 0)), x.shape, result, pools=pools)
    if arguments is None:
        raise UnsupportedError("MACE cannot pad as it does")
    return x, arguments | {"strides": window.strides}


def filter_order(net: Net) -> Order:
    """From ONNX's OIHW."""
    return (2, 3, 1, 0) if net.runtime == "dsp" else (0, 2, 3, 1) if net.quantizes else (0, 1, 2, 3)


def _filter(node: Node) -> Wire:
    given = node.inputs[1]
    if not given.is_constant:
        raise UnsupportedError("its filter must be constant; fake-quantized weights need --dtype uint8")
    sizes = shape_of(given)
    return given if len(sizes) == 4 else node.net.build.reshape(given, [*sizes[:2], 1, *sizes[2:]])


@lowers("Conv")
def convolve(node: Node) -> Placed:
    net, (x, shape, order), filters = node.net, _start(node), _filter(node)
    window, groups = _window(node, shape_of(filters)[2:], x.shape, shape), node.attribute("group", 1)
    bias = [net.weight(wire) for wire in node.inputs[2:]]
    covers_input = window.spans == window.kernel == x.shape[1:3] and not any(window.before + window.after)
    if covers_input and groups == 1 and not net.quantizes:
        result = net.image_op("FullyConnected", [x, net.weight(filters), *bias], shape)
        return Placed(result, shape_of(node.result, order), order)
    if net.quantizes and max(window.dilations) > 1 and (groups == 1 or groups != x.shape[3]):
        raise UnsupportedError("in uint8, MACE only dilates a depthwise convolution")
    x, arguments = _with_padding(net, window, x, shape, 0.0)
    arguments["dilations"] = window.dilations
    if groups == 1:
        result = net.image_op(
            "Conv2D", [x, net.weight(filters, filter_order(net)), *bias], shape, **arguments
        )
    elif groups == x.shape[3]:
        result = net.image_op(
            "DepthwiseConv2d", [x, _depthwise(net, filters, groups), *bias], shape, **arguments
        )
    else:
        result = _grouped(
            net, x, [filters, *node.inputs[2:]], (*shape[:3], shape[3] // groups), groups, arguments
        )
    return Placed(result, shape_of(node.result, order), order)


def _depthwise(net: Net, filters: Wire, channels: int) -> Edge:
    count, _, *kernel = shape_of(filters)
    if net.quantizes:
        return net.weight(filters, (2, 3, 1, 0), (*kernel, channels, count // channels))
    if count == channels:
        return net.weight(filters, None, (1, channels, *kernel))
    if net.runtime == "gpu" or count * prod(kernel) > _LARGEST_REORDERED:
        raise UnsupportedError("a depth multiplier needs the cpu, and a filter of up to 2^20 values")
    numbers = filters.array
    if numbers is None and filters.view:
        numbers = np.frombuffer(read_whole(filters.label, filters.view), filters.dtype.numpy())
    reordered = net.build.constant(
        np.reshape(np.asarray(numbers), (channels, -1, *kernel)).swapaxes(0, 1), filters.dtype
    )
    reordered.label = filters.label
    return net.weight(reordered)


def _rows(net: Net, wire: Wire, start: int, stop: int) -> Wire:
    if wire.array is not None:
        part = net.build.constant(wire.array[start:stop], wire.dtype)
    elif view := wire.view and weights.rows(wire.view, start, stop):
        part = weight(view, "")
    else:
        raise UnsupportedError("its filter cannot be cut into groups")
    part.label, part.limits = f"{wire.label}/{start}", wire.limits
    return part


def _grouped(
    net: Net, x: Edge, given: list[Wire], shape: Shape, groups: int, arguments: dict[str, Any]
) -> Edge:
    """MACE ignores groups, so each is a convolution of its own."""
    parts, inputs, outputs = [], x.shape[3] // groups, shape[3]
    for group in range(groups):
        channels = sliced(net, x, {3: slice(group * inputs, (group + 1) * inputs)})
        filters, *bias = (_rows(net, wire, group * outputs, (group + 1) * outputs) for wire in given)
        edges = [channels, net.weight(filters, filter_order(net)), *map(net.weight, bias)]
        parts.append(net.image_op("Conv2D", edges, shape, **arguments))
    whole = net.neutral_op("Concat", parts, (*shape[:3], outputs * groups), axis=3)
    for part in parts:
        part.whole = whole
    return whole


@lowers("ConvTranspose")
def transposed_convolution(node: Node) -> Placed:
    net, (x, shape, order), filters = node.net, _start(node), _filter(node)
    window = _window(node, shape_of(filters)[2:], shape, x.shape)
    whole = (np.array(x.shape[1:3]) - 1) * window.strides + window.kernel
    totals = whole - shape[1:3]
    is_inferred = node.attribute("output_shape") or (
        node.attribute("auto_pad", "").startswith("SAME") and any(node.attribute("output_padding", []))
    )
    if node.attribute("group", 1) != 1 or net.quantizes or is_inferred or (totals < window.before).any():
        raise UnsupportedError("MACE has it in floats only, without groups, an output shape or extra padding")
    is_centred = (totals // 2 == window.before).all()
    result = net.image_op(
        "Deconv2D",
        [x, net.weight(filters, (1, 0, 2, 3)), *map(net.weight, node.inputs[2:])],
        shape if is_centred else (shape[0], *whole.tolist(), shape[3]),
        framework_type=ONNX,
        strides=window.strides,
        padding_values=(totals * is_centred).tolist(),
    )
    if not is_centred:
        result = sliced(
            net,
            result,
            {axis: slice(start, start + shape[axis]) for axis, start in enumerate(window.before, 1)},
        )
    return Placed(result, shape_of(node.result, order), order)


@lowers("AveragePool MaxPool")
def pool(node: Node) -> Placed:
    net, (x, shape, order), is_max = node.net, _start(node), node.op == "MaxPool"
    window = _window(node, node.attribute("kernel_shape"), x.shape, shape)
    # MACE never counts the padding.
    counts_padding = bool(node.attribute("count_include_pad")) and any(window.before + window.after)
    fill = LOWEST if is_max else 0.0 if counts_padding else None
    x, arguments = _with_padding(net, window, x, shape, fill, pools=True, forced=counts_padding)
    result = net.image_op(
        "Pooling",
        [x],
        shape,
        pooling_type=_MAXIMUM if is_max else AVERAGE,
        **arguments,
        kernels=window.kernel,
    )
    return Placed(result, shape_of(node.result, order), order)
