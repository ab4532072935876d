"""Convolutions and pooling."""

from typing import Any

import numpy as np

from streampack.formats.mace.lowering.net import ONNX, Net, Node, lowers
from streampack.formats.mace.lowering.padding import padded
from streampack.graph.building.rewriting import rewritten
from streampack.graph.building.wires import Order, UnsupportedError, Wire
from streampack.graph.lowering.moving import sliced
from streampack.graph.lowering.net import Edge, Placed, Shape, shape_of
from streampack.graph.lowering.windows import (
    Window,
    filter_of,
    image_of,
    rows_of,
    same_padding,
    whole_size,
    window_of,
)

VALID, SAME = 0, 1
AVERAGE, _MAXIMUM = 1, 2
LOWEST = float(np.finfo(np.float32).min)


def _window(node: Node, kernel: Shape, large: Shape, small: Shape) -> Window:
    window = window_of(node, kernel, large, small)
    if max(window.dilations) > 1 and node.net.runtime == "dsp":
        raise UnsupportedError("the dsp has no dilation")
    if max(window.dilations) > 1 and (node.op != "Conv" or max(window.strides) > 1):
        raise UnsupportedError("its dilation is only lowered for a forward convolution of stride 1")
    return window


def _padding(net: Net, window: Window, x: Shape, result: Shape, *, pools: bool) -> dict[str, Any] | None:
    """The MACE arguments that give the window's padding, or None if there are none."""
    sizes, wanted, before = np.array(x[1:3]), np.array(result[1:3]), np.array(window.before)
    keeps_size = (wanted == -(-sizes // window.strides)).all()
    if net.is_tensorflow or net.runtime == "dsp":
        if not before.any() and (wanted == (sizes - window.spans) // window.strides + 1).all():
            return {"padding": VALID}
        if keeps_size and window.before == same_padding(window, x, result)[0]:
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
    """The input and the arguments for a window, with a Pad op added if arguments cannot give its padding.

    `fill` is the value to pad with, or None if a Pad would change the result. `forced` always adds the Pad.
    """
    arguments = None if forced else _padding(net, window, x.shape, result, pools=pools)
    if arguments is None and fill is not None:
        x = padded(
            net, x, [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)], constant_value=fill
        )
        arguments = _padding(net, window._replace(before=(0, 0)), x.shape, result, pools=pools)
    if arguments is None:
        raise UnsupportedError("MACE cannot pad as it does, and a Pad before it would change its result")
    return x, arguments | {"strides": window.strides}


def filter_order(net: Net) -> Order:
    """The transpose from ONNX's OIHW to the filter layout that the runtime wants."""
    return (2, 3, 1, 0) if net.runtime == "dsp" else (0, 2, 3, 1) if net.quantizes else (0, 1, 2, 3)


@lowers("Conv")
def convolve(node: Node) -> Placed:
    net, (x, shape, order), filters = node.net, image_of(node), filter_of(node)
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
    if net.runtime == "gpu":
        raise UnsupportedError("a depth multiplier needs the cpu")
    return net.weight(
        rewritten(
            net.build,
            filters,
            "regrouped",
            lambda numbers: numbers.reshape(channels, -1, *kernel).swapaxes(0, 1),
        )
    )


def _grouped(
    net: Net, x: Edge, given: list[Wire], shape: Shape, groups: int, arguments: dict[str, Any]
) -> Edge:
    """Lower each group to a convolution of its own, because MACE ignores groups."""
    parts, inputs, outputs = [], x.shape[3] // groups, shape[3]
    for group in range(groups):
        channels = sliced(net, x, {3: slice(group * inputs, (group + 1) * inputs)})
        filters, *bias = (rows_of(net, wire, group * outputs, (group + 1) * outputs) for wire in given)
        edges = [channels, net.weight(filters, filter_order(net)), *map(net.weight, bias)]
        parts.append(net.image_op("Conv2D", edges, shape, **arguments))
    whole = net.neutral_op("Concat", parts, (*shape[:3], outputs * groups), axis=3)
    for part in parts:
        part.whole = whole
    return whole


@lowers("ConvTranspose")
def transposed_convolution(node: Node) -> Placed:
    net, (x, shape, order), filters = node.net, image_of(node), filter_of(node)
    window = _window(node, shape_of(filters)[2:], shape, x.shape)
    whole = np.array(whole_size(node, window, x.shape))
    totals = whole - shape[1:3]
    if net.quantizes:
        raise UnsupportedError("MACE has no transposed convolution in uint8")
    if (totals < window.before).any():
        raise UnsupportedError("its output padding reaches beyond the last window, which MACE cannot do")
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
    net, (x, shape, order), is_max = node.net, image_of(node), node.op == "MaxPool"
    window = _window(node, node.attribute("kernel_shape"), x.shape, shape)
    # MACE's average never counts the padding, so a Pad op has to add zeros that count.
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
