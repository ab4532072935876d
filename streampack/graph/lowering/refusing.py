"""Telling the user what cannot be lowered, by the ops and names of the graph that they gave."""

from dataclasses import replace

from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.tensorflow import graphdef, translation
from streampack.formats.tensorflow.translation.flatten import PASSING, Flat, flatten
from streampack.graph.building.wires import Faults, Origin


def in_onnx_ops(model: Model, options: Options, file: Blob) -> Model:
    """A translated model keeps its TensorFlow graph too, in which a refusal looks up the ops."""
    if not model.graphdef:
        return model
    return replace(translation.translate(model, options, file), graphdef=model.graphdef)


def refuse(faults: Faults, runtime: str, model: Model | None = None) -> None:
    """With `model`, the faults name the nodes of its ONNX graph. Without, they are the user's already."""
    if not faults:
        return
    if model and model.graphdef:
        nodes, translated, faults = flatten(model.graphdef), faults, Faults()
        for (op, cause), names in translated.items():
            for name in names:
                faults.add(*_in_tensorflow(Origin(op, name), model, nodes), cause)
    raise ConversionError(
        f"{runtime} cannot run {'; '.join(faults.listed())}. "
        "--output-node or --input-node cuts the graph short of them"
    )


def _in_tensorflow(origin: Origin, model: Model, nodes: dict[str, Flat]) -> Origin:
    label = model.origins.get(origin.node, origin.node)
    node = nodes.get(label) or nodes.get(graphdef.split(label)[0])
    if node is None:
        return origin
    # An output is often an Identity, and gets the last steps of the op before it.
    port = graphdef.split(label)[1] if label not in nodes else 0
    for _ in nodes:  # A damaged graph can have a cycle.
        if node.op not in PASSING or port >= len(node.inputs):
            break
        name, port = node.inputs[port]
        if name not in nodes or nodes[name].op in graphdef.PLACEHOLDERS:
            break
        node = nodes[name]
    # TensorFlow spells a dilated convolution with three nodes, and the last of them is translated to it.
    if (origin.op, node.op) == ("Conv", "BatchToSpaceND"):
        node = nodes.get(node.inputs[0][0], node)
    return Origin(node.op, node.name)


def rounding_notes(casts: list[str]) -> list[str]:
    """For the casts to a float of 16 bits."""
    text = "the net computes in one type of float, so it does not round to 16 bits at"
    return [f"warning: {text} {name_some(list(dict.fromkeys(casts)))}"] if casts else []
