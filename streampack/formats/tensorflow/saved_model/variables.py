"""Which tensor of the checkpoint each variable holds.

Nothing is run: the graph's own restoring ops say what they would read, and where they would put it. That
holds for the SavedModels of TensorFlow 1 and 2 alike.
"""

from functools import cache
from typing import NamedTuple

from streampack.formats.tensorflow.flatten import flatten
from streampack.formats.tensorflow.graphdef_pb2 import Graph, Tensor
from streampack.formats.tensorflow.nodes import Origins
from streampack.formats.tensorflow.saved_model.pruning import pruned
from streampack.formats.tensorflow.saved_model.saved_model_pb2 import Strings


class Saved(NamedTuple):
    key: bytes
    # For one partition of a variable, which slice of the tensor it is.
    spec: str


def saved_variables(graph: Graph, restore_op: str) -> dict[str, Saved]:
    """By the name of the variable's node. One that is not restored by a plain copy is left out."""
    nodes = flatten(pruned(graph, [restore_op]))
    origin = Origins(nodes)

    @cache
    def strings(name: str) -> list[bytes]:
        tensor = nodes[name].attributes.get("value") if nodes[name].op == "Const" else None
        is_tensor = isinstance(tensor, Tensor)
        return list(Strings.FromString(tensor.SerializeToString()).string_val) if tensor and is_tensor else []

    found: dict[str, set[Saved | None]] = {}
    for node in nodes.values():
        if node.op in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
            (variable, _), (name, index) = map(origin, node.inputs)
            saved = None
            if nodes[name].op == "RestoreV2" and len(nodes[name].inputs) == 3:
                keys, specs = (strings(origin(port)[0]) for port in nodes[name].inputs[1:])
                if index < len(keys):
                    # As in any constant, the last value stands for those that are left out.
                    spec = specs[min(index, len(specs) - 1)] if specs else b""
                    saved = Saved(keys[index], spec.decode(errors="replace"))
            found.setdefault(variable, set()).add(saved)
    return {name: saved for name, (saved, *others) in found.items() if saved and not others}
