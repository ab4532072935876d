"""Making every weight an initializer of the main graph: ONNX Runtime takes no other from memory."""

from collections import Counter
from collections.abc import Callable

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from streampack.graph import walk


def hoist_weights(model: ModelProto) -> set[str]:
    """Change the model in place. Returns the tensors that cannot move, such as those in functions."""
    main, hoister = model.graph, _Hoister(model)
    hoister.visit(main, [])
    return {
        name
        for name, slot in walk.each_placeholder(model)
        if slot.body is not main or slot.role != "initializer"
    }


class _Hoister:
    def __init__(self, model: ModelProto) -> None:
        self._main = model.graph
        counts = Counter(name for body in walk.bodies(model) for name in walk.defined_values(body))
        self._taken = set(counts)
        self._repeated = {name for name, count in counts.items() if count > 1}
        # These will be added to the main graph. A message stays valid after removal from its own graph.
        self._weights: list[TensorProto] = []
        self._restoring: list[NodeProto] = []

    def visit(self, body: GraphProto, outer: list[set[str]]) -> None:
        nodes, inner = body.node[:], walk.inner_graphs(body)
        scopes = [*outer, walk.defined_values(body)] if inner else outer
        for subgraph in inner:
            self.visit(subgraph, scopes)
        is_main = body is self._main
        outputs = set() if is_main else {output.name for output in body.output}
        renamed: dict[str, str] = {}

        def rename(name: str) -> str:
            must_change = name in self._repeated or name in outputs
            renamed[name] = walk.fresh_name(name, self._taken) if must_change else name
            return renamed[name]

        def take(tensor: TensorProto, name: str) -> None:
            tensor.name = rename(name)
            self._weights.append(tensor)

        for node in filter(_is_weight, reversed(nodes)):
            take(node.attribute[0].t, node.output[0])
        nodes = [node for node in nodes if not _is_weight(node)]
        if not is_main:
            # Only an initializer may shadow an outer value, or be the default of an input.
            fixed, staying = [{value.name for value in body.input}, *outer], []
            for tensor in reversed(body.initializer):
                if walk.placeholder_name(tensor) and not any(tensor.name in names for names in fixed):
                    take(tensor, tensor.name)
                else:
                    staying.append(tensor)
            walk.keep_only(body.initializer, staying[::-1])
            nodes = self._without_restoring(nodes, renamed, rename)
        aliases = [walk.add_node(body, "Identity", [new], old) for old, new in renamed.items() if old != new]
        nodes = aliases[::-1] + nodes
        if is_main:
            body.node.extend(reversed(self._restoring))
            nodes = body.node[len(body.node) - len(self._restoring) :] + nodes
            body.initializer.extend(reversed(self._weights))
        walk.keep_only(body.node, nodes)

    def _without_restoring(
        self, nodes: list[NodeProto], renamed: dict[str, str], rename: Callable[[str], str]
    ) -> list[NodeProto]:
        """Move each DequantizeLinear of a hoisted weight to the main graph, and return the other nodes.

        In a subgraph, ONNX Runtime 1.24 fuses the op with its reader, and then fails to find the outer
        weight.
        """
        staying = []
        for node in reversed(nodes):
            if walk.is_op(node, "DequantizeLinear") and node.output and renamed.keys() >= {*node.input}:
                node.input[:] = [renamed[given] for given in node.input]
                node.output[0] = rename(node.output[0])
                self._restoring.append(node)
            else:
                staying.append(node)
        return staying[::-1]


def _is_weight(node: NodeProto) -> bool:
    return walk.is_op(node, "Constant") and bool(
        node.output and node.attribute and walk.placeholder_name(node.attribute[0].t)
    )
