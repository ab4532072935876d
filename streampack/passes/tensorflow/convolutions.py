"""Convolutions, pooling and normalization, which ONNX has with channels first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streampack.passes.building import linear
from streampack.passes.building.builder import Builder
from streampack.passes.building.wires import Order, Sizes, UnsupportedError, Value, Wire
from streampack.passes.tensorflow.call import Call, Result, translates
from streampack.passes.tensorflow.elementwise import along_channels, apply

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def pending(wire: Wire, order: Order) -> Value:
    return Value(wire, None if order == tuple(range(len(order))) else order)


def first(call: Call, value: Value, rank: int) -> tuple[Wire, Order, Sizes]:
    """The value with channels first, the order that gives that, and its sizes."""
    order = call.channels_first(rank)
    if value.of_rank(rank).rank != rank:
        raise UnsupportedError(f"its input has rank {value.rank}, not {rank}")
    wire = call.build.wire(value, order)
    return wire, order, Value(wire).sizes


def _spatial(numbers: Sequence[int], order: Order) -> list[int]:
    numbers = [numbers[axis] for axis in order] if numbers else [1] * len(order)
    if numbers[:2] != [1, 1]:
        raise UnsupportedError("it strides or pools over the batch or the channels")
    return numbers[2:]


def _padding(
    call: Call, order: Order, sizes: Sizes, kernel: Sequence[int], strides: list[int], dilations: list[int]
) -> dict[str, Any]:
    padding = call.attribute("padding")
    if padding == "EXPLICIT":
        return {
            "pads": np.reshape(call.attribute("explicit_paddings"), (-1, 2))[list(order[2:])]
            .T.ravel()
            .tolist()
        }
    if padding == "VALID":
        return {}
    totals = []
    for size, length, stride, dilation in zip(sizes[2:], kernel, strides, dilations, strict=True):
        if size is None and stride > 1 and length > 1:
            if any(map(int.__lt__, kernel, strides)) or max(dilations) > 1:
                raise UnsupportedError("its padding depends on a size; fix that with --input-node")
            return {"auto_pad": "SAME_UPPER"}
        totals.append(max(0, (length - 1) * dilation + 1 - ((size or 0) % stride or stride)))
    return {"pads": [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]}


def _kernel_sizes(kernel: Value) -> list[int]:
    if None in kernel.sizes:
        raise UnsupportedError("its filter's shape is unknown; fix it with --input-node")
    return [size or 0 for size in kernel.sizes]


@translates(" ".join(_CONVOLUTIONS))
def convolve(call: Call) -> Result:
    *window, _, _ = _kernel_sizes(call[1])
    x, order, sizes = first(call, call[0], len(window) + 2)
    strides, dilations = (_spatial(call.attribute(name, []), order) for name in ("strides", "dilations"))
    padding = _padding(call, order, sizes, window, strides, dilations)
    return pending(_convolve(call, x, strides=strides, dilations=dilations, **padding), order)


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
    """For a BatchToSpaceND: the one op that it, a convolution and a SpaceToBatchND spell out."""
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
    x, order, _ = first(conv, split[0], rank)
    pads, crops = (build.indexes(build.wire(given, (1, 0))) for given in (split[2], call[2]))
    if pads.array is not None and crops.array is not None and (pads.array >= crops.array).all():
        return pending(_convolve(conv, x, dilations=blocks, pads=(pads.array - crops.array).tolist()), order)
    axes = list(range(2, rank))
    result = _convolve(conv, build("Pad", x, pads, None, axes), dilations=blocks)
    return pending(cropped(build, result, crops, axes), order)


def cropped(build: Builder, x: Wire, crops: Wire, axes: list[int]) -> Wire:
    """`crops` has what goes from the start of each axis, and then what goes from its end."""
    starts, ends = build.several("Split", 2, crops, num_outputs=2)
    sizes = build("Gather", build.shape(Value(x)), axes)
    return keeping_other_sizes(build("Slice", x, starts, build("Sub", sizes, ends), axes), x, axes)


def keeping_other_sizes(result: Wire, x: Wire, axes: Sequence[int]) -> Wire:
    """ONNX's inference forgets all sizes when one is not constant."""
    if x.shape is not None and (result.shape is None or not any(result.shape)):
        changed = {axis % len(x.shape) for axis in axes}
        result.shape = tuple(None if axis in changed else size for axis, size in enumerate(x.shape))
    return result


@translates("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def transposed_convolution(call: Call) -> Result:
    build, kernel = call.build, call[1]
    *window, inputs, outputs = _kernel_sizes(kernel)
    rank = len(window) + 2
    x, order, sizes = first(call, call[2], rank)
    strides, dilations = (_spatial(call.attribute(name, []), order) for name in ("strides", "dilations"))
    wanted = build.indexes(call[0])
    is_whole = wanted.shape != (rank - 2,)
    channels = (build.known(wanted) or [None] * rank)[order[1]] if is_whole else None
    groups = (channels or inputs) // inputs
    if call.node.op.startswith("Depthwise"):
        kernel, groups = Value(build.reshape(kernel, [*window, 1, inputs * outputs])), inputs
    filters = build.wire(kernel, (rank - 1, rank - 2, *range(rank - 2)))
    wanted = build("Gather", wanted, order[2:]) if is_whole else wanted
    spans = [
        (length - 1) * dilation + 1 - stride
        for length, dilation, stride in zip(window, dilations, strides, strict=True)
    ]
    full = build(
        "Add", build("Mul", build("Gather", build.shape(Value(x)), list(range(2, rank))), strides), spans
    )
    if call.attribute("padding") == "SAME":
        before = build("Div", build("Max", build("Sub", full, wanted), 0), 2)
    else:
        before = build.constant(
            _padding(call, order, sizes, window, strides, dilations).get("pads", [0] * rank)[: rank - 2]
        )
    after = build("Sub", build("Sub", full, before), wanted)
    attributes = {"kernel_shape": window, "strides": strides, "dilations": dilations, "group": groups}
    if before.array is not None and after.array is not None:
        pads = [*before.array.tolist(), *np.maximum(after.array, 0).tolist()]
        extra = np.maximum(-after.array, 0).tolist()
        return pending(
            build("ConvTranspose", x, filters, pads=pads, output_padding=extra, **attributes), order
        )
    result = build(
        "ConvTranspose", x, filters, output_padding=[stride - 1 for stride in strides], **attributes
    )
    axes = list(range(2, rank))
    return pending(
        keeping_other_sizes(build("Slice", result, before, build("Add", before, wanted), axes), result, axes),
        order,
    )


@translates("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D")
def pool(call: Call) -> Result:
    x, order, sizes = first(call, call[0], 5 if call.node.op.endswith("3D") else 4)
    given = [call.numbers(index, "window") for index in (1, 2)] if call.inputs[1:] else []
    window, strides = (
        _spatial(numbers, order) for numbers in given or map(call.attribute, ("ksize", "strides"))
    )
    padding = _padding(call, order, sizes, window, strides, [1] * len(window))
    op = "MaxPool" if call.node.op.startswith("Max") else "AveragePool"
    return pending(call.build(op, x, kernel_shape=window, strides=strides, **padding), order)


@translates("ExtractImagePatches")
def patches(call: Call) -> Result:
    build, (x, order, sizes) = call.build, first(call, call[0], 4)
    window, strides, rates = (
        _spatial(call.attribute(name), order) for name in ("ksizes", "strides", "rates")
    )
    if "auto_pad" in (padding := _padding(call, order, sizes, window, strides, rates)):
        raise UnsupportedError("its padding depends on a size; fix that with --input-node")
    if pads := padding.get("pads"):
        x = build("Pad", x, [0, 0, *pads[:2], 0, 0, *pads[2:]])
    parts = []
    for place in np.ndindex(*window):
        starts, rests = np.multiply(place, rates), (np.subtract(window, place) - 1) * rates
        stops = [-rest or 2**62 for rest in rests.tolist()]
        parts.append(build("Slice", x, starts.tolist(), stops, [2, 3], strides))
    return pending(build("Concat", *parts, axis=1), order)


@translates("LRN")
def local_response(call: Call) -> Result:
    x, order, _ = first(call, call[0], 4)
    size = 2 * call.attribute("depth_radius", 5) + 1
    alpha, beta, bias = (float(call.attribute(*pair)) for pair in (("alpha", 1), ("beta", 0.5), ("bias", 1)))
    return pending(call.build("LRN", x, size=size, alpha=alpha * size, beta=beta, bias=bias), order)


@translates("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(call: Call) -> Result:
    build, (x, scale, offset, mean, variance) = call.build, call.inputs
    x.of_rank(len(call.attribute("data_format", "NHWC")))
    epsilon = call.attribute("epsilon", 1e-4)
    if not call.attribute("is_training", True):
        return _normalize(call, x, scale, offset, mean, variance, epsilon)
    # The batch's own statistics. Keras spells a layer norm this way.
    channel = 1 if call.attribute("data_format", "").startswith("NC") else x.rank - 1
    axes = [x.axis(axis) for axis in range(x.rank) if axis != channel]
    wide = build.cast(x.wire, scale.dtype)
    centred = build("Sub", wide, build("ReduceMean", wide, axes))
    spread = build(
        "Add", build("ReduceMean", build("Mul", centred, centred), axes), build.constant(epsilon, scale.dtype)
    )
    result = x._replace(wire=build("Div", centred, build("Sqrt", spread)))
    result = apply(
        build,
        "Add",
        apply(build, "Mul", result, along_channels(call, scale, x)),
        along_channels(call, offset, x),
    )
    return result._replace(wire=build.cast(result.wire, x.dtype))


@translates("BatchNormWithGlobalNormalization")
def old_batch_norm(call: Call) -> Result:
    x, mean, variance, offset, scale = call.inputs
    if not call.attribute("scale_after_normalization"):
        scale = Value(call.like(1))
    return _normalize(call, x, scale, offset, mean, variance, call.attribute("variance_epsilon"))


def _normalize(
    call: Call, x: Value, scale: Value, offset: Value, mean: Value, variance: Value, epsilon: float
) -> Value:
    build = call.build
    factor = Value(
        build("Div", scale, build("Sqrt", build("Add", variance, build.constant(epsilon, variance.dtype))))
    )
    shift = Value(build("Sub", offset, build("Mul", mean, factor)))
    axis = 1 if call.attribute("data_format", "").startswith("NC") else -1
    factors, offsets = (linear.per_channel(x, constant, axis) for constant in (factor, shift))
    if factors is not None and offsets is not None and linear.fold_factor(build, x, factors):
        return linear.fold_offset(build, x, offsets)
    # For f16, TensorFlow too computes in the type of the statistics.
    wide = x._replace(wire=build.cast(x.wire, factor.dtype))
    factor, shift = (along_channels(call, vector, x) for vector in (factor, shift))
    result = apply(build, "Add", apply(build, "Mul", wide, factor), shift)
    return result._replace(wire=build.cast(result.wire, x.dtype))
