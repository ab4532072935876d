"""Products, reductions, and the other ops that work along an axis."""

import numpy as np

from streampack.formats.tensorflow.translation import integers
from streampack.formats.tensorflow.translation.call import (
    TF_INT32,
    TF_INT64,
    Call,
    Result,
    distinct_axes,
    filled,
    keeping_other_sizes,
    translates,
)
from streampack.formats.tensorflow.translation.widening import BOOL, INT32, is_integer
from streampack.graph.building.builder import INT64
from streampack.graph.building.wires import UnsupportedError, Value, Wire

_REDUCTIONS = {
    **{name: f"Reduce{name}" for name in ("Sum", "Mean", "Prod", "Max", "Min")},
    "All": "ReduceMin",
    "Any": "ReduceMax",
    "EuclideanNorm": "ReduceL2",
}


@translates("MatMul")
def matrix_product(call: Call) -> Result:
    flags = [call.attribute(f"transpose_{side}", False) for side in "ab"]
    for value in call.inputs:
        value.of_rank(2)
    if not call[0].dtype.is_float:
        return call.build("MatMul", *(_swapped(call, *pair) for pair in zip(call.inputs, flags, strict=True)))
    # An operand's pending transpose goes into Gemm's flag, and so needs no op.
    trans_a, trans_b = (
        int(flag != bool(value.order)) for value, flag in zip(call.inputs, flags, strict=True)
    )
    return call.build("Gemm", call[0].wire, call[1].wire, transA=trans_a, transB=trans_b)


def _swapped(call: Call, value: Value, is_swapped: bool) -> Wire:
    return call.build.wire(
        value, (*range(value.rank - 2), value.rank - 1, value.rank - 2) if is_swapped else None
    )


@translates("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def batched_product(call: Call) -> Result:
    operands = [
        _swapped(call, value, call.attribute(f"adj_{side}", False))
        for value, side in zip(call.inputs, "xy", strict=True)
    ]
    dtype = call.dtype("Tout") if "Tout" in call.node.attributes else call[0].dtype
    return call.build("MatMul", *(call.build.cast(operand, dtype) for operand in operands))


def without_axes(wire: Wire, x: Value, axes: list[int]) -> Value:
    """The result of an op that dropped `axes` of x. The other axes keep their pending order."""
    if x.order is None:
        return Value(wire)
    kept = [axis for axis in x.order if axis not in {dropped % x.rank for dropped in axes}]
    return Value(wire, None if kept == sorted(kept) else tuple(sorted(kept).index(axis) for axis in kept))


@translates(" ".join(_REDUCTIONS))
def reduce(call: Call) -> Result:
    build, x, keeps = call.build, call[0], int(call.attribute("keep_dims", False))
    op, given = _REDUCTIONS[call.node.op], build.indexes(call[1])
    if given.array is None:
        x, axes = Value(build.wire(x)), []
    elif axes := distinct_axes(given.array.tolist(), x):
        given = build.constant([x.axis(axis) for axis in axes])
    elif op != "ReduceL2":
        return x
    elif x.dtype.is_float:
        return x._replace(wire=build("Abs", x.wire))
    wire = build.cast(x.wire, INT32) if x.dtype == BOOL else x.wire
    attributes = {"keepdims": keeps, **({} if axes else {"noop_with_empty_axes": 1})}
    if is_integer(wire.dtype):
        result = integers.reduce(build, op, wire, given, **attributes)
    else:
        result = build(op, wire, given, **attributes)
    if op == "ReduceMean" and x.dtype.is_float and x.shape and any(x.shape[axis] == 0 for axis in axes):
        # ONNX Runtime takes 0 for the mean of nothing.
        result = (
            result if result.is_constant else filled(build, call.like(np.nan), build.shape(Value(result)))
        )
    # All and Any compare with 0 and do not cast, because the maximum of no integers is negative.
    result = build("Greater", result, build.constant(0, INT32)) if x.dtype == BOOL else result
    return x._replace(wire=result) if keeps else without_axes(result, x, axes)


@translates("ArgMax ArgMin")
def arg_extreme(call: Call) -> Result:
    x, axis = call[0], call.axis(1, call[0])
    if x.shape and x.shape[axis] == 0:
        raise UnsupportedError(f"its axis {axis} is empty")
    wire = call.build.cast(x.wire, INT32) if x.dtype == BOOL else x.wire
    found = call.build(call.node.op, wire, axis=x.axis(axis), keepdims=0)
    return without_axes(call.build.cast(found, call.dtype("output_type", TF_INT64)), x, [axis])


@translates("Softmax LogSoftmax")
def softmax(call: Call) -> Result:
    return call[0]._replace(wire=call.build(call.node.op, call[0].wire, axis=call[0].axis(-1)))


@translates("Cumsum")
def cumulative_sum(call: Call) -> Result:
    x, flags = call[0], {name: int(call.attribute(name, False)) for name in ("exclusive", "reverse")}
    if not call[1].wire.is_constant:
        return call.build("CumSum", x, call.build.cast(call[1], INT64), **flags)
    return x._replace(wire=call.build("CumSum", x.wire, x.axis(call.axis(1, x)), **flags))


@translates("TopK TopKV2")
def top(call: Call) -> Result:
    build, x = call.build, call[0]
    count, dtype = (
        build.indexes(call[1] if call.inputs[1:] else call.attribute("k")),
        call.dtype("index_type", TF_INT32),
    )
    if count.array is not None and not count.array.any():  # which ONNX's TopK does not take
        wire = build.wire(x)
        nothing = keeping_other_sizes(build("Slice", wire, [0], [0], [-1]), wire, [-1])
        return nothing, filled(build, build.constant(0, dtype), build.shape(Value(nothing)))
    values, indexes = build.several("TopK", 2, x, count)
    return values, build.cast(indexes, dtype)
