"""Arithmetic, activations, comparisons and casts. They work in any pending order of axes."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from streampack.formats.tensorflow.translation import integers
from streampack.formats.tensorflow.translation.call import Call, Result, translates
from streampack.formats.tensorflow.translation.widening import (
    BOOL,
    is_for_onnxruntime,
    is_integer,
    is_unsigned,
    rounded,
)
from streampack.graph.building import linear
from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import UnsupportedError, Value, Wire

Formula = Callable[..., Wire]
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def _like(build: Builder, x: Wire, number: float) -> Wire:
    return build.constant(number, x.dtype)


def _where(b: Builder, condition: Wire, x: Wire, y: Wire) -> Wire:
    if x.dtype == BOOL:  # which ONNX Runtime's Where lacks
        return b("Or", b("And", condition, x), b("And", b("Not", condition), y))
    return b("Where", condition, x, y)


def _floor_mod(b: Builder, x: Wire, y: Wire) -> Wire:
    if not x.dtype.is_float:
        integers.check_divisor(y)
        return b("Mod", x, y)
    rest = b("Mod", x, y, fmod=1)
    return b("Where", b("Less", b("Mul", b("Sign", rest), y), _like(b, x, 0)), b("Add", rest, y), rest)


def _truncated_mod(b: Builder, x: Wire, y: Wire) -> Wire:
    if not x.dtype.is_float:
        integers.check_divisor(y)
    return b("Mod", x, y, fmod=1)


def _floor_div(b: Builder, x: Wire, y: Wire) -> Wire:
    if not x.dtype.is_float:
        return integers.floor_divide(b, x, y)
    op = partial(rounded, b) if x.dtype.name == "float16" else b
    return op("Floor", op("Div", x, y))


def _truncated_div(b: Builder, x: Wire, y: Wire) -> Wire:
    if not x.dtype.is_float:
        return integers.divide(b, x, y)
    quotient = rounded(b, "Div", x, y)
    return b("Mul", b("Sign", quotient), b("Floor", rounded(b, "Abs", quotient)))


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
    """log(1 + x), with the rounding error of 1 + x divided out so that small values keep their digits."""
    one = _like(b, x, 1)
    shifted = b("Add", x, one)
    ratio = b("Div", x, b("Sub", shifted, one))
    return b(
        "Where",
        b("Equal", shifted, one),
        x,
        b("Mul", b("Log", shifted), b("Where", b("IsNaN", ratio), one, ratio)),
    )


def _selu(b: Builder, x: Wire) -> Wire:
    if x.dtype.bits < 64:
        return b("Selu", x)
    # The op's own constants have only the digits of an f32.
    below = b("Mul", b("Sub", b("Exp", x), _like(b, x, 1)), _like(b, x, _SELU_ALPHA))
    return b("Mul", b("Where", b("Less", x, _like(b, x, 0)), below, x), _like(b, x, _SELU_SCALE))


def _softplus(b: Builder, x: Wire) -> Wire:
    if x.dtype.bits < 64 or x.array is not None or not is_for_onnxruntime(b):
        return b("Softplus", x)
    # In f64, ONNX Runtime takes the logarithm of 1 + exp(x), which overflows.
    return b("Add", b("Relu", x), _log1p(b, b("Exp", b("Neg", b("Abs", x)))))


_SAME = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor Greater Less Log Neg Reciprocal
    Sigmoid Sign Sin Sinh Softsign Sqrt Tan Tanh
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
    "Relu": lambda b, x: x if is_unsigned(x.dtype) else b("Relu", x),
    "Relu6": lambda b, x: b("Clip", x, _like(b, x, 0), _like(b, x, 6)),
    "Round": lambda b, x: x if is_integer(x.dtype) else b("Round", x),
    "Rsqrt": lambda b, x: b("Reciprocal", b("Sqrt", x)),
    "Selu": _selu,
    "Softplus": _softplus,
    "Square": _square,
}
_BINARY: dict[str, Callable[[Builder, Wire, Wire], Wire]] = {
    "DivNoNan": lambda b, x, y: _unless_zero(b, y, b("Div", x, y)),
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "MulNoNan": lambda b, x, y: _unless_zero(b, y, b("Mul", x, y)),
    "Pow": lambda b, x, y: integers.power(b, x, y) if is_integer(x.dtype) else b("Pow", x, y),
    "SquaredDifference": lambda b, x, y: _square(b, b("Sub", x, y)),
    "Mod": _truncated_mod,
    "TruncateDiv": _truncated_div,
    "TruncateMod": _truncated_mod,
}
_FORMULAS: dict[str, Formula] = {**_UNARY, **_BINARY, "AddN": _sum, "ClipByValue": _clip, "SelectV2": _where}


def apply(build: Builder, formula: Formula | str, *values: Value) -> Value:
    wires, order = build.aligned(values)
    return Value(build(formula, *wires) if isinstance(formula, str) else formula(build, *wires), order)


@translates(" ".join((*_RENAMED, *_FORMULAS)))
def by_table(call: Call) -> Result:
    return apply(call.build, _RENAMED.get(call.node.op) or _FORMULAS[call.node.op], *call.inputs)


@translates("Equal NotEqual")
def equal(call: Call) -> Result:
    build, is_negated = call.build, call.node.op == "NotEqual"
    pairs = zip(*(reversed(value.shape or ()) for value in call.inputs), strict=False)
    if not call.attribute("incompatible_shape_error", True) and any(
        len({*pair} - {None, 1}) > 1 for pair in pairs
    ):
        return build.constant(is_negated, BOOL)
    result = apply(build, "Equal", *call.inputs)
    return result._replace(wire=build("Not", result.wire)) if is_negated else result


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
    if is_integer(call[0].dtype):
        return apply(call.build, integers.divide, *call.inputs)
    divisors = linear.per_channel(call[0], call[1])
    is_safe = divisors is not None and (np.abs(divisors) >= np.finfo(np.float32).tiny).all()
    folded = (
        linear.fold_factor(call.build, call[0], 1 / divisors) if divisors is not None and is_safe else None
    )
    return folded or apply(call.build, "Div", *call.inputs)


def along_channels(call: Call, vector: Value, x: Value) -> Value:
    """Shape a vector so that it broadcasts along the axis of x that data_format names as the channels."""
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
    """Unlike SelectV2, Select applies a vector of conditions to the first axis."""
    condition, x, y = call.inputs
    if condition.rank == 1 and x.rank > 1:
        condition = Value(call.build("Unsqueeze", condition, list(range(1, x.rank))))
    return apply(call.build, _where, condition, x, y)


@translates("Cast")
def cast(call: Call) -> Result:
    x, dtype = call[0], call.dtype("DstT")
    bits = [_MANTISSA_BITS.get(kind.name) for kind in (x.dtype, dtype)]
    if call.attribute("Truncate", False) and bits[0] and bits[1] and bits[0] > bits[1]:
        raise UnsupportedError("it cuts a float's digits off, and ONNX can only round them")
    return x._replace(wire=call.build.cast(x.wire, dtype))
