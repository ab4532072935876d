"""Making an ONNX graph fit its tensors as they are stored.

Small tensors are put inline. A tensor that is stored in a new dtype gets ops that restore its old one.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, helper

from streampack.core import dtypes
from streampack.core.errors import ConversionError, name_some
from streampack.core.tensors import SCALE_SUFFIX, Tensor
from streampack.engine.evaluation import read_whole
from streampack.graph import walk
from streampack.graph.element_types import TO_ONNX
from streampack.graph.hoist import hoist_weights
from streampack.graph.restoring import restore_late
from streampack.graph.shapes import shape_operands
from streampack.recipes.cast import Cast
from streampack.recipes.int8 import Quantized, Scales
from streampack.storage.skeleton import MAX_GRAPH_BYTES, SMALL_TENSOR

# The first opset whose Cast takes the dtype. Before 6, Cast named its type in text.
_CAST_OPSET = {
    "bfloat16": 13,
    "int8": 13,  # DequantizeLinear with an axis
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 19),
}
_OLDEST_CAST_OPSET = 6

Converted = Cast | Quantized


class _Restoring(NamedTuple):
    body: walk.Body
    nodes: list[NodeProto]  # the body's nodes before any Cast was added
    casts: dict[str, list[NodeProto]]  # for each value, the nodes that restore it


def lower(source: ModelProto, tensors: Mapping[str, Tensor], *, from_memory: bool = False) -> bytes:
    """Returns the serialized graph. `from_memory` is for a runtime that gets the weights as buffers."""
    model = ModelProto()
    model.CopyFrom(source)
    placeholders = walk.placeholders(model)
    # With f16 arithmetic, the graph takes some weights as they are stored.
    casts = {
        name: tensor
        for name, slot in placeholders
        if isinstance(tensor := tensors[name], Cast | Quantized)
        and slot.tensor.data_type != TO_ONNX[tensor.dtype]
    }
    # int8 takes two passes of the engine, so it never goes into the graph.
    plain = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Quantized | Scales)}
    _inline(model, {name: tensor for name, tensor in plain.items() if name not in casts})
    if casts:
        if _allow_casts(model, casts):
            placeholders = walk.placeholders(model)
        _insert_casts(model, placeholders, casts)
        # Only Casts read these tensors now, so none is a shape, and only the small ones must be inline.
        small = (name for name in casts if name in plain and plain[name].nbytes < SMALL_TENSOR)
        _inline(model, {name: plain[name] for name in small})
    del placeholders
    if from_memory:
        walk.upgrade_to_ir_4(model)
        _inline(model, plain, also=hoist_weights(model))
    restore_late(model, tensors)
    return model.SerializeToString(deterministic=True)


def _inline(model: ModelProto, tensors: Mapping[str, Tensor], also: Collection[str] = ()) -> None:
    """Put into the graph those of `tensors` that ONNX Runtime will not take from a file."""
    if not tensors:
        return
    shapes = shape_operands(model)
    inline = [
        (name, slot.tensor)
        for name, slot in walk.each_placeholder(model)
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


def _allow_casts(model: ModelProto, casts: Mapping[str, Converted]) -> bool:
    """Raise the IR version and the opset as far as the Casts need.

    Returns whether the opset was raised, which replaces the graph's nodes and initializers.
    """
    walk.upgrade_to_ir_4(model)
    opset, dtype = max(map(_needed_opset, casts.values()))
    if is_too_old := (walk.default_opset(model) or 0) < opset:
        from streampack.graph.opset import raise_opset

        raise_opset(model, opset, "per-channel int8" if dtype == "int8" else f"a Cast of {dtype}")
        model.ir_version = max(
            model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
        )
    if model.functions:
        _allow_casts_in_functions(model, casts)
    return is_too_old


def _needed_opset(cast: Converted) -> tuple[int, str]:
    return max(
        (_CAST_OPSET.get(dtype.name, _OLDEST_CAST_OPSET), dtype.name)
        for dtype in (cast.dtype, cast.source.dtype)
    )


def _allow_casts_in_functions(model: ModelProto, casts: Mapping[str, Converted]) -> None:
    for function in model.functions:
        names = [name for name, _ in walk.placeholders(ModelProto(functions=[function])) if name in casts]
        if not names:
            continue
        opset, dtype = max(_needed_opset(casts[name]) for name in names)
        if (current := walk.default_opset(function) or 0) < opset:
            raise ConversionError(
                f"a Cast of {dtype} needs opset {opset}, and the function {function.name!r} has opset "
                f"{current}; choose another dtype, or keep {name_some(names)} with --rule NAME=keep"
            )


def _insert_casts(model: ModelProto, placeholders: walk.Placeholders, casts: Mapping[str, Converted]) -> None:
    """Store each converted tensor under a new name; ops that restore it give the old name its old type."""
    taken = walk.value_names(model)
    restoring: dict[int, _Restoring] = {}
    for name, (tensor, role, value, body) in placeholders:
        if (cast := casts.get(name)) is None:
            continue
        if id(body) not in restoring:
            restoring[id(body)] = _Restoring(body, body.node[:], {})
        stored = walk.fresh_name(f"{value}__{cast.dtype.name}", taken)
        tensor.data_type = TO_ONNX[cast.dtype]
        if role == "initializer":
            tensor.name = stored
        nodes = restoring[id(body)].casts[value] = []
        if isinstance(cast, Quantized) and isinstance(body, GraphProto):
            scales = walk.fresh_name(f"{value}__scale", taken)
            placeholder = body.initializer.add(
                name=scales, data_type=TO_ONNX[dtypes.F32], dims=cast.scales.shape
            )
            walk.set_external(placeholder, location=name + SCALE_SUFFIX)
            is_f32 = cast.source.dtype == dtypes.F32
            widened = value if is_f32 else walk.fresh_name(f"{value}__float32", taken)
            nodes.append(
                walk.add_node(body, "DequantizeLinear", [stored, scales], widened, axis=cast.scale_axis)
            )
            stored = widened
        if stored != value:
            nodes.append(walk.add_node(body, "Cast", [stored], value, **_cast_attributes(cast.source.dtype)))
    for found in restoring.values():
        _place_casts(*found)


def _cast_attributes(dtype: dtypes.DType) -> dict[str, int]:
    # By default a Cast to float8 turns infinity into the largest finite value.
    return {"to": TO_ONNX[dtype], "saturate": 0} if dtype.bits == 8 else {"to": TO_ONNX[dtype]}


def _place_casts(body: walk.Body, nodes: list[NodeProto], casts: dict[str, list[NodeProto]]) -> None:
    """Each Cast goes just before its first reader, so a runtime need not hold all the results at once."""
    if isinstance(body, GraphProto):
        walk.remove_inputs(body, set(casts))
    waiting = dict(casts)
    ordered = []
    for node in nodes:
        for name in walk.values_read(node):
            if name in waiting:
                ordered += waiting.pop(name)
        if (outputs := node.output) and outputs[0] in casts:  # the Constant that holds the tensor
            outputs[0] = casts[outputs[0]][0].input[0]
        ordered.append(node)
    walk.keep_only(body.node, [*ordered, *(cast for unread in waiting.values() for cast in unread)])
