"""Finding the places where a graph uses a float in a way that rounding would spoil."""

from collections.abc import Collection, Iterator, Mapping
from math import prod

from onnx import TensorProto

from streampack.core import dtypes
from streampack.graph import walk
from streampack.graph.constants import Tensors, scalar_value
from streampack.graph.dataflow import Op, Scope, Value
from streampack.graph.element_types import TO_ONNX
from streampack.graph.shapes import shape_inputs
from streampack.graph.tracing import ARITHMETIC, MOVING, RESHAPING, Tracer, may_be_float, operands

# For each op type, the positions of the inputs to look at.
Positions = Mapping[str, slice]
Use = tuple[Op, Value]

ALL, _FIRST, _SECOND = slice(None), slice(1), slice(1, 2)
ROUNDING: Positions = dict.fromkeys(("Ceil", "Floor", "OneHot", "Round"), _FIRST)
PERIODIC: Positions = dict.fromkeys(("Cos", "Sin", "Tan"), _FIRST)
EXPONENTIAL: Positions = dict.fromkeys(("Exp", "LogSoftmax", "ReduceLogSumExp", "Softmax"), _FIRST)
ADDING: Positions = dict.fromkeys(("Add", "Sub", "Sum", "Where"), ALL)
SAMPLING: Positions = {
    **dict.fromkeys(("GridSample", "com.microsoft.GridSample", "MaxRoiPool", "RoiAlign"), _SECOND),
    "AffineGrid": _FIRST,
    "DeformConv": slice(2, 3),
}
_COMPARING: Positions = dict.fromkeys(
    walk.op_set("""
        ArgMax ArgMin Equal Greater GreaterOrEqual Hardmax Less LessOrEqual Mod NonMaxSuppression NonZero
        Shrink Sign ThresholdedRelu TopK Unique
    """),
    ALL,
)
_DIVIDING: Positions = {"Div": _SECOND, "Log": _FIRST, "Reciprocal": _FIRST}
_ATTENTION_MASKS: Positions = {
    "Attention": slice(3, 4),
    "com.microsoft.Attention": slice(5, 6),
    "com.microsoft.GroupQueryAttention": slice(10, 11),
    "com.microsoft.MultiHeadAttention": slice(5, 6),
}

_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)
_CODE_TYPES = {TO_ONNX[dtype] for dtype in dtypes.ALL if dtype.bits <= 8 and dtype.name != "bool"}
# With a smaller epsilon, a batch norm divides by variances that f16 cannot hold.
_SMALLEST_EPSILON = 5e-6


def at(tracer: Tracer, positions: Positions) -> Iterator[Use]:
    for op in tracer.ops(positions):
        yield from ((op, value) for value in op.inputs[positions[op.kind]] if value and may_be_float(value))


def shapes(tracer: Tracer) -> Iterator[Use]:
    return at(tracer, _shape_positions(tracer))


def floats_behind_shapes(tracer: Tracer) -> Iterator[Value]:
    """The floats that a shape's integers are made from, such as a length that is computed in floats."""
    positions = _shape_positions(tracer)
    pending = [value for op in tracer.ops(positions) for value in op.inputs[positions[op.kind]]]
    seen = set()
    while pending:
        if (value := pending.pop()) and value not in seen:
            seen.add(value)
            if may_be_float(value):
                yield value
            elif (op := value.maker) and (op.kind in MOVING or op.kind in ARITHMETIC):
                pending += op.inputs


def indexes(tracer: Tracer) -> Iterator[Use]:
    yield from at(tracer, ROUNDING)
    yield from _casts_to_integers(tracer, wide=True)


def comparisons(tracer: Tracer, tensors: Tensors) -> Iterator[Use]:
    """The operands of comparisons, and of casts to types such as uint8 or bool that hold no index."""
    yield from (use for use in at(tracer, _COMPARING) if not _looks_for_padding(*use, tensors))
    yield from _casts_to_integers(tracer, wide=False)


def masks(tracer: Tracer, scores: Collection[Value]) -> Iterator[Use]:
    """`scores` are the values that a softmax is taken of."""
    yield from at(tracer, _ATTENTION_MASKS)
    terms = at(tracer, {**ADDING, "Max": ALL, "Min": ALL, "Gemm": slice(2, 3)})
    yield from ((op, value) for op, value in terms if any(made in scores for made in op.outputs))


def divisors(tracer: Tracer) -> Iterator[Use]:
    yield from at(tracer, _DIVIDING)
    for op, variance in at(tracer, {"BatchNormalization": slice(4, 5)}):
        if isinstance(epsilon := op.attribute("epsilon"), float) and epsilon < _SMALLEST_EPSILON:
            yield op, variance


def scales(tracer: Tracer, main: Scope) -> Iterator[Use]:
    """The scales of quantized values, and the quantized values (the codes) if they are floats."""
    all_codes = [value for value in main.all_values() if value.constant and _may_be_codes(value)]
    quantizing = [kind for kind in tracer.kinds if kind.lower().endswith("quantizelinear")]
    # These are ops of other domains that read quantized values directly, such as MatMulNBits.
    fused = {op for codes in all_codes for op, _ in codes.readers if "." in op.kind}
    for op in (*tracer.ops(quantizing), *fused):
        # The first input is an activation or a float weight, unless it is in float8.
        yield from (
            (op, value) for value in operands(op) if value is not op.inputs[0] or _may_be_codes(value)
        )
    # Dequantization can also be spelled out, as a Cast and a Mul.
    for codes in all_codes:
        widened = tracer.downstream(_results_of_casts(codes), RESHAPING | {"Sub"})
        for op in {op for value in widened for op, _ in value.readers if op.kind in ("Div", "Mul")}:
            # Unsigned bytes that multiply a constant of their own size are a weight's pruning mask.
            is_pruning = codes.type == TensorProto.UINT8 and max(map(size, operands(op))) >= size(codes)
            yield from () if is_pruning else ((op, factor) for factor in operands(op))


def size(value: Value) -> int:
    """The number of elements of a constant, or 0 for any other value."""
    return prod(value.constant.dims) if value.constant else 0


def _shape_positions(tracer: Tracer) -> Positions:
    return {kind: positions for kind in tracer.kinds if (positions := shape_inputs(kind))}


def _casts_to_integers(tracer: Tracer, *, wide: bool) -> Iterator[Use]:
    for op, value in at(tracer, dict.fromkeys(("Cast", "CastLike"), _FIRST)):
        made = op.outputs[0] if op.outputs else None
        if made and not may_be_float(made) and (made.type in _INDEX_TYPES) == wide:
            yield op, value


def _looks_for_padding(op: Op, value: Value, tensors: Tensors) -> bool:
    """Whether the op compares embeddings with 0 to find padding.

    That is safe: rounding leaves a row of zeros as it is, and turns no other row into one.
    """
    if op.kind != "Equal" or value.maker is None or value.maker.kind != "Gather":
        return False
    return any(scalar_value(other, tensors) == 0 for other in op.inputs)


def _may_be_codes(value: Value) -> bool:
    return value.type in _CODE_TYPES and (value.constant is None or len(value.constant.dims) > 1)


def _results_of_casts(codes: Value) -> Iterator[Value | None]:
    """The results of Casts of the quantized values, also after those were gathered or reshaped."""
    pending, seen = [codes], {codes}
    while pending:
        for op in (op for op, index in pending.pop().readers if index == 0):
            if op.kind in ("Cast", "CastLike"):
                yield from op.outputs
            elif op.kind in MOVING:
                moved = [made for made in op.outputs if made and made not in seen]
                seen.update(moved)
                pending += moved
