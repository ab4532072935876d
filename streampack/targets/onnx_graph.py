"""The ONNX graph that the targets share: made to fit the stored tensors, then bound to the data file."""

from collections.abc import Collection, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper

from streampack.errors import ConversionError, name_some
from streampack.formats.skeleton import MAX_GRAPH_BYTES, SMALL_TENSOR
from streampack.model import dtypes, graph
from streampack.model.shapes import shape_operands
from streampack.model.tensors import SCALE_SUFFIX, Cast, Quantized, Tensor, View
from streampack.pack.manifest_pb2 import Manifest
from streampack.passes.hoist import hoist_weights
from streampack.stream.workers import read_whole

# The first opset whose Cast takes the dtype. Before 6, Cast named its type in text.
_CAST_OPSET = {
    "bfloat16": 13,
    "int8": 13,  # DequantizeLinear with an axis
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 19),
}
_OLDEST_CAST_OPSET = 6

Converted = Cast | Quantized


def lower(source: ModelProto, tensors: Mapping[str, Tensor], *, from_memory: bool = False) -> bytes:
    """`from_memory` is for a runtime that gets the weights as buffers, not as a file."""
    model = ModelProto()
    model.CopyFrom(source)
    # With f16 arithmetic, the graph takes some weights as they are stored.
    casts = {
        name: tensor
        for name, slot in graph.placeholders(model)
        if isinstance(tensor := tensors[name], Cast | Quantized)
        and slot.tensor.data_type != tensor.dtype.onnx
    }
    # int8 takes two passes of the engine, so it never goes into the graph.
    plain = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, View | Cast)}
    _inline(model, {name: tensor for name, tensor in plain.items() if name not in casts})
    if casts:
        _allow_casts(model, casts)
        _insert_casts(model, casts)
        _inline(model, {name: tensor for name, tensor in plain.items() if name in casts})
    if from_memory:
        graph.leave_ir_3(model)
        _inline(model, plain, also=hoist_weights(model))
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


def _inline(model: ModelProto, tensors: Mapping[str, View | Cast], also: Collection[str] = ()) -> None:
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


def _allow_casts(model: ModelProto, casts: Mapping[str, Converted]) -> None:
    graph.leave_ir_3(model)
    opset, dtype = max(map(_needed_opset, casts.values()))
    if (graph.default_opset(model) or 0) < opset:
        from streampack.passes.opset import raise_opset

        raise_opset(model, opset, "per-channel int8" if dtype == "int8" else f"a Cast of {dtype}")
        model.ir_version = max(
            model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
        )
    if model.functions:
        _allow_casts_in_functions(model, casts)


def _needed_opset(cast: Converted) -> tuple[int, str]:
    return max(
        (_CAST_OPSET.get(dtype.name, _OLDEST_CAST_OPSET), dtype.name)
        for dtype in (cast.dtype, cast.source.dtype)
    )


def _allow_casts_in_functions(model: ModelProto, casts: Mapping[str, Converted]) -> None:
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


def _insert_casts(model: ModelProto, casts: Mapping[str, Converted]) -> None:
    """Store each converted tensor under a new name; ops that restore it give the old name its old type."""
    taken = graph.value_names(model)
    restoring: dict[int, tuple[graph.Body, dict[str, list[NodeProto]]]] = {}
    for name, slot in graph.placeholders(model):
        if (cast := casts.get(name)) is None:
            continue
        stored = graph.fresh_name(f"{slot.name}__{cast.dtype.name}", taken)
        slot.tensor.data_type = cast.dtype.onnx
        if slot.role == "initializer":
            slot.tensor.name = stored
        nodes, is_f32 = [], cast.source.dtype == dtypes.F32
        if isinstance(cast, Quantized) and isinstance(slot.body, GraphProto):
            scales = graph.fresh_name(f"{slot.name}__scale", taken)
            placeholder = slot.body.initializer.add(
                name=scales, data_type=dtypes.F32.onnx, dims=cast.scales.shape
            )
            graph.set_external(placeholder, location=name + SCALE_SUFFIX)
            widened = slot.name if is_f32 else graph.fresh_name(f"{slot.name}__float32", taken)
            nodes.append(helper.make_node("DequantizeLinear", [stored, scales], [widened], axis=cast.axis))
            stored = widened
        if stored != slot.name:
            nodes.append(
                helper.make_node("Cast", [stored], [slot.name], **_cast_attributes(cast.source.dtype))
            )
        restoring.setdefault(id(slot.body), (slot.body, {}))[1][slot.name] = nodes
    # Inner graphs first: reordering a graph's nodes copies the subgraphs in them.
    for body, nodes_by_name in reversed(restoring.values()):
        _place_casts(body, nodes_by_name)


def _cast_attributes(dtype: dtypes.DType) -> dict[str, Any]:
    # By default a Cast to float8 turns infinity into the largest finite value.
    return {"to": dtype.onnx, "saturate": 0} if dtype.bits == 8 else {"to": dtype.onnx}


def _place_casts(body: graph.Body, casts: dict[str, list[NodeProto]]) -> None:
    """Each Cast goes just before its first reader, so a runtime need not hold all the results at once."""
    if isinstance(body, GraphProto):
        graph.remove_inputs(body, set(casts))
    waiting = dict(casts)
    ordered = []
    for node in body.node:
        ordered += [cast for name in graph.values_read(node) for cast in waiting.pop(name, ())]
        if node.output and node.output[0] in casts:  # the Constant that holds the tensor
            node.output[0] = casts[node.output[0]][0].input[0]
        ordered.append(node)
    del body.node[:]
    body.node.extend([*ordered, *(cast for nodes in waiting.values() for cast in nodes)])
