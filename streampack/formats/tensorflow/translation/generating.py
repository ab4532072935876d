"""The ops that make a tensor: fills, sequences, one-hot vectors and random numbers."""

import numpy as np

from streampack.core.dtypes import F32
from streampack.formats.tensorflow.translation.call import TF_INT64, Call, Result, filled, translates
from streampack.formats.tensorflow.translation.widening import is_integer, rounded
from streampack.graph.building.builder import INT64, Builder
from streampack.graph.building.wires import Array, UnsupportedError, Value, Wire
from streampack.graph.element_types import TO_ONNX

# The upper ends of uniform numbers, as in TensorFlow. Dropout needs 1 plus such a number not to round to 2.
_BELOW_ONE = {"bfloat16": 1 - 2**-7, "float16": 1 - 2**-10}
_BELOW_ONE_IN_F32 = 1 - 2**-23


def _scalar(build: Builder, value: Value) -> Wire:
    """The value as a scalar. TensorFlow also accepts a vector of one element for it."""
    return build("Squeeze", value) if value.shape else build.wire(value)


@translates("Fill")
def fill(call: Call) -> Result:
    return filled(call.build, _scalar(call.build, call[1]), call.build.indexes(call[0]))


@translates("ZerosLike OnesLike")
def fill_like(call: Call) -> Result:
    x = call[0]
    return x._replace(
        wire=filled(call.build, call.like(call.node.op == "OnesLike"), call.build.shape(Value(x.wire)))
    )


@translates("RandomUniform RandomStandardNormal")
def random(call: Call) -> Result:
    build, dtype = call.build, call.dtype("dtype")
    zeros = filled(build, build.constant(0, dtype if dtype.bits > 16 else F32), build.indexes(call[0]))
    if call.node.op == "RandomStandardNormal":
        return build.cast(build("RandomNormalLike", zeros), dtype)
    high = _BELOW_ONE.get(dtype.name, _BELOW_ONE_IN_F32)
    return build.cast(build("RandomUniformLike", zeros, high=high), dtype)


@translates("Multinomial")
def sample(call: Call) -> Result:
    dtype = call.dtype("output_dtype", TF_INT64)
    return call.build("Multinomial", call[0], sample_size=call.numbers(1, "count"), dtype=TO_ONNX[dtype])


@translates("LinSpace")
def evenly_spaced(call: Call) -> Result:
    build, (start, stop, _) = call.build, call.inputs
    count = build.cast(call[2], INT64)
    if count.array is None:
        places, last = (
            build.cast(wire, start.dtype) for wire in (build("Range", 0, count, 1), build("Sub", count, 1))
        )
        shares = build("Div", places, last)
    elif count.array < 1:
        raise UnsupportedError(f"its count of {count.array} is not positive")
    else:
        shares = call.like(np.linspace(0, 1, int(count.array)))
    line = build("Add", start, build("Mul", build("Sub", stop, start), shares))
    # The ends are exact, also where the distance between them is rounded or infinite.
    result = build("Pad", build("Pad", build("Slice", line, [1], [-1]), [1, 0], start), [0, 1], stop)
    if count.array is None or count.array == 1:
        result = build("Slice", result, [0], build.indexes(count))
    return _as_stored(call, result, line.array)


def _as_stored(call: Call, exact: Wire, stored: Array | None) -> Wire:
    """Prefer the numbers `stored` to a constant `exact` where the two differ only by rounding.

    Existing output folders hold `stored`, so this keeps their bytes the same.
    """
    if exact.array is None:
        return exact
    if stored is not None and stored.shape == exact.shape and exact.dtype.bits > 16:
        tolerance = 4 * np.finfo(exact.array.dtype).eps
        return call.like(stored if np.allclose(stored, exact.array, tolerance, 0) else exact.array)
    return call.like(exact.array)


@translates("Range")
def count_up(call: Call) -> Result:
    build, dtype = call.build, call[0].dtype
    start, limit, delta = wires = [_scalar(build, value) for value in call.inputs]
    known = [wire.array.item() for wire in wires if wire.array is not None]
    if len(known) == 3 and not (
        known[0] <= known[1] if known[2] > 0 else known[0] >= known[1] and known[2] < 0
    ):
        raise UnsupportedError(f"steps of {known[2]:g} do not lead from {known[0]:g} to {known[1]:g}")
    if is_integer(dtype):
        return build("Range", start, limit, delta)
    # ONNX's Range counts in f64, which can give one element more, and its errors add up from step to step.
    count = rounded(build, "Ceil", rounded(build, "Div", rounded(build, "Sub", limit, start), delta))
    if count.array is not None and not float(count.array) < 2**62:
        raise UnsupportedError("it has no end")
    places = build.cast(build("Range", 0, build.cast(count, INT64), 1), dtype)
    result = rounded(build, "Add", start, rounded(build, "Mul", places, delta))
    return _as_stored(call, result, np.arange(*known) if result.is_constant else None)


@translates("OneHot")
def one_hot(call: Call) -> Result:
    """Compare with a range of classes. ONNX's OneHot would count negative indexes from the end."""
    build, (indexes, depth, on, off), axis = call.build, call.inputs, call.attribute("axis", -1)
    if depth.wire.array is not None and depth.wire.array < 0:
        raise UnsupportedError(f"its depth of {depth.wire.array} is negative")
    classes = build("Range", 0, build.cast(depth, INT64), 1)
    if axis != -1 and axis < indexes.rank:
        classes = build("Unsqueeze", classes, list(range(1, indexes.rank - axis + 1)))
    is_hit = build("Equal", build("Unsqueeze", build.cast(indexes, INT64), [axis]), classes)
    return build(
        "Gather",
        build("Concat", build("Unsqueeze", off, [0]), build("Unsqueeze", on, [0]), axis=0),
        build.cast(is_hit, INT64),
    )
