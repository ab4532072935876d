"""Pooling, and the patches that a window covers."""

from functools import partial, reduce

import numpy as np

from streampack.formats.tensorflow.translation.call import Call, Result, filled, pending, translates
from streampack.formats.tensorflow.translation.widening import is_integer
from streampack.formats.tensorflow.translation.windows import Window, spatial, to_channels_first
from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import UnsupportedError, Value, Wire


@translates("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D")
def pool(call: Call) -> Result:
    build, (x, order, _) = (
        call.build,
        to_channels_first(call, call[0], 5 if call.node.op.endswith("3D") else 4),
    )
    given = [call.numbers(index, "window") for index in (1, 2)] if call.inputs[1:] else []
    lengths, strides = given or map(call.attribute, ("ksize", "strides"))
    is_max = call.node.op.startswith("Max")
    if is_max and len(order) == 4 and lengths == strides and np.prod(lengths) == lengths[order[1]] > 1:
        return pending(_over_channels(build, x, lengths[order[1]]), order)
    window = Window.of(call, order, spatial(lengths, order), strides)
    if empty := window.empty_result(build, x):
        return pending(empty, order)
    op = partial(
        build, "MaxPool" if is_max else "AveragePool", kernel_shape=window.lengths, strides=window.strides
    )
    least = np.iinfo(x.dtype.numpy()).min if is_integer(x.dtype) else -np.inf
    if is_max and is_integer(x.dtype) and x.dtype.bits > 8:  # which ONNX's MaxPool does not take
        parts = window.slices(build, window.padded(build, x, call.like(least)))
        return pending(reduce(partial(build, "Max"), parts), order)
    if (padding := window.padding(call, x)) is not None:
        return pending(op(x, **padding), order)
    if is_max:
        return pending(op(window.padded(build, x, call.like(least))), order)
    # The padding does not count, so each average is divided by the share of its window that is not padding.
    ones = filled(
        build, call.like(1), build.join([1, 1], build("Gather", build.shape(Value(x)), window.axes))
    )
    return pending(build("Div", op(window.padded(build, x)), op(window.padded(build, ones))), order)


def _over_channels(build: Builder, x: Wire, length: int) -> Wire:
    if (channels := Value(x).sizes[1]) is not None and channels % length:
        raise UnsupportedError(f"its window of {length} does not divide its {channels} channels")
    parts = (build("Slice", x, [start], [2**62], [1], [length]) for start in range(length))
    return reduce(partial(build, "Max"), parts)


@translates("ExtractImagePatches")
def patches(call: Call) -> Result:
    build, (x, order, _) = call.build, to_channels_first(call, call[0], 4)
    lengths = spatial(call.attribute("ksizes"), order)
    window = Window.of(call, order, lengths, call.attribute("strides"), call.attribute("rates"))
    return pending(build("Concat", *window.slices(build, window.padded(build, x)), axis=1), order)
