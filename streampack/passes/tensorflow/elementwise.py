"""Arithmetic, activations, comparisons and casts. They work in any pending order of axes."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from streampack.model import dtypes
from streampack.model.dtypes import F32
from streampack.passes.building import linear, weights
from streampack.passes.building.builder import Builder, weight
from streampack.passes.building.wires import UnsupportedError, Value, Wire, is_small
from streampack.passes.tensorflow.call import Call, Result, translates

Formula = Callable[..., Wire]
_BOOL = dtypes.BY_NAME["bool"]


def _like(build: Builder, x: Wire, number: float) -> Wire:
    return build.constant(number, x.dtype)


def _where(b: Builder, condition: Wire, x: Wire, y: Wire) -> Wire:
    if x.dtype == _BOOL:  # which ONNX Runtime's Where lacks
        return b("Or", b("And", condition, x), b("And", b("Not", condition), y))
    return b("Where", condition, x, y)


def _floor_mod(b: Builder, x: Wire, y: Wire) -> Wire:
    if not x.dtype.is_float:
        return b("Mod", x, y)
    rest = b("Mod", x, y, fmod=1)
    return b("Where", b("Less", b("Mul", b("Sign", rest), y), _like(b, x, 0)), b("Add", rest, y), rest)


def _truncated_mod(b: Builder, x: Wire, y: Wire) -> Wire:
    return b("Mod", x, y, fmod=1)


def _floor_div(b: Builder, x: Wire, y: Wire) -> Wire:
    return b("Floor", b("Div", x, y)) if x.dtype.is_float else b("Div", b("Sub", x, b("Mod", x, y)), y)


def _square(b: Builder, x: Wire) -> Wire:
    return b("Mul", x, x)


def _unless_zero(b: Builder, y: Wire, result: Wire) -> Wire:
    return b("Where", b("Equal", y, _like(b, y, 0)), _like(b, y, 0), result)


def _sum(b: Builder, *wires: Wire) -> Wire:
    return reduce(partial(b, "Add"), wires)


def _clip(b: Builder, x: Wire, low: Wire, high: Wire) -> Wire:
    return b("Max", b("Min", x, high), low)


def _expm1(b: Builder, x: Wire) -> Wire:
    return b("Mul", b("Tanh", b("Mul", x, _like(b, x, 0.5))), b("Add", b("Exp", x), _like(b, x, 1)))


def _log1p(b: Builder, x: Wire) -> Wire:
    """With the rounding of 1 + x divided out, so that small values keep their digits."""
    one = _like(b, x, 1)
    shifted = b("Add", x, one)
    ratio = b("Div", x, b("Sub", shifted, one))
    return b(
        "Where",
        b("Equal", shifted, one),
        x,
        b("Mul", b("Log", shifted), b("Where", b("IsNaN", ratio), one, ratio)),
    )


_SAME = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Equal Erf Exp Floor Greater Less Log Neg Pow
    Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh
"""
_RENAMED = {
    **{name: name for name in _SAME.split()},
    "Maximum": "Max",
    "Minimum": "Min",
    "Inv": "Reciprocal",
    "Rint": "Round",
    "IsNan": "IsNaN",
    "IsInf": "IsInf",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
    "LogicalNot": "Not",
}
_UNARY: dict[str, Callable[[Builder, Wire], Wire]] = {
    "Erfc": lambda b, x: b("Sub", _like(b, x, 1), b("Erf", x)),
    "Expm1": _expm1,
    "IsFinite": lambda b, x: b("Less", b("Abs", x), _like(b, x, np.inf)),
    "Log1p": _log1p,
    "Relu6": lambda b, x: b("Clip", x, _like(b, x, 0), _like(b, x, 6)),
    "Rsqrt": lambda b, x: b("Reciprocal", b("Sqrt", x)),
    "Square": _square,
}
_BINARY: dict[str, Callable[[Builder, Wire, Wire], Wire]] = {
    "DivNoNan": lambda b, x, y: _unless_zero(b, y, b("Div", x, y)),
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "MulNoNan": lambda b, x, y: _unless_zero(b, y, b("Mul", x, y)),
    "NotEqual": lambda b, x, y: b("Not", b("Equal", x, y)),
    "SquaredDifference": lambda b, x, y: _square(b, b("Sub", x, y)),
    "Mod": _truncated_mod,
    "TruncateMod": _truncated_mod,
}
_FORMULAS: dict[str, Formula] = {**_UNARY, **_BINARY, "AddN": _sum, "ClipByValue": _clip, "SelectV2": _where}


def apply(build: Builder, formula: Formula | str, *values: Value) -> Value:
    wires, order = build.aligned(values)
    return Value(build(formula, *wires) if isinstance(formula, str) else formula(build, *wires), order)


@translates(" ".join((*_RENAMED, *_FORMULAS)))
def by_table(call: Call) -> Result:
    return apply(call.build, _RENAMED.get(call.node.op) or _FORMULAS[call.node.op], *call.inputs)


@translates("Add AddV2")
def add(call: Call) -> Result:
    for value, other in (call.inputs, call.inputs[::-1]):
        if (offsets := linear.per_channel(value, other)) is not None:
            return linear.fold_offset(call.build, value, offsets, other.wire)
    return apply(call.build, "Add", *call.inputs)


@translates("Sub")
def subtract(call: Call) -> Result:
    if (offsets := linear.per_channel(call[0], call[1])) is not None:
        return linear.fold_offset(call.build, call[0], -offsets)
    return apply(call.build, "Sub", *call.inputs)


@translates("Mul")
def multiply(call: Call) -> Result:
    for value, other in (call.inputs, call.inputs[::-1]):
        factors = linear.per_channel(value, other)
        if factors is not None and (folded := linear.fold_factor(call.build, value, factors)):
            return folded
    return apply(call.build, "Mul", *call.inputs)


@translates("RealDiv Div")
def divide(call: Call) -> Result:
    divisors = linear.per_channel(call[0], call[1])
    is_safe = divisors is not None and (np.abs(divisors) >= np.finfo(np.float32).tiny).all()
    folded = (
        linear.fold_factor(call.build, call[0], 1 / divisors) if divisors is not None and is_safe else None
    )
    return folded or apply(call.build, "Div", *call.inputs)


@translates("TruncateDiv")
def truncating_divide(call: Call) -> Result:
    if call[0].dtype.is_float:
        raise UnsupportedError("it works on floats")
    return apply(call.build, "Div", *call.inputs)


def along_channels(call: Call, vector: Value, x: Value) -> Value:
    """So that it broadcasts along the channels that data_format names."""
    if not call.attribute("data_format", "").startswith("NC") or x.rank <= 2:
        return vector
    return Value(call.build("Unsqueeze", vector, list(range(1, x.rank - 1))))


@translates("BiasAdd BiasAddV1")
def add_bias(call: Call) -> Result:
    x, bias = call.inputs
    is_first = call.attribute("data_format", "").startswith("NC")
    if (offsets := linear.per_channel(x, bias, 1 if is_first else -1)) is not None:
        return linear.fold_offset(call.build, x, offsets, bias.wire)
    return apply(call.build, "Add", x, along_channels(call, bias, x))


@translates("LeakyRelu")
def leaky_relu(call: Call) -> Result:
    return call[0]._replace(wire=call.build("LeakyRelu", call[0].wire, alpha=call.attribute("alpha", 0.2)))


@translates("Select")
def select(call: Call) -> Result:
    """Unlike SelectV2, it applies a vector of conditions to the first axis."""
    condition, x, y = call.inputs
    if condition.rank == 1 and x.rank > 1:
        condition = Value(call.build("Unsqueeze", condition, list(range(1, x.rank))))
    return apply(call.build, _where, condition, x, y)


@translates("Cast")
def cast(call: Call) -> Result:
    if call.attribute("Truncate", False) and call.dtype("DstT").is_float and call[0].dtype.is_float:
        raise UnsupportedError("it truncates")
    return call[0]._replace(wire=call.build.cast(call[0].wire, call.dtype("DstT")))


@translates("Dequantize")
def dequantize(call: Call) -> Result:
    build, stored = call.build, call.build.wire(call[0])
    low, high = (np.ravel(call.numbers(index, "range")).astype(np.float32) for index in (1, 2))
    factors, offsets = _dequantizing(call, np.iinfo(stored.dtype.numpy()), low, high)
    axis = max(call.attribute("axis", -1), 0)
    if (
        stored.view
        and not is_small(stored.shape)
        and (view := weights.scaled(stored.view, axis, factors, offsets))
    ):
        return build.cast(weight(view, stored.label), call.dtype("dtype", 1))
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
    given = [call.numbers(index, "range") for index in (1, 2)] if call.inputs[1:] else []
    low, high = np.array(given or [call.attribute("min", -6), call.attribute("max", 6)], np.float32)
    if np.any(low >= high):
        raise UnsupportedError("its range is empty")
    least, most = (
        np.float32(call.attribute("narrow_range", False)),
        np.float32(2 ** call.attribute("num_bits", 8) - 1),
    )
    step = (high - low) / (most - least)
    # The range is moved so that zero is one of its steps.
    zero = np.floor(np.clip(least - low / step, least, most) + 0.5)
    numbers = (least - zero) * step, (most - zero) * step, step, (most - least) / (high - low)
    if call.build.keeps_limits and call[0].wire.array is None and (call[0].wire.is_constant or not low.ndim):
        return call[0]._replace(
            wire=call.build.limited(call[0].wire, float(np.min(numbers[0])), float(np.max(numbers[1])))
        )

    def formula(b: Builder, x: Wire, low: Wire, high: Wire, step: Wire, inverse: Wire) -> Wire:
        shifted = b("Sub", b("Max", b("Min", x, high), low), low)
        return b(
            "Add", b("Mul", b("Floor", b("Add", b("Mul", shifted, inverse), _like(b, x, 0.5))), step), low
        )

    return apply(call.build, formula, call[0], *(Value(call.like(number)) for number in numbers))
