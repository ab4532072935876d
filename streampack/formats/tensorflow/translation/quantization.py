"""Dequantize, and the fake quantizations that quantization-aware training leaves in a graph."""

from typing import Any, NamedTuple

import numpy as np

from streampack.core.dtypes import F32
from streampack.formats.tensorflow.translation.call import Call, Result, translates
from streampack.formats.tensorflow.translation.elementwise import apply
from streampack.graph.building import weights
from streampack.graph.building.builder import Builder, weight
from streampack.graph.building.wires import UnsupportedError, Value, Wire, is_small


class _Nudged(NamedTuple):
    """A fake quantization's range, for the tensor or for each channel."""

    low: Wire
    high: Wire
    step: Wire
    # These two are the step and its inverse, but 1 where the step is 0.
    divisor: Wire
    inverse: Wire
    zero: Wire  # how many steps lie below 0


@translates("Dequantize")
def dequantize(call: Call) -> Result:
    build, stored = call.build, call.build.wire(call[0])
    low, high = (np.ravel(call.numbers(index, "range")).astype(np.float32) for index in (1, 2))
    axis = call.attribute("axis", -1)
    count = 1 if axis < 0 else call[0].sizes[axis]
    if len(low) != len(high) or count not in (None, len(low)):
        raise UnsupportedError(
            f"it needs {count} ranges, and has {len(low)} lower and {len(high)} upper ends"
        )
    factors, offsets = _dequantizing(call, np.iinfo(stored.dtype.numpy()), low, high)
    axis = max(axis, 0)
    if (
        stored.tensor
        and not is_small(stored.shape)
        and (tensor := weights.scaled(stored.tensor, axis, factors, offsets))
    ):
        return build.cast(weight(tensor, stored.label), call.dtype("dtype", 1))
    shape = (-1, *[1] * (call[0].rank - axis - 1)) if len(factors) > 1 else ()
    factor, offset = (build.constant(numbers.reshape(shape), F32) for numbers in (factors, offsets))
    return build.cast(
        build("Add", build("Mul", build.cast(stored, F32), factor), offset), call.dtype("dtype", 1)
    )


def _dequantizing(call: Call, limits: Any, low: Any, high: Any) -> tuple[Any, Any]:
    mode = call.attribute("mode", "MIN_COMBINED")
    if mode == "SCALED":
        least = limits.min + call.attribute("narrow_range", False)
        factors = np.maximum(low / least, high / limits.max) if limits.min else high / limits.max
        return factors, np.zeros_like(factors)
    step = (high.astype(float) - low) / (limits.max - limits.min)
    if mode == "MIN_FIRST":
        # For the range of an all-zero tensor, TensorFlow itself gives NaN.
        is_empty = step < np.finfo(np.float32).tiny
        step = np.where(is_empty, 0, step).astype(np.float32)
        steps = low / np.where(is_empty, 1, step)
        low = np.where(is_empty, low, np.trunc(steps + np.copysign(0.5, steps)) * step)
    return step, low - limits.min * step


@translates("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(call: Call) -> Result:
    build, x = call.build, call[0]
    nudged = _nudge(call)
    if build.keeps_limits and x.wire.array is None and (limited := _limited(call, nudged)):
        return limited
    # Of TensorFlow's three kernels one divides, and so takes another step where a value is halfway.
    divides = call.node.op == "FakeQuantWithMinMaxVars"

    def formula(b: Builder, x: Wire, low: Wire, high: Wire, step: Wire, scale: Wire, zero: Wire) -> Wire:
        steps = b("Div" if divides else "Mul", b("Sub", b("Max", b("Min", x, high), low), low), scale)
        level = b("Floor", b("Add", b("Sub", steps, zero), call.like(0.5)))
        if x.array is None:
            return b("Mul", level, step)
        # This formula differs only by rounding, and gives a weight the bytes that existing output folders
        # hold.
        return b("Add", b("Mul", b("Add", level, zero), step), low)

    scale = nudged.divisor if divides else nudged.inverse
    return apply(build, formula, x, *map(Value, (nudged.low, nudged.high, nudged.step, scale, nudged.zero)))


def _nudge(call: Call) -> _Nudged:
    """The range is moved so that zero is one of its steps. A range from 0 to 0 gives only zeros."""
    build = call.build
    if call.inputs[1:]:
        low, high = map(build.wire, call.inputs[1:])
    else:
        low, high = call.like(call.attribute("min", -6)), call.like(call.attribute("max", 6))
    if low.array is not None and high.array is not None:
        is_valid = (low.array < high.array) | ((low.array == 0) & (high.array == 0))
        if not is_valid.all():
            raise UnsupportedError("its range is empty")
    nought, half = call.like(0), call.like(0.5)
    least, most = (
        call.like(call.attribute("narrow_range", False)),
        call.like(2 ** call.attribute("num_bits", 8) - 1),
    )
    count, width = build("Sub", most, least), build("Sub", high, low)
    step = build("Div", width, count)
    # Any width but 0 keeps the divisions finite, and the step of 0 still makes every result 0.
    width = build("Where", build("Equal", width, nought), count, width)
    divisor, inverse = build("Div", width, count), build("Div", count, width)
    point = build("Max", build("Min", build("Sub", least, build("Div", low, divisor)), most), least)
    point = build("Floor", build("Add", point, half))
    low, high = (build("Mul", build("Sub", end, point), step) for end in (least, most))
    zero = build("Floor", build("Sub", half, build("Mul", low, inverse)))
    zero.label = f"{build.label}/zero_point"
    return _Nudged(low, high, step, divisor, inverse, zero)


def _limited(call: Call, nudged: _Nudged) -> Value | None:
    """Only record the range, for a target that quantizes and so rounds itself.

    None if that is not possible.
    """
    x, low, high = call[0].wire, nudged.low.array, nudged.high.array
    if low is None or high is None or (low.ndim and not x.is_constant) or not (high > low).any():
        return None
    if x.tensor and not (is_live := high > low).all():
        if not (tensor := weights.scaled(x.tensor, len(x.tensor.shape) - 1, is_live.astype(np.float32))):
            return None
        x = weight(tensor, x.label)
    return call[0]._replace(wire=call.build.limited(x, float(low.min()), float(high.max())))
