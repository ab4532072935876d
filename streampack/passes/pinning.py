"""Which tensors a graph does not let us convert."""

from collections.abc import Collection, Iterator, Mapping

from onnx import GraphProto, ModelProto

from streampack.errors import name_some
from streampack.model import graph
from streampack.model.dtypes import INT8, DType
from streampack.model.shapes import shape_ingredients, shape_operands
from streampack.model.tensors import Tensor

# Above this many elements a tensor is a weight, even if a predicted length depends on it.
_LARGEST_INGREDIENT = 64


def pinned(
    model: ModelProto,
    wanted: Mapping[str, DType],
    tensors: Mapping[str, Tensor],
    ruled: Collection[str],
    notes: list[str],
) -> list[str]:
    """The names in `wanted` that must keep their dtype. The reasons are added to `notes`."""
    operands = shape_operands(model)
    has_small = any(tensors[name].count <= _LARGEST_INGREDIENT for name in wanted)
    ingredients = shape_ingredients(model) if has_small else set()
    shadowing = set(_shadowing(model.graph, []))
    # Before IR 4 every initializer is listed as an input, and none is a real one.
    inputs = {value.name for value in model.graph.input} if model.ir_version >= 4 else set()
    in_functions = {name for name, _ in graph.placeholders(ModelProto(functions=model.functions))}
    by_reason: dict[str, list[str]] = {}
    removed_inputs = []
    for name, slot in graph.each_placeholder(model):
        if name not in wanted:
            continue
        tensor = tensors[name]
        if slot.role == "attribute":
            reason = "no Cast can restore an attribute or a sparse tensor"
        elif model.training_info:
            reason = "the model's training graph updates its weights in place"
        elif slot.name in operands or (slot.name in ingredients and tensor.count <= _LARGEST_INGREDIENT):
            reason = "rounding would change a shape"
        elif slot.name in shadowing:
            reason = "a subgraph reuses the name, which only an initializer may do"
        elif tensor.dtype.name == "float8_e8m0fnu":
            reason = "ONNX Runtime cannot load a Cast back to float8_e8m0fnu"
        elif wanted[name] == INT8 and name in in_functions:
            reason = "a local function cannot hold scales"
        elif name in inputs and name not in ruled:
            reason = "callers can override it as an input (a --rule converts it and removes that input)"
        else:
            removed_inputs += [name] if name in inputs else []
            continue
        by_reason.setdefault(reason, []).append(name)
    notes += [f"the dtype of {name_some(names)} is kept: {reason}" for reason, names in by_reason.items()]
    if removed_inputs:
        notes.append(f"callers can no longer override {name_some(removed_inputs)}, which a --rule converts")
    return [name for names in by_reason.values() for name in names]


def _shadowing(body: GraphProto, outer: list[set[str]]) -> Iterator[str]:
    for scope in outer:
        yield from (tensor.name for tensor in body.initializer if tensor.name in scope)
    if inner := graph.inner_graphs(body):
        scopes = [*outer, graph.defined_values(body)]
        for subgraph in inner:
            yield from _shadowing(subgraph, scopes)
