"""The ops between an exponential or a square, and the logarithm, division or root that undoes it.

Both ends have ordinary values, but those between leave f16's range: a Softmax of scores that differ by 20
gives a probability of zero, whose Log is minus infinity.
"""

from collections.abc import Callable, Collection

from streampack.graph import walk
from streampack.graph.constants import SMALLEST_NORMAL, Tensors, scalar_value
from streampack.graph.dataflow import Op, Value
from streampack.graph.tracing import ARITHMETIC, MOVING, Tracer, operands

_GROWING = ("Exp", "ReduceProd")
# The results of these ops can be closer to 0 or to 1 than f16 can represent.
_SATURATING = ("Elu", "Erf", "Sigmoid", "Softmax", "Softplus", "Tanh")
_SUMMING = walk.op_set("AveragePool CumSum GlobalAveragePool ReduceL1 ReduceMean ReduceSum")
_BETWEEN = MOVING | ARITHMETIC | _SUMMING | {"MaxPool", "ReduceMax", "ReduceMin", "Relu", "TopK"}
_PRODUCTS = ("Conv", "Einsum", "Gemm", "MatMul")
_UNDOING = ("Atanh", "Div", "Log", "Pow", "Reciprocal", "ReduceLogSum", "Sqrt")


def with_extreme_exponents(
    tracer: Tracer, outputs: list[Value], fixed: Collection[Value], tensors: Tensors
) -> set[Op]:
    """The ops that must stay f32. `outputs` are the model's, and `fixed` values depend on no input."""
    ends = {op: undone for op in tracer.ops(_UNDOING) if (undone := _undone(op, tensors))}
    before_logs = tracer.upstream((value for op, value in ends.items() if op.kind == "Log"), _BETWEEN)

    def is_between(op: Op) -> bool:
        if op.kind in _PRODUCTS:  # such as a mixture of probabilities, or a mel filter bank
            return any(value in before_logs for value in op.outputs)
        return op.kind in _BETWEEN and op.kind not in ("Pow", "Sqrt") and not _sets_a_floor(op, tensors)

    squares = [op for op in tracer.ops(("Einsum", "Mul")) if len(op.inputs) > len(set(op.inputs))]
    growing = list(tracer.ops(_GROWING))
    starts = [*growing, *tracer.ops((*_SATURATING, "Pow")), *squares]
    on_the_way = _from_to(tracer, starts, list(ends.values()), is_between, fixed)
    reached = [op for op, value in ends.items() if value in on_the_way]
    # A division can be spelled as a product with the reciprocal, which is as extreme as the divisor.
    inverses = [value for op in reached if op.kind in ("Pow", "Reciprocal") for value in op.outputs if value]
    products = [op for value in inverses for op, _ in value.readers if op.kind == "Mul"]
    # The same exponentials can be in the numerator, as in attention that is made of basic ops.
    numerators = [op.inputs[0] for op in reached if op.kind == "Div" and op.inputs[0]]
    on_the_way |= _from_to(
        tracer, growing, numerators, lambda op: op.kind in _PRODUCTS or is_between(op), fixed
    )
    # Nothing undoes an exponential that leaves the model, and the caller gets it in f32.
    on_the_way |= _from_to(tracer, growing, outputs, is_between, fixed)
    return {*reached, *products, *(value.maker for value in on_the_way if value.maker)}


def _from_to(
    tracer: Tracer,
    starts: list[Op],
    ends: list[Value],
    is_between: Callable[[Op], bool],
    fixed: Collection[Value],
) -> set[Value]:
    needed = tracer.upstream(ends, is_between)
    made = [value for op in starts for value in op.outputs if value in needed]
    touched = tracer.downstream(made, is_between)

    def stays_extreme(op: Op) -> bool:
        """Adding an ordinary activation brings an extreme value back into the ordinary range."""
        terms = operands(op) if op.kind in ("Add", "Sub", "Sum") else ()
        return is_between(op) and all(value in touched or value in fixed for value in terms)

    extreme = tracer.downstream(made, stays_extreme)
    return extreme & tracer.upstream((value for value in ends if value in extreme), stays_extreme)


def _undone(op: Op, tensors: Tensors) -> Value | None:
    if not op.inputs:
        return None
    if op.kind == "Pow":  # only as a root or a reciprocal
        exponent = scalar_value(op.inputs[-1], tensors)
        return op.inputs[0] if exponent is not None and exponent < 1 else None
    return op.inputs[-1 if op.kind == "Div" else 0]


def _sets_a_floor(op: Op, tensors: Tensors) -> bool:
    """Whether the op clamps to a lower limit that f16 holds, so that losing smaller values is harmless."""
    if op.kind not in ("Clip", "Max"):
        return False
    limits = [scalar_value(value, tensors) for value in op.inputs[:2]] + [op.attribute("min")]
    return any(isinstance(limit, float) and limit >= SMALLEST_NORMAL for limit in limits)
