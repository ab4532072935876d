"""An ONNX graph as the graph of a Model. Importing this does not import onnx."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from streampack.core.blobs import Blob
from streampack.core.errors import name_some
from streampack.core.model import Graph, Model, Outline, Port, Translation
from streampack.core.obfuscation import Obfuscator
from streampack.core.options import Options
from streampack.graph.element_types import FROM_ONNX

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

# Shorter lists in Constant nodes are shapes and axes, so dropping them needs no note.
_LONG_LIST = 128


@dataclass
class OnnxGraph(Graph):
    TITLE = "ONNX"

    # A placeholder stands in it for each of the model's tensors: see graph/walk.py.
    proto: "ModelProto"
    # Whether the graph's 4-D inputs and outputs are NHWC.
    is_channels_last: bool = False
    # The minimum and the maximum of each value that a fake quantization has clamped.
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)
    # In a translated graph, the name of the source's node behind each value, where the two names differ.
    origins: dict[str, str] = field(default_factory=dict)
    # Maps such a node's op type and name to those that the user sees in the source's graph.
    source_node: Callable[[str, str], tuple[str, str] | None] | None = None

    @classmethod
    def parse(cls, serialized: bytes) -> Self:
        from onnx import ModelProto

        return cls(ModelProto.FromString(serialized))

    def serialized(self) -> bytes:
        return bytes(self.proto.SerializeToString(deterministic=True))

    def outline(self) -> Outline:
        from streampack.graph.walk import op_counts

        inputs, outputs = required_inputs(self.proto), self.proto.graph.output
        return Outline(op_counts(self.proto), list(map(_port, inputs)), list(map(_port, outputs)))

    def users(self, tensors: Sequence[str]) -> dict[str, list[str]]:
        from streampack.graph.users import users

        return users(self.proto, self.origins)

    def obfuscated(self, obfuscator: Obfuscator) -> bytes:
        from streampack.graph.obfuscation import Renamer

        Renamer(obfuscator).rename(self.proto)
        return self.serialized()

    def cut(self, model: Model, options: Options) -> Model:
        from streampack.graph.cut import cut

        proto, tensors, notes = cut(self.proto, model.tensors, options)
        return replace(model, graph=OnnxGraph(proto), tensors=tensors, notes=model.notes + notes)

    def in_standard_ops(self, model: Model, options: Options, file: Blob, translation: Translation) -> Model:
        return model

    def notes_on_dropping(self) -> list[str]:
        from streampack.graph import walk

        lost = [slot.name for slot in walk.slots(self.proto) if slot.tensor.string_data]
        lost += [
            name
            for node in walk.nodes(self.proto)
            if walk.is_op(node, "Constant")
            and any(max(len(listed.floats), len(listed.ints)) >= _LONG_LIST for listed in node.attribute)
            for name in node.output
        ]
        note = f"strings and lists are part of the graph, and were dropped with it: {name_some(lost)}"
        return [note] if lost else []


def onnx_graph(model: Model) -> OnnxGraph:
    """The graph of a model that is known to be in ONNX's ops."""
    assert isinstance(model.graph, OnnxGraph)
    return model.graph


def required_inputs(model: "ModelProto") -> "list[ValueInfoProto]":
    """An input with an initializer has a default."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in defaults]


def _port(info: "ValueInfoProto") -> Port:
    kind = info.type.tensor_type
    dtype = FROM_ONNX.get(kind.elem_type)
    sizes = [axis.dim_value if axis.HasField("dim_value") else None for axis in kind.shape.dim]
    return Port(
        name=str(info.name),
        dtype=dtype.name if dtype else None,
        shape=sizes if kind.HasField("shape") else None,
    )
