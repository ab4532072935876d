"""Raising a model's opset with ONNX's version converter, where that keeps its results."""

from onnx import ModelProto, numpy_helper, version_converter
from onnx.shape_inference import InferenceError

from streampack.errors import ConversionError
from streampack.model import graph


def raise_opset(model: ModelProto, opset: int, purpose: str) -> None:
    """In place. Small tensors must be inline already: the converter reads some of them."""
    current = graph.default_opset(model)
    if current is None:
        model.opset_import.add(domain="", version=opset)
        return
    if current >= opset:
        return

    def refusal(cause: str) -> ConversionError:
        return ConversionError(
            f"{purpose} needs opset {opset}, and this model cannot be raised from opset {current}: {cause}; "
            f"choose another dtype, or export it with opset {opset} or newer"
        )

    if cause := _known_fault(model, current):
        raise refusal(cause)
    try:
        converted = version_converter.convert_version(model, opset).graph
    except (RuntimeError, ValueError, IndexError, version_converter.ConvertError, InferenceError) as error:
        raise refusal(str(error).splitlines()[0].rpartition(" failed: ")[2]) from None
    # Taking only these keeps the declared inputs and outputs, and all that the converter drops.
    del model.graph.node[:], model.graph.initializer[:]
    model.graph.node.extend(converted.node)
    model.graph.initializer.extend(converted.initializer)
    defined = graph.defined_values(model.graph)
    if lost := [output.name for output in model.graph.output if output.name not in defined]:
        raise refusal(f"the converter renames its output {lost[0]!r}")
    for entry in model.opset_import:
        if entry.domain in graph.DEFAULT_DOMAINS:
            entry.version = opset


def _known_fault(model: ModelProto, opset: int) -> str | None:
    """What the converter would get wrong without saying so."""
    if model.functions:
        return "the converter leaves local functions at the old opset"
    if any(getattr(body, "sparse_initializer", None) for body in graph.bodies(model)):
        return "the converter drops sparse initializers"
    for node in graph.nodes(model):
        if opset == 8 and graph.is_op(node, "Scan"):
            return "Scan loses its batch axis in opset 9"
        if opset == 10 and graph.is_op(node, "Resize"):
            is_linear = any(
                attribute.name == "mode" and attribute.s == b"linear" for attribute in node.attribute
            )
            if not is_linear and not _only_enlarges(model, node.input[-1]):
                return f"the Resize that makes {node.output[0]!r} would pick other pixels when it shrinks"
    return None


def _only_enlarges(model: ModelProto, scales: str) -> bool:
    found = [slot.tensor for slot in graph.slots(model) if slot.name == scales]
    return len(found) == 1 and bool((numpy_helper.to_array(found[0]) >= 1).all())
