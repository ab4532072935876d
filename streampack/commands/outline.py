"""What `inspect` says about a graph: its op counts, and its inputs and outputs."""

from collections import Counter
from typing import TYPE_CHECKING, TypedDict

from streampack.commands.reports import End
from streampack.core.model import Model
from streampack.graph.element_types import FROM_ONNX

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

    from streampack.formats.barracuda.barracuda_pb2 import Network
    from streampack.formats.mace.mace_pb2 import MultiNet
    from streampack.formats.tensorflow.graphdef_pb2 import Graph


class Outline(TypedDict):
    ops: dict[str, int]
    inputs: list[End]
    outputs: list[End]


def outline(model: Model) -> Outline:
    if model.nets:
        return _of_nets(model.nets)
    if model.network:
        return _of_network(model.network)
    if model.graphdef:
        return _of_graphdef(model.graphdef)
    return _of_onnx(model.graph) if model.graph else Outline(ops={}, inputs=[], outputs=[])


def _of_graphdef(graph: "Graph") -> Outline:
    from streampack.formats.tensorflow import graphdef

    inputs = []
    for node in (node for node in graph.node if node.op in graphdef.PLACEHOLDERS):
        number, shape = node.attr["dtype"].type, graphdef.placeholder_shape(graph, node)
        dtype = found.name if (found := graphdef.dtype_of(number)) else graphdef.type_name(number)
        inputs.append(End(name=node.name, dtype=dtype, shape=None if shape is None else list(shape)))
    outputs = [End(name=node.name, dtype=None, shape=None) for node in graphdef.likely_outputs(graph)]
    return Outline(ops=graphdef.op_counts(graph), inputs=inputs, outputs=outputs)


def _of_nets(nets: "MultiNet") -> Outline:
    from streampack.formats.mace import schema

    inputs, outputs = (
        [
            End(name=end.name, dtype=schema.DTYPE_NAMES.get(end.data_type), shape=list(end.dims) or None)
            for net in nets.net_def
            for end in getattr(net, side)
        ]
        for side in ("input_info", "output_info")
    )
    ops = Counter(op.type for net in nets.net_def for op in net.op)
    return Outline(ops=dict(ops.most_common()), inputs=inputs, outputs=outputs)


def _of_network(network: "Network") -> Outline:
    from streampack.formats.barracuda.schema import TYPE_NAMES

    ops = Counter(TYPE_NAMES.get(layer.type, f"type {layer.type}") for layer in network.layers)
    inputs = [
        End(name=given.name, dtype=None, shape=[size if size > 0 else None for size in given.shape])
        for given in network.inputs
    ]
    outputs = [End(name=name, dtype=None, shape=None) for name in network.outputs]
    return Outline(ops=dict(ops.most_common()), inputs=inputs, outputs=outputs)


def _of_onnx(model: "ModelProto") -> Outline:
    from streampack.graph.walk import op_counts

    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [_end(info) for info in model.graph.input if info.name not in weights]
    return Outline(ops=op_counts(model), inputs=inputs, outputs=list(map(_end, model.graph.output)))


def _end(info: "ValueInfoProto") -> End:
    kind = info.type.tensor_type
    dtype = FROM_ONNX.get(kind.elem_type)
    sizes = [axis.dim_value if axis.HasField("dim_value") else None for axis in kind.shape.dim]
    return End(
        name=str(info.name),
        dtype=dtype.name if dtype else None,
        shape=sizes if kind.HasField("shape") else None,
    )
