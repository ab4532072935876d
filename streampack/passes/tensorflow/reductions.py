"""Products, reductions, and the other ops that work along an axis."""

from streampack.model import dtypes
from streampack.passes.building.wires import Value, Wire
from streampack.passes.tensorflow.call import TF_INT32, TF_INT64, Call, Result, translates

_INT32, _BOOL = dtypes.BY_NAME["int32"], dtypes.BY_NAME["bool"]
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
    # An operand that is pending a transpose needs none.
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


@translates("Einsum")
def einsum(call: Call) -> Result:
    equation = call.attribute("equation")
    result = call.build("Einsum", *call.inputs, equation=equation)
    given, _, made = equation.replace(" ", "").partition("->")
    if "." not in equation and all(value.shape is not None for value in call.inputs):
        pairs = (
            pair
            for term, value in zip(given.split(","), call.inputs, strict=True)
            for pair in zip(term, value.sizes, strict=True)
        )
        sizes = {letter: size for letter, size in pairs if size is not None}
        result.shape = tuple(sizes.get(letter) for letter in made)
    return result


def without_axes(wire: Wire, x: Value, axes: list[int]) -> Value:
    """The result of an op that dropped these axes of x, which stays pending in the rest."""
    if x.order is None:
        return Value(wire)
    kept = [axis for axis in x.order if axis not in {dropped % x.rank for dropped in axes}]
    return Value(wire, None if kept == sorted(kept) else tuple(sorted(kept).index(axis) for axis in kept))


@translates(" ".join(_REDUCTIONS))
def reduce(call: Call) -> Result:
    build, x, keeps = call.build, call[0], int(call.attribute("keep_dims", False))
    given = build.indexes(call[1])
    if given.array is None:
        x, axes = Value(build.wire(x)), []
    elif not (axes := given.array.tolist()):
        return x
    else:
        given = build.constant([x.axis(axis) for axis in axes])
    wire = build.cast(x.wire, _INT32) if x.dtype == _BOOL else x.wire
    result = build(
        _REDUCTIONS[call.node.op],
        wire,
        given,
        keepdims=keeps,
        **({} if axes else {"noop_with_empty_axes": 1}),
    )
    # The largest of no integers is negative.
    result = build("Greater", result, build.constant(0, _INT32)) if x.dtype == _BOOL else result
    return x._replace(wire=result) if keeps else without_axes(result, x, axes)


@translates("ArgMax ArgMin")
def arg_extreme(call: Call) -> Result:
    x, axis = call[0], call.numbers(1, "axis")
    wire = call.build.cast(x.wire, _INT32) if x.dtype == _BOOL else x.wire
    found = call.build(call.node.op, wire, axis=x.axis(axis), keepdims=0)
    return without_axes(call.build.cast(found, call.dtype("output_type", TF_INT64)), x, [axis])


@translates("Softmax LogSoftmax")
def softmax(call: Call) -> Result:
    return call[0]._replace(wire=call.build(call.node.op, call[0].wire, axis=call[0].axis(-1)))


@translates("Cumsum")
def cumulative_sum(call: Call) -> Result:
    x, flags = call[0], {name: int(call.attribute(name, False)) for name in ("exclusive", "reverse")}
    return x._replace(wire=call.build("CumSum", x.wire, x.axis(call.numbers(1, "axis")), **flags))


@translates("TopK TopKV2")
def top(call: Call) -> Result:
    count = call.build.indexes(call[1] if call.inputs[1:] else call.attribute("k"))
    values, indexes = call.build.several("TopK", 2, call[0], count)
    return values, call.build.cast(indexes, call.dtype("index_type", TF_INT32))
