"""Which ops run in f16, and why the others do not."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from onnx import ModelProto, TensorProto

from streampack.core.tensors import Tensor
from streampack.graph import walk
from streampack.graph.channels import uses
from streampack.graph.constants import Need
from streampack.graph.dataflow import NOT_A_TENSOR, UNKNOWN, Op, Scope, Value
from streampack.graph.half.exponents import with_extreme_exponents
from streampack.graph.half.ranges import Needs
from streampack.graph.half.transposes import from_transposes_to_products
from streampack.graph.purposes import Purpose, Purposes
from streampack.graph.shapes import shape_operands

# These ops read only a shape, or cast their input anyway, so they take f16 and f32 alike.
TYPE_AGNOSTIC = ("Shape", "Size", "Cast")

# These ops stay f32 although their type constraints allow f16. The key is the reason in the note.
_ALWAYS_F32 = {
    "that round, compare or quantize": """
        BitCast CastLike Ceil DequantizeLinear DynamicQuantizeLinear Floor Hardmax Mod QLinearConv
        QLinearMatMul QuantizeLinear Round Shrink Sign ThresholdedRelu TopK Unique
    """,
    "that work on coordinates": "AffineGrid DeformConv GridSample MaxRoiPool RoiAlign",
    # These ops square, multiply or exponentiate internally, which not every runtime does in f32.
    "for their range": """
        Det GlobalLpPool LRN LogSoftmax LpNormalization LpPool MeanVarianceNormalization ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceProd SoftmaxCrossEntropyLoss Softplus
    """,
}
_REASON_BY_PURPOSE = {
    Purpose.SHAPE: "that decide a shape or an index",
    Purpose.INDEX: "that decide a shape or an index",
    Purpose.SCALE: "that round, compare or quantize",
    Purpose.COMPARISON: "that round, compare or quantize",
    Purpose.COORDINATES: "that work on coordinates",
    Purpose.ANGLE: "for their precision",
}
BY_REQUEST = "by --keep-f32"
_REASON_BY_KIND = {kind: reason for reason, kinds in _ALWAYS_F32.items() for kind in kinds.split()}

# The positions of the inputs that change their type, and of the outputs that do so with them.
Change = tuple[set[int], set[int]]


class Choice(NamedTuple):
    half: dict[Op, Change]
    # The reason for each other op that works on f32.
    reasons: dict[Op, str]
    # The ops in `reasons` that only need f32 arithmetic. Their weights can be stored in f16.
    widening: set[Op]


def choose(
    model: ModelProto,
    main: Scope,
    tensors: Mapping[str, Tensor],
    kept: Collection[str],
    named: Collection[Op],
) -> Choice:
    purposes = Purposes(main, tensors)
    needs = Needs(main, tensors, kept, purposes)
    far = purposes.far_from_integers()
    extreme = with_extreme_exponents(purposes.tracer, main.outputs, needs.fixed, tensors)
    readers_of_kept = {
        op
        for value in main.all_values()
        if value.constant and walk.placeholder_name(value.constant) in kept
        for op, _ in uses(value, len(value.constant.dims))
    }
    operands, exact = shape_operands(model), _exact_ops(purposes, far)
    half: dict[Op, Change] = {}
    reasons: dict[Op, str] = {}
    for op in main.all_ops():
        floats = [value for value in op.inputs if value and value.type == TensorProto.FLOAT]
        if not floats or op.subgraphs or op.kind in TYPE_AGNOSTIC:
            continue
        if op in named:
            reasons[op] = BY_REQUEST
        elif op in readers_of_kept:
            reasons[op] = "that read a weight which keeps its dtype"
        elif op in exact:
            reasons[op] = exact[op]
        elif operands.intersection(op.node.output):  # inside a function that was not inlined
            reasons[op] = _REASON_BY_PURPOSE[Purpose.SHAPE]
        elif op in needs.ops:
            reasons[op] = "for their range" if needs.ops[op] == Need.RANGE else "for their precision"
        elif op in extreme:
            reasons[op] = "for their range"
        elif op.kind in _REASON_BY_KIND:
            reasons[op] = _REASON_BY_KIND[op.kind]
        elif op.kind == "Transpose" and floats[0] not in needs.fixed and floats[0].maker not in half:
            reasons[op] = "that only move f32 values"
        elif change := _change(op, operands):
            half[op] = change
        else:
            reasons[op] = "that have no f16 form or result"
    # Ops that prepare a constant for an f32 op stay f32 too, so that the constant is not rounded.
    for op in reversed(list(half)):
        readers = (
            reader for made in op.outputs if made in needs.fixed and made for reader, _ in made.readers
        )
        if reason := next((reasons[reader] for reader in readers if reader in reasons), None):
            reasons[op] = reason
            del half[op]
    widening = from_transposes_to_products(main, purposes.tracer, needs.fixed, tensors).intersection(half)
    reasons |= dict.fromkeys(widening, "that ONNX Runtime could not load")
    counting = {value.maker for value in far if value.maker and value.maker in half}
    reasons |= dict.fromkeys(counting, _REASON_BY_PURPOSE[Purpose.INDEX])
    widening |= counting
    return Choice({op: change for op, change in half.items() if op not in widening}, reasons, widening)


def _exact_ops(purposes: Purposes, far: Collection[Value]) -> dict[Op, str]:
    """The ops that make or use a value which must not be rounded, each with its most serious reason."""
    found: dict[Op, str] = {}
    for purpose, reason in reversed(_REASON_BY_PURPOSE.items()):
        # An op that takes a shape can still do the rest of its work in f16.
        users = () if purpose == Purpose.SHAPE else [op for op, _ in purposes.uses[purpose]]
        makers: Iterable[Op] = (
            value.maker for value in purposes.values[purpose] if value.maker and value not in far
        )
        if purpose == Purpose.ANGLE:  # the layer before a periodic activation is an ordinary one
            makers = filter(purposes.leads_to_angle, makers)
        found |= dict.fromkeys((*makers, *users), reason)
    return found


def _change(op: Op, operands: Collection[str]) -> Change | None:
    if (signature := op.signature) is None:
        return None
    reads = {index: value for index, value in enumerate(op.inputs) if value}
    variables = {
        signature.of_input(index)
        for index, value in reads.items()
        if value.type == TensorProto.FLOAT and (index == 0 or value.name not in operands)
    }
    variables = {
        name for name in variables - signature.mixed if TensorProto.FLOAT16 in signature.allowed.get(name, ())
    }
    outputs = set()
    for index, made in enumerate(op.outputs):
        if made and signature.of_output(index) in variables:
            outputs.add(index)
        elif made and made.type in (TensorProto.FLOAT, UNKNOWN, NOT_A_TENSOR):
            return None  # its type may follow the input's in a way that no constraint shows
    return (
        ({index for index in reads if signature.of_input(index) in variables}, outputs) if outputs else None
    )
