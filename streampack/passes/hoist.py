"""Making every weight an initializer of the main graph: ONNX Runtime takes no other from memory."""

from collections import Counter

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from streampack.model import graph


def hoist_weights(model: ModelProto) -> set[str]:
    """In place. Returns the names of the tensors that cannot move, such as those in functions."""
    definitions = Counter(name for body in graph.bodies(model) for name in graph.defined_values(body))
    hoisted: list[TensorProto] = []
    restoring: list[NodeProto] = []

    def unique(body: GraphProto, name: str) -> str:
        is_output = body is not main and any(output.name == name for output in body.output)
        if definitions[name] > 1 or is_output:
            while name in definitions:
                name += "_"
            definitions[name] = 1
        return name

    def take(body: GraphProto, tensor: TensorProto, name: str) -> str:
        """Add the tensor to the main graph, and return its name there."""
        hoisted.append(TensorProto())
        hoisted[-1].CopyFrom(tensor)
        hoisted[-1].name = unique(body, name)
        return str(hoisted[-1].name)

    def visit(body: GraphProto, outer: set[str]) -> None:
        visible = outer | graph.defined_values(body) if _has_subgraphs(body) else outer
        for node in body.node:
            for attribute in node.attribute:
                for subgraph in graph.subgraphs(attribute):
                    visit(subgraph, visible)
        renamed: dict[str, str] = {}
        for index in reversed(range(len(body.node))):
            node = body.node[index]
            if (
                graph.is_op(node, "Constant")
                and node.output
                and node.attribute
                and graph.placeholder_name(node.attribute[0].t)
            ):
                renamed[node.output[0]] = take(body, node.attribute[0].t, node.output[0])
                del body.node[index]
        # Only an initializer may shadow an outer value, or be the default of an input.
        fixed = {value.name for value in body.input}
        for index in reversed(range(len(body.initializer) if body is not main else 0)):
            tensor = body.initializer[index]
            if graph.placeholder_name(tensor) and tensor.name not in fixed and tensor.name not in outer:
                renamed[tensor.name] = take(body, tensor, tensor.name)
                del body.initializer[index]
        # ONNX Runtime 1.24 fuses such a node with its reader, and then fails to find an outer weight.
        for index in reversed(range(len(body.node) if body is not main else 0)):
            node = body.node[index]
            if graph.is_op(node, "DequantizeLinear") and node.output and renamed.keys() >= {*node.input}:
                name = unique(body, node.output[0])
                restoring.append(NodeProto())
                restoring[-1].CopyFrom(node)
                restoring[-1].input[:], restoring[-1].output[0] = (
                    [renamed[given] for given in node.input],
                    name,
                )
                renamed[node.output[0]] = name
                del body.node[index]
        for old, new in renamed.items():
            if old != new:
                body.node.insert(0, helper.make_node("Identity", [new], [old]))

    main = model.graph
    visit(main, set())
    for node in restoring:
        main.node.insert(0, node)
    main.initializer.extend(reversed(hoisted))
    return {
        name
        for name, slot in graph.placeholders(model)
        if slot.body is not main or slot.role != "initializer"
    }


def _has_subgraphs(body: GraphProto) -> bool:
    return any(graph.subgraphs(attribute) for node in body.node for attribute in node.attribute)
