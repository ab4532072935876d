"""Which nodes of an ONNX graph use each weight."""

from collections import ChainMap
from collections.abc import Mapping

from onnx import FunctionProto, GraphProto, ModelProto

from streampack.graph import walk

# What comes out of these is still the weight, so the nodes behind them use it too.
_PASSING = walk.op_set(
    "Identity Cast CastLike Transpose Reshape Flatten Squeeze Unsqueeze Slice Split "
    "QuantizeLinear DequantizeLinear"
)


def users(model: ModelProto, origins: Mapping[str, str]) -> dict[str, list[str]]:
    """A node without a name goes by its first output. `origins` has the names from before a translation."""
    found: dict[str, dict[str, None]] = {}

    def visit(body: walk.Body, outer: ChainMap[str, str | None]) -> None:
        # A value of this body hides an outer one of the same name.
        weights = outer.new_child(dict.fromkeys(walk.defined_values(body)))
        for tensor in body.initializer[:] if isinstance(body, GraphProto) else ():
            weights[tensor.name] = walk.placeholder_name(tensor)
        for sparse in body.sparse_initializer[:] if isinstance(body, GraphProto) else ():
            weights[sparse.values.name] = walk.placeholder_name(sparse.values)
        for node in body.node:
            if walk.is_op(node, "Constant") and node.output and node.attribute:
                weights[node.output[0]] = walk.placeholder_name(node.attribute[0].t)
        for node in (node for node in body.node if node.op_type != "Constant"):
            read = [weights.get(name) for name in node.input[:]]
            if read and read[0] and node.op_type in _PASSING:
                weights.update(dict.fromkeys(filter(None, node.output[:]), read[0]))
            for attribute in node.attribute[:]:
                read.append(walk.placeholder_name(attribute.t) if attribute.HasField("t") else None)
                for inner in walk.subgraphs(attribute):
                    visit(inner, weights)
            for weight in filter(None, read):
                name = node.name or next(filter(None, node.output[:]), node.op_type)
                # Protobuf gives bytes for a name that is not UTF-8.
                label = name.decode(errors="replace") if isinstance(name, bytes) else name
                found.setdefault(weight, {})[origins.get(label, label)] = None

    roots: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    for root in roots:
        visit(root, ChainMap())
    return {weight: list(names) for weight, names in found.items()}
