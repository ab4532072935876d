"""Which ops run in f16, and why the others do not."""

from collections.abc import Collection, Mapping

from onnx import ModelProto, TensorProto

from streampack.model import graph
from streampack.model.dataflow import NOT_A_TENSOR, UNKNOWN, Op, Scope
from streampack.model.shapes import discrete_ingredients, shape_operands
from streampack.model.tensors import Tensor
from streampack.passes.channels import uses
from streampack.passes.half.constants import Need
from streampack.passes.half.ranges import Needs

# They only look at their input, or change its type anyway, and so take either kind.
INDIFFERENT = ("Shape", "Size", "Cast")

# Their type constraints allow f16, and each group has a reason of its own not to.
_STAYING = {
    "that round, compare or quantize": """
        BitCast CastLike Ceil DequantizeLinear DynamicQuantizeLinear Floor Hardmax Mod QLinearConv
        QLinearMatMul QuantizeLinear Round Shrink Sign ThresholdedRelu TopK Unique
    """,
    "that work on coordinates": "AffineGrid DeformConv GridSample MaxRoiPool RoiAlign",
}
_REASON_BY_KIND = {kind: reason for reason, kinds in _STAYING.items() for kind in kinds.split()}

# The positions of the inputs that change their type, and of the outputs that do so with them.
Change = tuple[set[int], set[int]]


def choose(
    model: ModelProto,
    main: Scope,
    tensors: Mapping[str, Tensor],
    kept: Collection[str],
    named: Collection[Op],
) -> tuple[dict[Op, Change], dict[Op, str]]:
    """The ops that run in f16; and the reason for each other one that works on f32."""
    needs = Needs(main, tensors, kept)
    readers_of_kept = {
        op
        for value in main.all_values()
        if value.constant and graph.placeholder_name(value.constant) in kept
        for op, _ in uses(value, len(value.constant.dims))
    }
    operands, ingredients = shape_operands(model), discrete_ingredients(model)
    half: dict[Op, Change] = {}
    reasons: dict[Op, str] = {}
    for op in main.all_ops():
        floats = [value for value in op.inputs if value and value.type == TensorProto.FLOAT]
        if not floats or op.subgraphs or op.kind in INDIFFERENT:
            continue
        if op in named or op in readers_of_kept:
            reasons[op] = "by --keep-f32 or --rule"
        elif any(name in ingredients for name in op.node.output):
            reasons[op] = "that decide a shape or an index"
        elif op in needs.ops:
            reasons[op] = "for their range" if needs.ops[op] == Need.RANGE else "for their precision"
        elif op.kind in _REASON_BY_KIND:
            reasons[op] = _REASON_BY_KIND[op.kind]
        elif op.kind == "Transpose" and floats[0] not in needs.fixed and floats[0].maker not in half:
            # ONNX Runtime 1.32 crashes on loading a Cast to f16, a Transpose of the batch, and a MatMul.
            reasons[op] = "that only move f32 values"
        elif change := _change(op, operands):
            half[op] = change
        else:
            reasons[op] = "that have no f16 form or result"
    # A constant reaches an f32 op unrounded, however it is reshaped on the way.
    for op in reversed(list(half)):
        readers = (
            reader for made in op.outputs if made in needs.fixed and made for reader, _ in made.readers
        )
        if reason := next((reasons[reader] for reader in readers if reader in reasons), None):
            reasons[op] = reason
            del half[op]
    return half, reasons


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
