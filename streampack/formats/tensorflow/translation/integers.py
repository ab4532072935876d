"""Integer arithmetic that is exact, and that wraps around as TensorFlow's does.

ONNX Runtime computes the powers and the reductions of integers in f64, which rounds above 2^53 and saturates.
"""

from typing import Any

import numpy as np

from streampack.core import dtypes
from streampack.formats.tensorflow.translation.widening import UINT64, is_for_onnxruntime, is_unsigned
from streampack.graph.building.builder import INT64, Builder
from streampack.graph.building.wires import UnsupportedError, Value, Wire

_F64 = dtypes.BY_NAME["float64"]
# A sum of 2^31 digits of this base is still exact in f64, and three digits hold an int64.
_BASE = 2**22


def check_divisor(y: Wire) -> None:
    if y.array is not None and not y.array.all():
        raise UnsupportedError("it divides an integer by zero")


def divide(build: Builder, x: Wire, y: Wire) -> Wire:
    """Rounds toward zero."""
    check_divisor(y)
    if not is_for_onnxruntime(build):
        return build("Div", x, y)
    if x.array is not None and x.array.size == 1 and x.array.item() == 1 and not y.is_constant:
        # ONNX Runtime turns (1 / y) * z into z / y, also for integers.
        return build("Mul", y, build.cast(build("Equal", build("Abs", y), x), y.dtype))
    if y.dtype != INT64 or (y.array is not None and not (y.array == -1).any()):
        return build("Div", x, y)
    # Dividing the least int64 by -1 would crash the process, so the divisor's sign is applied afterwards.
    sign = build("Where", build("Equal", y, -1), -1, 1)
    return build("Mul", build("Div", x, build("Mul", y, sign)), sign)


def floor_divide(build: Builder, x: Wire, y: Wire) -> Wire:
    quotient = divide(build, x, y)
    if is_unsigned(x.dtype):
        return quotient
    # The two remainders differ by y where the quotient was rounded up. Taking one from x could overflow.
    excess = build("Sub", build("Mod", x, y), build("Mod", x, y, fmod=1))
    return build("Sub", quotient, build("Div", excess, y))


def power(build: Builder, x: Wire, y: Wire) -> Wire:
    """Raise x to y by repeated squaring, with one round for each bit that the exponent can have."""
    known = y.array
    if known is not None and (known < 0).any():
        raise UnsupportedError("it raises an integer to a negative power")
    if not is_for_onnxruntime(build):
        return build("Pow", x, y)
    one, two = (build.constant(number, x.dtype) for number in (1, 2))
    result = None
    for _ in range(y.dtype.bits - 1 if known is None else int(known.max(initial=1)).bit_length()):
        factor = build("Where", build("Equal", build("Mod", y, two), one), x, one)
        result = build("Mul", result, factor) if result else factor
        x, y = build("Mul", x, x), build("Div", y, two)
    assert result
    return result


def reduce(build: Builder, op: str, x: Wire, axes: Wire, **attributes: Any) -> Wire:
    """Apply any of ONNX's reductions to integers."""
    if op in ("ReduceMax", "ReduceMin") or not is_for_onnxruntime(build):
        return build(op, x, axes, **attributes)
    if op == "ReduceProd":
        return build.cast(_product(build, build.cast(x, INT64), axes, **attributes), x.dtype)
    total = _sum(build, build("Mul", x, x) if op == "ReduceL2" else x, axes, **attributes)
    if op == "ReduceL2":
        total = build("Sqrt", build.cast(build.cast(total, x.dtype), _F64))
    elif op == "ReduceMean":
        before, after = (
            build("Max", build("ReduceProd", build.shape(Value(wire)), keepdims=0), 1) for wire in (x, total)
        )
        count, wide = build("Max", build("Div", before, after), 1), UINT64 if is_unsigned(x.dtype) else INT64
        total = build("Div", build.cast(total, wide), build.cast(count, wide))
    return build.cast(total, x.dtype)


def _sum(build: Builder, x: Wire, axes: Wire, **attributes: Any) -> Wire:
    """Sum as int64. Integers of 32 bits or more are split into digits of _BASE, to keep each sum exact."""
    rest, digits = build.cast(x, INT64), []
    for _ in range(x.dtype.bits // 32):
        higher = build("Div", rest, _BASE)
        digits.append(build("Sub", rest, build("Mul", higher, _BASE)))
        rest = higher
    total = build("ReduceSum", rest, axes, **attributes)
    for digit in reversed(digits):
        total = build("Add", build("Mul", total, _BASE), build("ReduceSum", digit, axes, **attributes))
    return total


def _product(build: Builder, x: Wire, axes: Wire, **attributes: Any) -> Wire:
    """Each axis of a known length is halved by a Mul, until one element is left."""
    known = [] if axes.array is None or x.shape is None else np.ravel(axes.array).tolist()
    lengths = [Value(x).sizes[axis] or 0 for axis in known]
    if not lengths or not all(lengths):
        return build("ReduceProd", x, axes, **attributes)
    for axis, length in zip(known, lengths, strict=True):
        while length > 1:
            half, odd = divmod(length, 2)
            left, right, *rest = build.several("Split", 2 + odd, x, [half, half, 1][: 2 + odd], axis=axis)
            x, length = build("Mul", left, right), half + odd
            x = build("Concat", x, *rest, axis=axis) if rest else x
    return x if attributes["keepdims"] else build("Squeeze", x, axes)
