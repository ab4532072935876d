"""Which tensors cannot be converted because of where they stand in the graph."""

from collections.abc import Collection, Iterator, Mapping

from onnx import GraphProto, ModelProto

from streampack.core.dtypes import INT8, DType
from streampack.core.tensors import Tensor
from streampack.graph import walk
from streampack.graph.purposes import Purpose
from streampack.graph.shapes import shape_operands

OVERRIDABLE = "callers can override it as an input (a --rule converts it and removes that input)"


def pinned(
    model: ModelProto,
    wanted: Mapping[str, DType],
    tensors: Mapping[str, Tensor],
    ruled: Collection[str],
) -> dict[str, str]:
    """The names in `wanted` that must keep their dtype, each with its reason."""
    operands = shape_operands(model)
    shadowing = set(_shadowing(model.graph, []))
    inputs = real_inputs(model)
    in_functions = {name for name, _ in walk.placeholders(ModelProto(functions=model.functions))}
    reasons = {}
    for name, slot in walk.each_placeholder(model):
        if name not in wanted:
            continue
        tensor = tensors[name]
        if slot.role == "attribute":
            reason = "no Cast can restore an attribute or a sparse tensor"
        elif model.training_info:
            reason = "the model's training graph updates its weights in place"
        elif slot.name in operands:
            reason = Purpose.SHAPE.value
        elif slot.name in shadowing:
            reason = "a subgraph reuses the name, which only an initializer may do"
        elif tensor.dtype.name == "float8_e8m0fnu":
            reason = "ONNX Runtime cannot load a Cast back to float8_e8m0fnu"
        elif wanted[name] == INT8 and name in in_functions:
            reason = "a local function cannot hold scales"
        elif name in inputs and name not in ruled:
            reason = OVERRIDABLE
        else:
            continue
        reasons[name] = reason
    return reasons


def real_inputs(model: ModelProto) -> set[str]:
    """The inputs that a caller can feed to override an initializer.

    Before IR 4 there are none: every initializer had to be listed as an input.
    """
    return {value.name for value in model.graph.input} if model.ir_version >= 4 else set()


def _shadowing(body: GraphProto, outer: list[set[str]]) -> Iterator[str]:
    for scope in outer:
        yield from (tensor.name for tensor in body.initializer if tensor.name in scope)
    if inner := walk.inner_graphs(body):
        scopes = [*outer, walk.defined_values(body)]
        for subgraph in inner:
            yield from _shadowing(subgraph, scopes)
