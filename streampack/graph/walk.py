"""Walking ONNX graphs whose weights are placeholders.

A placeholder is a TensorProto with external data whose location is a tensor's name in the model.
So a graph is always a small, ordinary ModelProto that ONNX's own tools can work on.

Loops that run for every node take a repeated field as `field[:]`. Iterating over the field itself
ends with an exception inside protobuf, which costs more than the few items do.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from math import inf
from typing import Any, Literal, NamedTuple

from google.protobuf.message import Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

DEFAULT_DOMAINS = ("", "ai.onnx")
# Prefixes of the domains that runtimes supply, even to a model that does not import them.
CONTRIB_DOMAINS = ("com.microsoft", "com.ms.")
RUNTIME_DOMAINS = ("ai.onnx", *CONTRIB_DOMAINS)

MAX_SUBGRAPHS = 10_000
_MAX_UNDERSCORES = 4

Body = GraphProto | FunctionProto


class Slot(NamedTuple):
    """A place where a tensor stands in a graph."""

    tensor: TensorProto
    role: Literal["initializer", "constant", "attribute"]
    name: str  # the value that it defines, or a label if it defines none
    body: Body


_Attributes = list[tuple[NodeProto | None, AttributeProto]]


def bodies(model: ModelProto) -> Iterator[Body]:
    """The main graph first, then every subgraph and function."""
    return (body for body, _ in _walk(_roots(model)))


def too_many_subgraphs(model: ModelProto) -> str | None:
    """Why the model is too large for ONNX's shape inference and version converter, or None.

    Both copy all outer names for each subgraph.
    """
    count = sum(isinstance(body, GraphProto) for body in bodies(model)) - 1
    if count > MAX_SUBGRAPHS:
        return f"it has {count:,} subgraphs, and the limit is {MAX_SUBGRAPHS:,}"
    return None


def _roots(model: ModelProto) -> list[Body]:
    roots: list[Body] = [model.graph, *model.functions]
    for training in model.training_info:
        roots += [
            getattr(training, part) for part in ("initialization", "algorithm") if training.HasField(part)
        ]
    return roots


def _walk(roots: Sequence[Body]) -> Iterator[tuple[Body, _Attributes]]:
    for body in roots:
        attributes = _attributes(body)
        yield body, attributes
        for _, attribute in attributes:
            if inner := subgraphs(attribute):
                yield from _walk(inner)


def subgraphs(attribute: AttributeProto) -> list[GraphProto]:
    return [attribute.g, *attribute.graphs[:]] if attribute.HasField("g") else attribute.graphs[:]


def inner_graphs(body: Body) -> list[GraphProto]:
    """The subgraphs of the body's own nodes, without those nested in them."""
    return [inner for node in body.node for attribute in node.attribute[:] for inner in subgraphs(attribute)]


def _attributes(body: Body) -> _Attributes:
    found: _Attributes = []
    if isinstance(body, FunctionProto):
        found += [(None, attribute) for attribute in body.attribute_proto]
    found += [(node, attribute) for node in body.node for attribute in node.attribute[:]]
    return found


def nodes(model: ModelProto) -> Iterator[NodeProto]:
    pending = _roots(model)[::-1]
    while pending:
        body, inner = pending.pop(), []
        for attribute in body.attribute_proto if isinstance(body, FunctionProto) else ():
            inner += subgraphs(attribute)
        for node in body.node:
            yield node
            for attribute in node.attribute[:]:
                inner += subgraphs(attribute)
        pending += reversed(inner)


def inlined_size(model: ModelProto) -> float:
    """The number of nodes once local functions are inlined. Infinite if a function is recursive."""

    def kinds(body: Body) -> list[tuple[str, str]]:
        return [(node.domain, node.op_type) for inner, _ in _walk([body]) for node in inner.node]

    calls = {(function.domain, function.name): kinds(function) for function in model.functions}
    sizes: dict[tuple[str, str], int] = {}
    try:
        for kind in TopologicalSorter(calls).static_order():
            sizes[kind] = sum(map(sizes.__getitem__, calls[kind])) if kind in calls else 1
    except CycleError:
        return inf
    return sum(sizes.get(kind, 1) for kind in kinds(model.graph))


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


def is_op(node: NodeProto, op_type: str) -> bool:
    return node.op_type == op_type and node.domain in DEFAULT_DOMAINS


def slots(model: ModelProto) -> Iterator[Slot]:
    for body, attributes in _walk(_roots(model)):
        if isinstance(body, GraphProto):
            for tensor in body.initializer[:]:
                yield Slot(tensor, "initializer", tensor.name, body)
            for sparse in body.sparse_initializer[:]:
                yield Slot(sparse.values, "attribute", f"{sparse.values.name}.values", body)
                yield Slot(sparse.indices, "attribute", f"{sparse.values.name}.indices", body)
        for node, attribute in attributes:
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
    tensors += attribute.tensors[:]
    sparse = [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []
    for tensor in sparse + attribute.sparse_tensors[:]:
        tensors += [tensor.values, tensor.indices]
    return tensors


Placeholders = list[tuple[str, Slot]]


def placeholders(model: ModelProto) -> Placeholders:
    """Each placeholder, with the name of the model's tensor that it stands for."""
    return list(each_placeholder(model))


def each_placeholder(model: ModelProto) -> Iterator[tuple[str, Slot]]:
    """Like `placeholders`, but lazy, so the caller must not add or remove any while it iterates."""
    for slot in slots(model):
        if slot.tensor.data_location == TensorProto.EXTERNAL:
            yield slot.tensor.external_data[0].value, slot


def set_external(tensor: TensorProto, **entries: str) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    pairs = tensor.external_data
    del pairs[:]
    for key, value in entries.items():
        pair = pairs.add()
        pair.key, pair.value = key, value


def value_names(model: ModelProto) -> set[str]:
    names: set[str] = set()
    for body in bodies(model):
        names.update(defined_values(body))
    return names


def defined_values(body: Body) -> set[str]:
    names = {name for node in body.node for name in node.output[:]}
    if isinstance(body, FunctionProto):
        return names.union(body.input)
    names.update(value.name for value in body.input[:])
    names.update(tensor.name for tensor in body.initializer[:])
    names.update(sparse.values.name for sparse in body.sparse_initializer[:])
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
    for _ in range(_MAX_UNDERSCORES):
        if name in taken:
            name += "_"
    # Thousands of subgraphs may use one name, which must not grow with each of them.
    while name in taken:
        name += str(len(taken))
    taken.add(name)
    return name


def add_node(body: Body, op_type: str, inputs: list[str], output: str, **integers: int) -> NodeProto:
    """Append a node. Building it in place takes a fraction of the memory of building and copying it."""
    node = body.node.add(op_type=op_type, input=inputs, output=[output])
    for name in sorted(integers):
        node.attribute.add(name=name, i=integers[name], type=AttributeProto.INT)
    return node


def keep_only(field: Any, items: Sequence[Message]) -> None:
    """Reduce a repeated field to `items`, in that order. None is copied, so references stay valid."""
    places = {id(item): place for place, item in enumerate(items)}
    field.sort(key=lambda item: places.get(id(item), len(items)))
    del field[len(items) :]


def upgrade_to_ir_4(model: ModelProto) -> None:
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
    names = node.input[:]
    for attribute in node.attribute[:]:
        for subgraph in subgraphs(attribute):
            names += [output.name for output in subgraph.output]
            for inner in subgraph.node:
                names += values_read(inner)
    return names
