"""Telling the user what cannot be lowered, by the ops and names of the graph that they gave."""

from streampack.core.errors import ConversionError, name_some
from streampack.core.model import Model
from streampack.graph.building.wires import Faults
from streampack.graph.onnx_graph import onnx_graph


def refuse(faults: Faults, runtime: str, model: Model | None = None) -> None:
    """With `model`, the faults name the nodes of its ONNX graph. Without, they are the user's already."""
    if not faults:
        return
    if model and (graph := onnx_graph(model)).source_node:
        translated, faults = faults, Faults()
        for (op, cause), names in translated.items():
            for name in names:
                faults.add(*graph.source_node(op, graph.origins.get(name, name)) or (op, name), cause)
    raise ConversionError(
        f"{runtime} cannot run {'; '.join(faults.listed())}. "
        "--output-node or --input-node cuts the graph short of them"
    )


def rounding_notes(casts: list[str]) -> list[str]:
    """For the casts to a float of 16 bits."""
    text = "the net computes in one type of float, so it does not round to 16 bits at"
    return [f"warning: {text} {name_some(list(dict.fromkeys(casts)))}"] if casts else []
