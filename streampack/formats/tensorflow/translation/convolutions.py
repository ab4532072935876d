"""Convolutions, which ONNX has with channels first."""

from typing import Any

import numpy as np

from streampack.formats.tensorflow.translation.call import (
    Call,
    Result,
    filled,
    keeping_other_sizes,
    padded,
    pending,
    translates,
)
from streampack.formats.tensorflow.translation.windows import Window, to_channels_first
from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import UnsupportedError, Value, Wire

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def _kernel_sizes(kernel: Value) -> list[int]:
    if None in kernel.sizes:
        raise UnsupportedError("its filter's shape is unknown; fix it with --input-node")
    if kernel.rank < 4 or 0 in kernel.sizes[:-1]:
        raise UnsupportedError(
            f"its filter has the shape {list(kernel.sizes)}, which has no window or no input"
        )
    return [size or 0 for size in kernel.sizes]


@translates(" ".join(_CONVOLUTIONS))
def convolve(call: Call) -> Result:
    *lengths, inputs, outputs = _kernel_sizes(call[1])
    x, order, _ = to_channels_first(call, call[0], len(lengths) + 2)
    window = Window.of(call, order, lengths, call.attribute("strides", []), call.attribute("dilations", []))
    channels = inputs * outputs if call.node.op.startswith("Depthwise") else outputs
    if empty := window.empty_result(call.build, x, channels):
        return pending(empty, order)
    if (padding := window.padding(call, x)) is None:
        x, padding = window.padded(call.build, x), {}
    return pending(_convolve(call, x, strides=window.strides, dilations=window.dilations, **padding), order)


def _convolve(call: Call, x: Wire, **attributes: Any) -> Wire:
    build, kernel, channels = call.build, call[1], Value(x).sizes[1]
    *window, inputs, outputs = _kernel_sizes(kernel)
    if call.node.op == "DepthwiseConv2dNative":
        kernel, groups = Value(build.reshape(kernel, [*window, 1, inputs * outputs])), inputs
    else:
        groups = (channels or inputs) // inputs
    if channels is not None and (channels != groups * (kernel.sizes[-2] or 1)):
        raise UnsupportedError(f"its input has {channels} channels, and its filter takes {inputs}")
    filters = build.wire(kernel, (len(window) + 1, len(window), *range(len(window))))
    return build("Conv", x, filters, kernel_shape=window, group=groups, **attributes)


def dilated_convolution(call: Call) -> Value | None:
    """Translate SpaceToBatchND, a convolution and BatchToSpaceND to one dilated Conv.

    `call` is the BatchToSpaceND. Returns None if the nodes before it do not match.
    """
    conv = call.maker(0)
    split = conv and conv.node.op in _CONVOLUTIONS and conv.maker(0)
    if not conv or not split or split.node.op != "SpaceToBatchND" or conv.attribute("padding") != "VALID":
        return None
    build, blocks, rank = call.build, call.numbers(1, "block shape"), conv[1].rank
    steps = {*conv.attribute("strides"), *conv.attribute("dilations", [])}
    is_folded = call[0].wire.maker is None or call[0].wire.maker.op != "Conv"
    if steps != {1} or is_folded or split.numbers(1, "block shape") != blocks or len(blocks) != rank - 2:
        return None
    if conv.attribute("data_format", "").startswith("NC"):
        return None
    x, order, _ = to_channels_first(conv, split[0], rank)
    pads, crops = (build.indexes(build.wire(given, (1, 0))) for given in (split[2], call[2]))
    if pads.array is not None and crops.array is not None and (pads.array >= crops.array).all():
        return pending(_convolve(conv, x, dilations=blocks, pads=(pads.array - crops.array).tolist()), order)
    axes = list(range(2, rank))
    result = _convolve(conv, padded(build, x, pads, 2, len(axes)), dilations=blocks)
    return pending(cropped(build, result, crops, axes), order)


def cropped(build: Builder, x: Wire, crops: Wire, axes: list[int]) -> Wire:
    """Crop x. `crops` has the amounts to cut from the start of each axis, and then those from its end."""
    starts, ends = build.several("Split", 2, crops, num_outputs=2)
    sizes = build("Gather", build.shape(Value(x)), axes)
    return keeping_other_sizes(build("Slice", x, starts, build("Sub", sizes, ends), axes), x, axes)


@translates("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def transposed_convolution(call: Call) -> Result:
    build, kernel = call.build, call[1]
    *lengths, inputs, outputs = _kernel_sizes(kernel)
    rank, is_depthwise = len(lengths) + 2, call.node.op.startswith("Depthwise")
    x, order, sizes = to_channels_first(call, call[2], rank)
    window = Window.of(call, order, lengths, call.attribute("strides", []), call.attribute("dilations", []))
    wanted = build.indexes(call[0])
    channels: int | None
    if wanted.shape == (rank - 2,):
        channels, depth = inputs, build.constant([inputs])
    else:
        channels = inputs if is_depthwise else (build.known(wanted) or [None] * rank)[order[1]]
        depth, wanted = (build("Gather", wanted, axes) for axes in (order[1:2], order[2:]))
    expected = inputs * outputs if is_depthwise else outputs, *window.counts(build.known(wanted) or ())
    if any(None not in pair and pair[0] != pair[1] for pair in zip(sizes[1:], expected, strict=True)):
        raise UnsupportedError(
            "its input does not have the sizes that its filter and its result's shape imply"
        )
    shape = build.join(build("Gather", build.shape(Value(x)), [0]), depth, wanted)
    if 0 in sizes:
        return pending(filled(build, build.constant(0, x.dtype), shape), order)
    groups = inputs if is_depthwise else (channels or inputs) // inputs
    if is_depthwise:
        kernel = Value(build.reshape(kernel, [*lengths, 1, inputs * outputs]))
    filters = build.wire(kernel, (rank - 1, rank - 2, *range(rank - 2)))
    result = _transposed(build, x, filters, window, wanted, groups)
    if channels is None:
        # With unknown channels, one group is a guess. If it is wrong, this Reshape fails at run time, which
        # is better than a result with too few channels.
        result = keeping_other_sizes(build.reshape(result, shape), result, [])
    return pending(result, order)


def _transposed(build: Builder, x: Wire, filters: Wire, window: Window, wanted: Wire, groups: int) -> Wire:
    """`wanted` has the spatial sizes of the result."""
    strides, axes = window.strides, window.axes
    overlaps = [span - stride for span, stride in zip(window.spans, strides, strict=True)]
    full = build("Add", build("Mul", build("Gather", build.shape(Value(x)), axes), strides), overlaps)
    if window.pads is None:
        before = build("Div", build("Max", build("Sub", full, wanted), 0), 2)
    else:
        before = build.constant(window.pads[: len(axes)])
    after = build("Sub", build("Sub", full, before), wanted)
    attributes = {
        "kernel_shape": window.lengths,
        "strides": strides,
        "dilations": window.dilations,
        "group": groups,
    }
    if before.array is not None and after.array is not None:
        pads = [*before.array.tolist(), *np.maximum(after.array, 0).tolist()]
        extra = np.maximum(-after.array, 0).tolist()
        return build("ConvTranspose", x, filters, pads=pads, output_padding=extra, **attributes)
    result = build(
        "ConvTranspose", x, filters, output_padding=[stride - 1 for stride in strides], **attributes
    )
    return keeping_other_sizes(
        build("Slice", result, before, build("Add", before, wanted), axes), result, axes
    )
