"""Telling the user what cannot be lowered, by the ops and names of the graph that they gave."""

from streampack.core.errors import ConversionError, name_some
from streampack.core.model import Model
from streampack.graph.building.wires import Faults
from streampack.graph.onnx_graph import onnx_graph


def refuse(faults: Faults, runtime: str, model: Model | None = None) -> None:
    """Raise one error that lists all the faults, if there are any.

    If `model` was translated to ONNX's ops, the faults' nodes are first traced back to those of the source.
    """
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
    """The warning for the casts to a 16-bit float that the net leaves out, if there are any."""
    text = "the net computes in one type of float, so it does not round to 16 bits at"
    return [f"warning: {text} {name_some(list(dict.fromkeys(casts)))}"] if casts else []
