"""Shapes, joining and padding."""

import numpy as np

from streampack.formats.tensorflow.translation.call import (
    TF_INT32,
    Call,
    Result,
    distinct_axes,
    filled,
    keeping_other_sizes,
    pending,
    translates,
)
from streampack.formats.tensorflow.translation.reductions import without_axes
from streampack.graph.building.builder import INT64, Builder
from streampack.graph.building.wires import UnsupportedError, Value, Wire, inverse, is_small

# A band of this width holds any matrix.
_WIDEST = 2**31


@translates("Shape ShapeN VariableShape")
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
    if target.array is not None and 0 in target.array and -1 in target.array:
        # ONNX allows no -1 beside a 0. TensorFlow infers the missing size from those that are not 0.
        build = call.build
        count = build("ReduceProd", build("Max", build.shape(x), 1))
        missing = build("Div", count, int(np.maximum(target.array, 1).prod()))
        target = build("Where", build("Equal", target, -1), missing, target)
    if x.order and x.shape:
        non_unit_axes = [axis for axis in x.order if x.shape[axis] != 1]
        x = Value(x.wire) if non_unit_axes == sorted(non_unit_axes) else x
    return call.build.reshape(x, target)


@translates("Transpose ConjugateTranspose")
def transpose(call: Call) -> Result:
    x, given = call[0], call.numbers(1, "order")
    if sorted(axis + len(given) * (axis < 0) for axis in given) != list(range(x.of_rank(len(given)).rank)):
        raise UnsupportedError(f"{given} is no order of its input's {x.rank} axes")
    if call.node.op == "ConjugateTranspose" and x.dtype.name.startswith("complex"):
        raise UnsupportedError("ONNX cannot conjugate complex numbers")
    back = inverse(tuple(axis % len(given) for axis in given))
    if x.wire.is_constant:
        return call.build.wire(x, inverse(back))
    return pending(x.wire, tuple(back[axis] for axis in x.order or range(x.rank)))


@translates("Squeeze")
def squeeze(call: Call) -> Result:
    x, axes = call[0], distinct_axes(call.attribute("squeeze_dims", []), call[0])
    if not axes and (x.shape is None or None in x.shape):
        return call.build("Squeeze", x)
    axes = axes or [axis for axis, size in enumerate(x.sizes) if size == 1]
    return (
        without_axes(call.build("Squeeze", x.wire, [x.axis(axis) for axis in axes]), x, axes) if axes else x
    )


@translates("ExpandDims")
def expand(call: Call) -> Result:
    x, given = call[0], call.build.indexes(call[1])
    if given.array is None:
        result = call.build("Unsqueeze", x, given)
        result.shape = None if x.shape is None else (None,) * (x.rank + 1)
        return result
    (axis,) = given.array.tolist()
    if x.shape is not None and not -x.rank - 1 <= axis <= x.rank:
        raise UnsupportedError(f"its result has rank {x.rank + 1}, and so no axis {axis}")
    if x.wire.tensor and not is_small(x.shape):
        return call.build.reshape(
            x, list(np.expand_dims(np.broadcast_to(0, x.wire.tensor.shape), axis).shape)
        )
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
    axis = call.axis(0 if is_first else -1, call[is_first])
    wires, order = call.build.aligned(call.inputs[1:] if is_first else call.inputs[:-1])
    return Value(call.build("Concat", *wires, axis=Value(wires[0], order).axis(axis)), order)


@translates("Pack")
def stack(call: Call) -> Result:
    axis = call.attribute("axis", 0)
    return call.build("Concat", *(call.build("Unsqueeze", value, [axis]) for value in call.inputs), axis=axis)


@translates("Tile")
def tile(call: Call) -> Result:
    x, repeats = call[0], call.build.indexes(call[1])
    if repeats.shape == (0,):
        return x
    return x._replace(
        wire=call.build("Tile", x.wire, call.build("Gather", repeats, x.order) if x.order else repeats)
    )


@translates("Pad PadV2 MirrorPad")
def pad(call: Call) -> Result:
    build, x, mode = call.build, call[0], call.attribute("mode", "CONSTANT")
    pairs = build.cast(call[1], INT64)
    if x.shape == () or pairs.shape == (0, 2):  # ONNX Runtime pads no scalar.
        return x
    pairs = build("Gather", pairs, x.order) if x.order else pairs
    if pairs.array is not None:
        _check_paddings(x.wire, pairs.array.tolist(), mode)
    if mode == "SYMMETRIC":
        return x._replace(wire=_mirrored(build, x.wire, pairs))
    pads = build.indexes(build.wire(pairs, (1, 0)))
    result = build("Pad", x.wire, pads, *call.inputs[2:], mode=mode.lower())
    if known := build.known(pads):
        count = len(known) // 2
        keeping_other_sizes(result, x.wire, [axis for axis in range(count) if known[axis::count] != [0, 0]])
    return x._replace(wire=result)


def _check_paddings(x: Wire, pairs: list[list[int]], mode: str) -> None:
    for pair, size in zip(pairs, x.shape or [None] * len(pairs), strict=True):
        if min(pair) < 0:
            raise UnsupportedError(f"its paddings {pair} are negative")
        if mode != "CONSTANT" and size is not None and max(pair) > max(0, size - (mode == "REFLECT")):
            raise UnsupportedError(f"its paddings {pair} are more than an axis of {size} can mirror")


def _mirrored(build: Builder, x: Wire, pairs: Wire) -> Wire:
    if pairs.array is not None:
        for axis, (before, after) in enumerate(pairs.array.tolist()):
            head = [build("Slice", x, [before - 1], [-(2**63)], [axis], [-1])] if before else []
            tail = [build("Slice", x, [-1], [-after - 1], [axis], [-1])] if after else []
            x = build("Concat", *head, x, *tail, axis=axis) if before or after else x
        return x
    for axis in range((pairs.shape or (None,))[0] or Value(x).rank):
        size, pair = build("Gather", build.shape(Value(x)), axis), build("Gather", pairs, axis)
        start, stop = build("Neg", build("Gather", pair, 0)), build("Add", size, build("Gather", pair, 1))
        places = build("Range", start, stop, 1)
        # The place -1 repeats the first element, and the place `size` the last one.
        places = build("Max", places, build("Sub", -1, places))
        places = build("Min", places, build("Sub", build("Add", size, size), build("Add", places, 1)))
        x = build("Gather", x, places, axis=axis)
    return x


@translates("BroadcastTo")
def broadcast(call: Call) -> Result:
    x, sizes = call[0], call.build.indexes(call[1])
    # ONNX's Expand would also broadcast the shape to the input.
    if x.shape is not None and (wanted := call.build.known(sizes)) is not None:
        pairs = zip(reversed(x.shape), reversed(wanted), strict=False)
        if x.rank > len(wanted) or any(new is not None and old not in (None, 1, new) for old, new in pairs):
            raise UnsupportedError(f"its input of {list(x.shape)} does not broadcast to {wanted}")
    return filled(call.build, x, sizes)


@translates("BroadcastArgs")
def broadcast_shape(call: Call) -> Result:
    build, shapes = call.build, [call.build.indexes(value) for value in call.inputs]
    pairs = zip(*(reversed(build.known(sizes) or []) for sizes in shapes), strict=False)
    if any(len({*pair} - {None, 1}) > 1 for pair in pairs):
        raise UnsupportedError("its two shapes do not broadcast")
    lengths = [build.shape(Value(sizes)) for sizes in shapes]
    longest = build("Max", *lengths)
    left, right = (
        build.join(filled(build, build.constant(1), build("Sub", longest, length)), sizes)
        for sizes, length in zip(shapes, lengths, strict=True)
    )
    # The result is not the larger of the two sizes, because 1 broadcasts to 0.
    return build.cast(build("Where", build("Equal", left, 1), right, left), call[0].dtype)


@translates("MatrixBandPart")
def band(call: Call) -> Result:
    build, result = call.build, call.build.wire(call[0])
    for index, is_upper, sign in ((1, 1, -1), (2, 0, 1)):
        width = build.cast(call[index], INT64)
        if width.array is None or width.array >= 0:
            width = build("Where", build("Less", width, 0), _WIDEST, width)
            result = build("Trilu", result, build("Mul", width, sign), upper=is_upper)
    return result
