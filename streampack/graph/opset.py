"""Raising a model's opset with ONNX's version converter, where that keeps its results."""

from collections.abc import Iterable

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, defs, numpy_helper, version_converter
from onnx.shape_inference import InferenceError

from streampack.core.errors import ConversionError, name_some
from streampack.graph import walk

# From this opset on, Clip and Pad take their numbers as inputs.
_OPERANDS_OPSET = 11


def raise_opset(model: ModelProto, opset: int, purpose: str) -> None:
    """Change the model in place. Small tensors must be inline already: the converter reads some of them."""
    current = walk.default_opset(model)
    if current is None:
        # Runtimes inline the functions, and then take their ops from the model's opset.
        needed = max([opset, *(walk.default_opset(function) or 0 for function in model.functions)])
        model.opset_import.add(domain="", version=needed)
        return
    if current >= opset:
        return

    def refusal(cause: str) -> ConversionError:
        return ConversionError(
            f"{purpose} needs opset {opset}, and this model cannot be raised from opset {current}: {cause}; "
            f"choose another dtype, or export it with opset {opset} or newer"
        )

    if cause := walk.too_many_subgraphs(model) or _known_fault(model, current):
        raise refusal(cause)
    try:
        converted = version_converter.convert_version(_for_the_converter(model), opset)
    except (RuntimeError, ValueError, IndexError, version_converter.ConvertError, InferenceError) as error:
        said = str(error).partition("\n")[0].rpartition(" failed: ")[2]
        raise refusal(f"ONNX's version converter gives up ({said})") from None
    if cause := _fault_in_result(converted, model, current):
        raise refusal(cause)
    # Only nodes and initializers are taken over, since the converter changes or drops other parts, such as
    # the declared inputs and outputs.
    del model.graph.node[:], model.graph.initializer[:]
    model.graph.node.extend(converted.graph.node)
    model.graph.initializer.extend(converted.graph.initializer)
    # A runtime would fold the converter's new Shape ops to a stale shape.
    _forget_shapes(model.graph.value_info)
    for entry in model.opset_import:
        if entry.domain in walk.DEFAULT_DOMAINS:
            entry.version = opset


def _for_the_converter(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    # Runtimes tolerate stale shapes, but with them the converter rewrites Softmax for the wrong rank.
    for body in walk.bodies(copy):
        _forget_shapes([*body.value_info, *(body.output if isinstance(body, GraphProto) else ())])
    imported = {*walk.DEFAULT_DOMAINS, *(entry.domain for entry in copy.opset_import)}
    for domain in sorted({node.domain for node in walk.nodes(copy)} - imported):
        copy.opset_import.add(domain=domain, version=1)
    return copy


def _forget_shapes(values: Iterable[ValueInfoProto]) -> None:
    for value in values:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def _known_fault(model: ModelProto, opset: int) -> str | None:
    """Why the converter cannot be used, where it would fail silently or with an unclear message."""
    if model.functions:
        return "the converter leaves local functions at the old opset"
    if any(getattr(body, "sparse_initializer", None) for body in walk.bodies(model)):
        return "the converter drops sparse initializers"
    constants = _constants(model) if opset == 10 else {}
    for node in walk.nodes(model):
        if node.domain in walk.DEFAULT_DOMAINS and not defs.has(node.op_type):
            return f"{node.op_type} is not a standard op"
        if opset == 8 and walk.is_op(node, "Scan"):
            return "Scan loses its batch axis in opset 9"
        if opset == 10 and walk.is_op(node, "Resize"):
            is_linear = any(
                attribute.name == "mode" and attribute.s == b"linear" for attribute in node.attribute
            )
            if not is_linear and not (
                len(node.input) == 2 and _only_enlarges(constants.get(node.input[1], []))
            ):
                made = name_some(node.output)
                return f"the Resize that makes {made} would pick other pixels when it shrinks"
    return None


def _constants(model: ModelProto) -> dict[str, list[TensorProto]]:
    """The graph's tensors by name, except those that a caller can override as an input."""
    found: dict[str, list[TensorProto]] = {}
    for slot in walk.slots(model):
        found.setdefault(slot.name, []).append(slot.tensor)
    for value in model.graph.input:
        found.pop(value.name, None)
    return found


def _only_enlarges(scales: list[TensorProto]) -> bool:
    try:
        return len(scales) == 1 and bool((numpy_helper.to_array(scales[0]) >= 1).all())
    except (ValueError, TypeError, KeyError):  # malformed, or too large to be inline
        return False


def _fault_in_result(converted: ModelProto, model: ModelProto, opset: int) -> str | None:
    defined = walk.defined_values(converted.graph)
    if lost := [output.name for output in model.graph.output if output.name not in defined]:
        return f"the converter renames its output {lost[0]!r}"
    if opset < _OPERANDS_OPSET:
        types = {
            value.name: value.type.tensor_type.elem_type
            for body in walk.bodies(converted)
            if isinstance(body, GraphProto)
            for value in (*body.input, *body.value_info, *body.output)
        }
        for node in walk.nodes(converted):
            has_number = len(node.input) > {"Clip": 1, "Pad": 2}.get(node.op_type, len(node.input))
            found = {types.get(name, TensorProto.UNDEFINED) for name in (*node.input[:1], *node.output)}
            if has_number and found - {TensorProto.UNDEFINED, TensorProto.FLOAT}:
                return (
                    f"the converter gives {node.op_type} a float32 operand, and its data is of another type"
                )
    return None
