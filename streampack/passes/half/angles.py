"""The ops that make an angle. An error of 1e-3 in a rate is a whole turn at position 6,000."""

from math import prod

from streampack.model import graph
from streampack.model.dataflow import Op, Scope, Value
from streampack.passes.half.constants import LARGEST_SMALL

_PERIODIC = ("Cos", "Sin", "Tan")
_MOVING = graph.op_set("""
    Cast CastLike Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze
""")
_SCALING = graph.op_set("Div Exp Log Mul Neg Pow Reciprocal")


def angle_makers(main: Scope, fixed: set[Value]) -> set[Op]:
    pending = [op for op in main.all_ops() if op.kind in _PERIODIC]
    found = set(pending)
    while pending:
        for op in (value.maker for value in pending.pop().inputs if value and value.maker):
            if op not in found and _leads_to_angle(op, fixed):
                found.add(op)
                pending.append(op)
    return found


def _leads_to_angle(op: Op, fixed: set[Value]) -> bool:
    """The trail ends at a learned layer, and at a sum of activations."""
    if op.kind in ("MatMul", "Einsum"):
        return not any(
            value and value.constant and prod(value.constant.dims) > LARGEST_SMALL for value in op.inputs
        )
    if op.kind in ("Add", "Sub"):
        return any(value in fixed for value in op.inputs)
    return op.kind in _MOVING | _SCALING
