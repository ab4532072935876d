"""A TensorFlow graph as the graph of a Model. Each Const node's tensor has the node's name."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from streampack.core.blobs import Blob
from streampack.core.model import Graph, Model, Outline, Port, Translation
from streampack.core.options import Options
from streampack.core.tensors import View
from streampack.formats.tensorflow import graphdef, graphdef_pb2
from streampack.formats.tensorflow.flatten import flatten
from streampack.formats.tensorflow.graphdef import Signature, Sizes
from streampack.formats.tensorflow.nodes import PASSING, FlatNode
from streampack.graph.onnx_graph import onnx_graph


@dataclass
class TensorFlowGraph(Graph):
    TITLE = "TensorFlow"
    IS_TRANSLATED = True

    proto: graphdef_pb2.Graph
    # These are only set for a SavedModel.
    signature: Signature | None = None
    # Literals that count as part of the graph, and not as tensors of the model.
    constants: dict[str, View] = field(default_factory=dict)

    def serialized(self) -> bytes:
        content = self.proto.SerializeToString(deterministic=True)
        if self.signature is None:
            return content
        literals = sorted((name, repr(view.layout)) for name, view in self.constants.items())
        return content + ascii((self.signature, literals)).encode()

    def outline(self) -> Outline:
        if self.signature:
            inputs, outputs = (
                [_port(name, tensor.type, tensor.shape) for name, tensor in side.items()]
                for side in (self.signature.inputs, self.signature.outputs)
            )
        else:
            inputs = [
                _port(node.name, node.attr["dtype"].type, graphdef.placeholder_shape(self.proto, node))
                for node in self.proto.node
                if node.op in graphdef.PLACEHOLDERS
            ]
            outputs = [Port(node.name) for node in graphdef.likely_outputs(self.proto)]
        return Outline(graphdef.op_counts(self.proto), inputs, outputs)

    def cut(self, model: Model, options: Options) -> Model:
        """Drop the tensors that the outputs do not need.

        The nodes stay, as the translation cuts them itself.
        """
        from streampack.formats.tensorflow.translation.ends import find_ends

        nodes = find_ends(self.proto, self.signature, options).all_nodes
        needed = {node.tensor for node in nodes if node.op == "Const"}
        return replace(model, tensors={name: view for name, view in model.tensors.items() if name in needed})

    def in_standard_ops(self, model: Model, options: Options, file: Blob, translation: Translation) -> Model:
        from streampack.formats.tensorflow.translation import translate

        model = replace(model, tensors={**model.tensors, **self.constants})
        translated = translate(self.proto, self.signature, model, options, file, translation)
        # Only a lowering needs to trace ops back for its errors, and this reference keeps the graph in
        # memory.
        if translation.is_lowered:
            onnx_graph(translated).source_node = self._source_node
        return translated

    @cached_property
    def _nodes(self) -> dict[str, FlatNode]:
        return flatten(self.proto)

    def _source_node(self, op: str, label: str) -> tuple[str, str] | None:
        nodes = self._nodes
        if self.signature and label in self.signature.outputs:
            label = self.signature.outputs[label].reference
        if (node := nodes.get(label) or nodes.get(graphdef.split(label)[0])) is None:
            return None
        # An output is often an Identity, whose name the last steps of the op before it get. Find that op.
        port = graphdef.split(label)[1] if label not in nodes else 0
        for _ in nodes:  # A damaged graph can have a cycle.
            if node.op not in PASSING or port >= len(node.inputs):
                break
            name, port = node.inputs[port]
            if name not in nodes or nodes[name].op in graphdef.PLACEHOLDERS:
                break
            node = nodes[name]
        # TensorFlow spells a dilated convolution with three nodes, and the last of them is translated to it.
        if (op, node.op) == ("Conv", "BatchToSpaceND"):
            node = nodes.get(node.inputs[0][0], node)
        return node.op, node.name


def _port(name: str, number: int, shape: Sizes | None) -> Port:
    dtype = found.name if (found := graphdef.dtype_of(number)) else graphdef.type_name(number)
    return Port(name, dtype, None if shape is None else list(shape))
