"""What each float of a graph is for, where that decides whether it may be rounded.

A weight can be rounded, since a small error in it makes a small error in the result. That is not so for a
value that becomes an index, say. Each such use is traced back to the constants that it starts from.
Both --dtype and --compute f16 go by this.
"""

from collections.abc import Collection

from onnx import ModelProto

from streampack.graph import dataflow, walk
from streampack.graph.constants import Tensors
from streampack.graph.purposes.analysis import LAYERS, Purpose, Purposes
from streampack.graph.purposes.uses import PERIODIC, ROUNDING

__all__ = ["Purpose", "Purposes", "purposes_of_tensors"]

_MAX_INLINED_NODES = 2_000_000
# A trace only passes through a layer to reach frequencies or a lookup table, and then the graph has one of
# these ops.
_PASSING_LAYERS = {"Cast", "CastLike", *PERIODIC, *ROUNDING}


def purposes_of_tensors(
    model: ModelProto, tensors: Tensors, names: Collection[str]
) -> dict[str, list[Purpose]]:
    """The purposes of each named tensor that has any, with the most serious first."""
    if _are_layer_weights(model, names):
        return {}
    main = dataflow.resolve(_inlined(model))
    found: dict[str, list[Purpose]] = {}
    values = Purposes(main, tensors).values
    for purpose in Purpose:
        for name in {walk.placeholder_name(value.constant) for value in values[purpose]}:
            if name is not None and name in names:
                found.setdefault(name, []).append(purpose)
    main.release()
    return found


def _are_layer_weights(model: ModelProto, names: Collection[str]) -> bool:
    """Whether only layers read the tensors.

    Then none has a purpose, and a large graph need not be resolved.
    """
    if model.functions:
        return False
    read = {
        output.name for body in walk.bodies(model) for output in body.output if not isinstance(output, str)
    }
    for node in walk.nodes(model):
        if node.op_type in _PASSING_LAYERS:
            return False
        # Only a layer's first two inputs are multiplied. The others can be masks or coordinates.
        read.update(node.input[2 if node.op_type in LAYERS else 0 :])
    return read.isdisjoint(slot.name for name, slot in walk.each_placeholder(model) if name in names)


def _inlined(model: ModelProto) -> ModelProto:
    """Inline local functions, since one can get a mask in one call and a weight in another."""
    if not model.functions or walk.inlined_size(model) > _MAX_INLINED_NODES:
        return model
    from onnx import checker, inliner

    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, IndexError, checker.ValidationError):
        return model
