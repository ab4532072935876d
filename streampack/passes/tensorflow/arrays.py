"""Shapes, joining and padding, and the ops that make a tensor."""

import numpy as np

from streampack.passes.building.builder import INT64, Builder
from streampack.passes.building.wires import UnsupportedError, Value, Wire, inverse, is_small
from streampack.passes.tensorflow.call import TF_INT32, TF_INT64, Call, Result, translates
from streampack.passes.tensorflow.convolutions import keeping_other_sizes, pending
from streampack.passes.tensorflow.reductions import without_axes

# As TensorFlow's: adding 1 to it must not round to 2, which dropout counts on.
_BELOW_ONE = 1 - 2**-23


@translates("Shape ShapeN")
def shape(call: Call) -> Result:
    return [
        call.build.cast(call.build.shape(value), call.dtype("out_type", TF_INT32)) for value in call.inputs
    ]


@translates("Size")
def size(call: Call) -> Result:
    count = call.build("ReduceProd", call.build.shape(call[0]), keepdims=0)
    return call.build.cast(count, call.dtype("out_type", TF_INT32))


@translates("Rank")
def rank(call: Call) -> Result:
    build = call.build
    return build.cast(build("Gather", build.shape(Value(build.shape(call[0]))), 0), call.dtype("", TF_INT32))


@translates("Reshape")
def reshape(call: Call) -> Result:
    x, target = call[0], call.build.indexes(call[1])
    if target.array is not None and x.shape == tuple(target.array.tolist()):
        return x
    if x.order and x.shape:
        long_axes = [axis for axis in x.order if x.shape[axis] != 1]
        x = Value(x.wire) if long_axes == sorted(long_axes) else x
    return call.build.reshape(x, target)


@translates("Transpose ConjugateTranspose")
def transpose(call: Call) -> Result:
    x, given = call[0], call.numbers(1, "order")
    back = inverse(tuple(axis % len(given) for axis in given))
    if x.of_rank(len(back)).wire.is_constant:
        return call.build.wire(x, inverse(back))
    return pending(x.wire, tuple(back[axis] for axis in x.order or range(x.rank)))


@translates("Squeeze")
def squeeze(call: Call) -> Result:
    x, axes = call[0], call.attribute("squeeze_dims", [])
    if not axes and (x.shape is None or None in x.shape):
        return call.build("Squeeze", x)
    axes = axes or [axis for axis, size in enumerate(x.sizes) if size == 1]
    return (
        without_axes(call.build("Squeeze", x.wire, [x.axis(axis) for axis in axes]), x, axes) if axes else x
    )


@translates("ExpandDims")
def expand(call: Call) -> Result:
    x, axis = call[0], int(np.ravel(call.numbers(1, "axis"))[0])
    if x.wire.view and not is_small(x.shape):
        return call.build.reshape(x, list(np.expand_dims(np.broadcast_to(0, x.wire.view.shape), axis).shape))
    if x.order is None:
        return call.build("Unsqueeze", x, [axis])
    # Keras makes a 1-D convolution a 2-D one in this way, so the channels stay where they are.
    axis = range(x.rank + 1)[axis]
    order = [old + (old >= axis) for old in x.order]
    place = order.index(axis + 1) if axis + 1 in order[2:] else len(order)
    order.insert(place, axis)
    return pending(call.build("Unsqueeze", x.wire, [place]), tuple(order))


@translates("Concat ConcatV2")
def concatenate(call: Call) -> Result:
    is_first = call.node.op == "Concat"
    axis = call.numbers(0 if is_first else -1, "axis")
    wires, order = call.build.aligned(call.inputs[1:] if is_first else call.inputs[:-1])
    return Value(call.build("Concat", *wires, axis=Value(wires[0], order).axis(axis)), order)


@translates("Pack")
def stack(call: Call) -> Result:
    axis = call.attribute("axis", 0)
    return call.build("Concat", *(call.build("Unsqueeze", value, [axis]) for value in call.inputs), axis=axis)


@translates("Tile")
def tile(call: Call) -> Result:
    x, repeats = call[0], call.build.indexes(call[1])
    return x._replace(
        wire=call.build("Tile", x.wire, call.build("Gather", repeats, x.order) if x.order else repeats)
    )


@translates("Pad PadV2 MirrorPad")
def pad(call: Call) -> Result:
    build, x, mode = call.build, call[0], call.attribute("mode", "CONSTANT")
    pairs = build.cast(call[1], INT64)
    pairs = build("Gather", pairs, x.order) if x.order else pairs
    if mode == "SYMMETRIC":
        if pairs.array is None:
            raise UnsupportedError("its paddings must be constant")
        return x._replace(wire=_mirrored(build, x.wire, pairs.array.tolist()))
    pads = build.indexes(build.wire(pairs, (1, 0)))
    result = build("Pad", x.wire, pads, *call.inputs[2:], mode=mode.lower())
    if known := build.known(pads):
        count = len(known) // 2
        keeping_other_sizes(result, x.wire, [axis for axis in range(count) if known[axis::count] != [0, 0]])
    return x._replace(wire=result)


def _mirrored(build: Builder, x: Wire, pairs: list[list[int]]) -> Wire:
    for axis, (before, after) in enumerate(pairs):
        head = [build("Slice", x, [before - 1], [-(2**63)], [axis], [-1])] if before else []
        tail = [build("Slice", x, [-1], [-after - 1], [axis], [-1])] if after else []
        x = build("Concat", *head, x, *tail, axis=axis) if before or after else x
    return x


def _filled(build: Builder, number: Wire | Value, sizes: Wire) -> Wire:
    return build.shaped(build("Expand", number, sizes), sizes)


@translates("Fill")
def fill(call: Call) -> Result:
    return _filled(call.build, call[1], call.build.indexes(call[0]))


@translates("BroadcastTo")
def broadcast(call: Call) -> Result:
    return _filled(call.build, call[0], call.build.indexes(call[1]))


@translates("BroadcastArgs")
def broadcast_shape(call: Call) -> Result:
    build, shapes = call.build, [call.build.indexes(value) for value in call.inputs]
    lengths = [build.shape(Value(sizes)) for sizes in shapes]
    longest = build("Max", *lengths)
    left, right = (
        build.join(_filled(build, build.constant(1), build("Sub", longest, length)), sizes)
        for sizes, length in zip(shapes, lengths, strict=True)
    )
    # Not the larger of the two: 1 broadcasts to 0.
    return build.cast(build("Where", build("Equal", left, 1), right, left), call[0].dtype)


@translates("ZerosLike OnesLike")
def fill_like(call: Call) -> Result:
    x = call[0]
    return x._replace(
        wire=_filled(call.build, call.like(call.node.op == "OnesLike"), call.build.shape(Value(x.wire)))
    )


@translates("RandomUniform RandomStandardNormal")
def random(call: Call) -> Result:
    build, dtype = call.build, call.dtype("dtype")
    zeros = _filled(build, build.constant(0, dtype), build.indexes(call[0]))
    return (
        build("RandomUniformLike", zeros, high=_BELOW_ONE)
        if call.node.op == "RandomUniform"
        else build("RandomNormalLike", zeros)
    )


@translates("Multinomial")
def sample(call: Call) -> Result:
    dtype = call.dtype("output_dtype", TF_INT64)
    return call.build("Multinomial", call[0], sample_size=call.numbers(1, "count"), dtype=dtype.onnx)


@translates("LinSpace")
def evenly_spaced(call: Call) -> Result:
    build, (start, stop, _) = call.build, call.inputs
    return build(
        "Add",
        start,
        build("Mul", build("Sub", stop, start), call.like(np.linspace(0, 1, call.numbers(2, "count")))),
    )


@translates("Range")
def count_up(call: Call) -> Result:
    return call.build("Range", *call.inputs)


@translates("OneHot")
def one_hot(call: Call) -> Result:
    """Not ONNX's OneHot, which counts negative indexes from the end."""
    build, (indexes, depth, on, off), axis = call.build, call.inputs, call.attribute("axis", -1)
    classes = build("Range", 0, build.cast(depth, INT64), 1)
    if axis != -1 and axis < indexes.rank:
        classes = build("Unsqueeze", classes, list(range(1, indexes.rank - axis + 1)))
    is_hit = build("Equal", build("Unsqueeze", build.cast(indexes, INT64), [axis]), classes)
    return build(
        "Gather",
        build("Concat", build("Unsqueeze", off, [0]), build("Unsqueeze", on, [0]), axis=0),
        build.cast(is_hit, INT64),
    )


@translates("MatrixBandPart")
def band(call: Call) -> Result:
    result = call.build.wire(call[0])
    for index, is_upper, sign in ((1, 1, -1), (2, 0, 1)):
        if (width := call.numbers(index, "width")) >= 0:
            result = call.build("Trilu", result, sign * width, upper=is_upper)
    return result
