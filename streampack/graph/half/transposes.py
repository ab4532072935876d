"""The ops from a Transpose of the batch to a MatMul, between which no Cast may stand.

To fuse the two, ONNX Runtime first swaps the Transpose with such a Cast. If it then finds that the operands
differ in rank, it gives up, and leaves a graph that kills the process (seen in 1.32). The runtime adds Casts
of its own around ops that have no f16 kernel, so all of these ops have to stay f32.
"""

from collections.abc import Collection

from streampack.graph import walk
from streampack.graph.constants import Tensors, numbers_of
from streampack.graph.dataflow import Op, Scope, Value
from streampack.graph.tracing import Tracer, operands

# The runtime moves and merges Transposes through most ops, but not through these.
_STOPPING = walk.op_set("Attention Conv ConvTranspose Einsum GRU Gemm LSTM MatMul RNN")
_CHANGING_RANK = ("Gather", "Reduce", "Squeeze", "Unsqueeze")


def from_transposes_to_products(
    main: Scope, tracer: Tracer, fixed: Collection[Value], tensors: Tensors
) -> set[Op]:
    """The ops that must stay f32. `fixed` values are ignored: the runtime folds their Transposes first."""
    # `transposed` has the values that the runtime may move a Transpose of three or more axes to. `shuffled`
    # has those where that Transpose may also have moved the first axis.
    transposed: set[Value] = set()
    shuffled: set[Value] = set()
    # `mixed` has all that is computed from a shuffled value. It only matters at another Transpose.
    mixed: set[Value] = set()
    for op in main.all_ops() if "Transpose" in tracer.kinds else ():
        read = [value for value in operands(op) if value not in fixed]
        if not read or not _passes(op):
            continue
        made = list(filter(None, op.outputs))
        order = op.attribute("perm") if op.kind == "Transpose" else ()
        is_transpose = order is None or (isinstance(order, list) and len(order) > 2)
        if is_transpose or transposed.issuperset(read):
            transposed.update(made)
        if (
            (is_transpose and (not isinstance(order, list) or order[0] != 0 or read[0] in mixed))
            or (read[0] in transposed and _may_change_the_first_axis(op, tensors))
            or (transposed.issuperset(read) and shuffled.intersection(read))
        ):
            shuffled.update(made)
        if shuffled.intersection(made) or mixed.intersection(read):
            mixed.update(made)
    products = [op for op in tracer.ops(["MatMul"]) if shuffled.intersection(op.inputs)]
    between = tracer.upstream(
        (value for op in products for value in op.inputs if value in shuffled),
        lambda op: _passes(op) and not transposed.isdisjoint(op.outputs),
    )
    return {*products, *(value.maker for value in between & transposed if value.maker)}


def _may_change_the_first_axis(op: Op, tensors: Tensors) -> bool:
    if not op.kind.startswith(_CHANGING_RANK):
        return False
    axes = [op.attribute("axis", 0)] if op.kind.startswith("Gather") else op.attribute("axes")
    if axes is None and len(op.inputs) > 1 and (given := op.inputs[1]) and given.constant:
        axes = [axis for part in numbers_of(given.constant, tensors) for axis in part.tolist()]
    # The value has three axes or more.
    return not (isinstance(axes, list) and axes and all(axis > 0 or axis in (-1, -2) for axis in axes))


def _passes(op: Op) -> bool:
    return op.kind not in _STOPPING and "Normalization" not in op.kind and not op.subgraphs
