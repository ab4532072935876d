"""Walking ONNX graphs whose weights are placeholders.

A placeholder is a TensorProto with external data whose location is a tensor's name in the model.
So a graph is always a small, ordinary ModelProto that ONNX's own tools can work on.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

DEFAULT_DOMAINS = ("", "ai.onnx")
# Prefixes of the domains that runtimes supply, even to a model that does not import them.
CONTRIB_DOMAINS = ("com.microsoft", "com.ms.")
RUNTIME_DOMAINS = ("ai.onnx", *CONTRIB_DOMAINS)

Body = GraphProto | FunctionProto


class Slot(NamedTuple):
    """A place where a tensor stands in a graph."""

    tensor: TensorProto
    role: Literal["initializer", "constant", "attribute"]
    name: str  # the value that it defines, or a label if it defines none
    body: Body


def bodies(model: ModelProto) -> Iterator[Body]:
    """The main graph first, then every subgraph and function."""
    roots: list[Body] = [model.graph, *model.functions]
    for training in model.training_info:
        roots += [
            getattr(training, part) for part in ("initialization", "algorithm") if training.HasField(part)
        ]
    for root in roots:
        yield from _with_subgraphs(root)


def _with_subgraphs(body: Body) -> Iterator[Body]:
    yield body
    for _, attribute in _attributes(body):
        for graph in subgraphs(attribute):
            yield from _with_subgraphs(graph)


def subgraphs(attribute: AttributeProto) -> list[GraphProto]:
    return [attribute.g, *attribute.graphs] if attribute.HasField("g") else list(attribute.graphs)


def _attributes(body: Body) -> Iterator[tuple[NodeProto | None, AttributeProto]]:
    if isinstance(body, FunctionProto):
        for attribute in body.attribute_proto:
            yield None, attribute
    for node in body.node:
        for attribute in node.attribute:
            yield node, attribute


def nodes(model: ModelProto) -> Iterator[NodeProto]:
    for body in bodies(model):
        yield from body.node


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


def is_op(node: NodeProto, op_type: str) -> bool:
    return node.op_type == op_type and node.domain in DEFAULT_DOMAINS


def slots(model: ModelProto) -> Iterator[Slot]:
    for body in bodies(model):
        if isinstance(body, GraphProto):
            for tensor in body.initializer:
                yield Slot(tensor, "initializer", tensor.name, body)
            for sparse in body.sparse_initializer:
                yield Slot(sparse.values, "attribute", f"{sparse.values.name}.values", body)
                yield Slot(sparse.indices, "attribute", f"{sparse.values.name}.indices", body)
        for node, attribute in _attributes(body):
            tensors = _attribute_tensors(attribute)
            if not tensors:
                continue
            owner = node.output[0] if node and node.output else body.name
            if node and node.output and is_op(node, "Constant") and attribute.HasField("t"):
                yield Slot(tensors.pop(0), "constant", owner, body)
            for tensor in tensors:
                yield Slot(tensor, "attribute", f"{owner}.{attribute.name}", body)


def _attribute_tensors(attribute: AttributeProto) -> list[TensorProto]:
    tensors = [attribute.t] if attribute.HasField("t") else []
    tensors += attribute.tensors
    sparse = [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []
    for tensor in (*sparse, *attribute.sparse_tensors):
        tensors += [tensor.values, tensor.indices]
    return tensors


def placeholders(model: ModelProto) -> list[tuple[str, Slot]]:
    """Each placeholder, with the name of the model's tensor that it stands for."""
    return [
        (slot.tensor.external_data[0].value, slot)
        for slot in slots(model)
        if slot.tensor.data_location == TensorProto.EXTERNAL
    ]


def set_external(tensor: TensorProto, **entries: str) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)


def value_names(model: ModelProto) -> set[str]:
    names: set[str] = set()
    for body in bodies(model):
        names.update(defined_values(body))
    return names


def defined_values(body: Body) -> set[str]:
    names = {name for node in body.node for name in node.output}
    if isinstance(body, FunctionProto):
        return names.union(body.input)
    names.update(value.name for value in body.input)
    names.update(tensor.name for tensor in body.initializer)
    names.update(sparse.values.name for sparse in body.sparse_initializer)
    return names


def default_opset(owner: ModelProto | FunctionProto) -> int | None:
    return max(
        (entry.version for entry in owner.opset_import if entry.domain in DEFAULT_DOMAINS), default=None
    )


def op_counts(model: ModelProto) -> dict[str, int]:
    counts = Counter(
        node.op_type if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in nodes(model)
    )
    return dict(counts.most_common())


def placeholder_name(tensor: TensorProto | None) -> str | None:
    is_placeholder = tensor is not None and tensor.data_location == TensorProto.EXTERNAL
    return tensor.external_data[0].value if tensor and is_placeholder else None


def fresh_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def leave_ir_3(model: ModelProto) -> None:
    if model.ir_version < 4:
        # From IR 4 on, an initializer listed as an input becomes a real one.
        for body in bodies(model):
            if isinstance(body, GraphProto):
                remove_inputs(body, {tensor.name for tensor in body.initializer})
        model.ir_version = 4


def remove_inputs(body: GraphProto, names: set[str]) -> None:
    kept = [value for value in body.input if value.name not in names]
    if len(kept) < len(body.input):
        del body.input[:]
        body.input.extend(kept)


def values_read(node: NodeProto) -> list[str]:
    names = list(node.input)
    for attribute in node.attribute:
        for subgraph in subgraphs(attribute):
            names += [output.name for output in subgraph.output]
            for inner in subgraph.node:
                names += values_read(inner)
    return names
