"""The ONNX graph that the targets share: made to fit the stored tensors, then bound to the data file."""

from collections.abc import Collection, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper

from streampack.errors import ConversionError, name_some
from streampack.formats.onnx_skeleton import MAX_GRAPH_BYTES, SMALL_TENSOR
from streampack.model import dtypes, graph
from streampack.model.shapes import shape_operands
from streampack.model.tensors import Cast, Tensor
from streampack.pack.manifest_pb2 import Manifest
from streampack.passes.hoist import hoist_weights
from streampack.stream.workers import read_whole

# The first opset whose Cast takes the dtype. Before 6, Cast named its type in text.
_CAST_OPSET = {
    "bfloat16": 13,
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 19),
}
_OLDEST_CAST_OPSET = 6


def lower(source: ModelProto, tensors: Mapping[str, Tensor], *, from_memory: bool = False) -> bytes:
    """`from_memory` is for a runtime that gets the weights as buffers, not as a file."""
    model = ModelProto()
    model.CopyFrom(source)
    casts = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Cast)}
    _inline(model, {name: tensor for name, tensor in tensors.items() if name not in casts})
    if casts:
        _allow_casts(model, casts)
        _insert_casts(model, casts)
        _inline(model, casts)
    if from_memory:
        _leave_ir_3(model)
        _inline(model, tensors, also=hoist_weights(model))
    return model.SerializeToString(deterministic=True)


def bind(manifest: Manifest, places: Mapping[int, tuple[str, int]]) -> bytes:
    """`places` has a location and an offset for each extent that is not to be read from the data file."""
    model = ModelProto.FromString(manifest.graph)
    indexes = {tensor.name: tensor.extent for tensor in manifest.tensors}
    for name, slot in graph.placeholders(model):
        extent = manifest.extents[indexes[name]]
        location, offset = places.get(indexes[name], (manifest.data_file, extent.offset))
        graph.set_external(slot.tensor, location=location, offset=str(offset), length=str(extent.length))
    return model.SerializeToString(deterministic=True)


def _inline(model: ModelProto, tensors: Mapping[str, Tensor], also: Collection[str] = ()) -> None:
    """Put into the graph those of `tensors` that ONNX Runtime will not take from a file."""
    shapes = shape_operands(model)
    inline = [
        (name, slot.tensor)
        for name, slot in graph.placeholders(model)
        if name in tensors
        and (
            tensors[name].nbytes < SMALL_TENSOR
            or slot.role == "attribute"
            or slot.name in shapes
            or name in also
        )
    ]
    if sum(tensors[name].nbytes for name, _ in inline) > MAX_GRAPH_BYTES // 2:
        largest = max((name for name, _ in inline), key=lambda name: tensors[name].nbytes)
        raise ConversionError(
            f"{largest!r} and other tensors that must stay inside the graph exceed the limit of 512 MiB; "
            "--weights-only drops the graph"
        )
    for name, proto in inline:
        proto.ClearField("external_data")
        proto.ClearField("data_location")
        proto.raw_data = read_whole(name, tensors[name])


def _leave_ir_3(model: ModelProto) -> None:
    if model.ir_version < 4:
        # From IR 4 on, an initializer listed as an input becomes a real one.
        for body in graph.bodies(model):
            if isinstance(body, GraphProto):
                _remove_inputs(body, {tensor.name for tensor in body.initializer})
        model.ir_version = 4


def _allow_casts(model: ModelProto, casts: Mapping[str, Cast]) -> None:
    _leave_ir_3(model)
    opset, dtype = max(map(_needed_opset, casts.values()))
    if (graph.default_opset(model) or 0) < opset:
        from streampack.passes.opset import raise_opset

        raise_opset(model, opset, f"a Cast of {dtype}")
        model.ir_version = max(
            model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
        )
    if model.functions:
        _allow_casts_in_functions(model, casts)


def _needed_opset(cast: Cast) -> tuple[int, str]:
    return max(
        (_CAST_OPSET.get(dtype.name, _OLDEST_CAST_OPSET), dtype.name)
        for dtype in (cast.dtype, cast.source.dtype)
    )


def _allow_casts_in_functions(model: ModelProto, casts: Mapping[str, Cast]) -> None:
    for function in model.functions:
        names = [name for name, _ in graph.placeholders(ModelProto(functions=[function])) if name in casts]
        if not names:
            continue
        opset, dtype = max(_needed_opset(casts[name]) for name in names)
        if (current := graph.default_opset(function) or 0) < opset:
            raise ConversionError(
                f"a Cast of {dtype} needs opset {opset}, and the function {function.name!r} has opset "
                f"{current}; choose another dtype, or keep {name_some(names)} with --rule NAME=keep"
            )


def _remove_inputs(body: GraphProto, names: set[str]) -> None:
    kept = [value for value in body.input if value.name not in names]
    if len(kept) < len(body.input):
        del body.input[:]
        body.input.extend(kept)


def _insert_casts(model: ModelProto, casts: Mapping[str, Cast]) -> None:
    """Store each converted tensor under a new name; a Cast gives the old name its old type."""
    taken = graph.value_names(model)
    restoring: dict[int, tuple[graph.Body, dict[str, NodeProto]]] = {}
    for name, slot in graph.placeholders(model):
        if (cast := casts.get(name)) is None:
            continue
        stored = f"{slot.name}__{cast.dtype.name}"
        while stored in taken:
            stored += "_"
        taken.add(stored)
        slot.tensor.data_type = cast.dtype.onnx
        if slot.role == "initializer":
            slot.tensor.name = stored
        node = helper.make_node("Cast", [stored], [slot.name], **_cast_attributes(cast.source.dtype))
        restoring.setdefault(id(slot.body), (slot.body, {}))[1][slot.name] = node
    # Inner graphs first: reordering a graph's nodes copies the subgraphs in them.
    for body, nodes in reversed(restoring.values()):
        _place_casts(body, nodes)


def _cast_attributes(dtype: dtypes.DType) -> dict[str, Any]:
    # By default a Cast to float8 turns infinity into the largest finite value.
    return {"to": dtype.onnx, "saturate": 0} if dtype.bits == 8 else {"to": dtype.onnx}


def _place_casts(body: graph.Body, casts: dict[str, NodeProto]) -> None:
    """Each Cast goes just before its first reader, so a runtime need not hold all the results at once."""
    if isinstance(body, GraphProto):
        _remove_inputs(body, set(casts))
    waiting = dict(casts)
    ordered = []
    for node in body.node:
        ordered += [waiting.pop(name) for name in _values_read(node) if name in waiting]
        if node.output and node.output[0] in casts:  # the Constant that holds the tensor
            node.output[0] = casts[node.output[0]].input[0]
        ordered.append(node)
    del body.node[:]
    body.node.extend([*ordered, *waiting.values()])


def _values_read(node: NodeProto) -> list[str]:
    names = list(node.input)
    for attribute in node.attribute:
        for subgraph in graph.subgraphs(attribute):
            names += [output.name for output in subgraph.output]
            for inner in subgraph.node:
                names += _values_read(inner)
    return names
