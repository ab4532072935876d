"""A graph with its names resolved: which op makes each value, which ones read it, and its type.

Types follow from the ops' type constraints. ONNX's shape inference would be slower, and gives up
on a whole op where only a shape is in doubt.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, helper

from streampack.graph import walk

UNKNOWN, NOT_A_TENSOR = TensorProto.UNDEFINED, -1
_TYPES = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}


@dataclass(eq=False, slots=True)
class Value:
    name: str
    scope: "Scope"
    type: int = UNKNOWN
    constant: TensorProto | None = None  # also an input's default
    maker: "Op | None" = None
    readers: "list[tuple[Op, int]]" = field(default_factory=list)
    # True for an input or an output of its graph, whose type must not change.
    is_exposed: bool = False


class Signature(NamedTuple):
    """The type variable of each formal parameter; the last one stands for any more."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: dict[str, frozenset[int]]
    # Variadic parameters whose members need not have the same type.
    mixed: frozenset[str]

    def of_input(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)] if self.inputs else ""

    def of_output(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]


@dataclass(eq=False, slots=True)
class Op:
    node: NodeProto
    kind: str  # the op type; with its domain, if that is not ONNX's own
    signature: Signature | None
    inputs: list[Value | None]
    outputs: list[Value | None] = field(default_factory=list)
    subgraphs: "list[Scope]" = field(default_factory=list)

    def attribute(self, name: str, default: object = None) -> object:
        found = (helper.get_attribute_value(item) for item in self.node.attribute if item.name == name)
        return next(found, default)


@dataclass(eq=False, slots=True)
class Scope:
    body: GraphProto
    outer: "Scope | None"
    values: dict[str, Value] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)  # in topological order
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def find(self, name: str) -> Value:
        scope = self
        while name not in scope.values and scope.outer:
            scope = scope.outer
        return scope.values.get(name) or scope.values.setdefault(name, Value(name, scope))

    def all_scopes(self) -> "Iterator[Scope]":
        yield self
        for op in self.ops:
            for subgraph in op.subgraphs:
                yield from subgraph.all_scopes()

    def all_ops(self) -> Iterator[Op]:
        return (op for scope in self.all_scopes() for op in scope.ops)

    def all_values(self) -> Iterator[Value]:
        return (value for scope in self.all_scopes() for value in scope.values.values())

    def release(self) -> None:
        """Break the reference cycles, so that a large graph is freed before the next pass needs memory."""
        for scope in list(self.all_scopes()):
            for value in scope.values.values():
                value.readers.clear()
                value.maker = None
            scope.values, scope.ops, scope.inputs, scope.outputs = {}, [], [], []


def resolve(model: ModelProto) -> Scope:
    """Resolve the main graph and its subgraphs. Calls of local functions are ops without a signature."""
    return _resolve(model.graph, None, walk.default_opset(model) or 0, [])


def _resolve(body: GraphProto, outer: Scope | None, opset: int, passed: list[Value | None]) -> Scope:
    scope = Scope(body, outer)
    scope.values = {name: Value(name, scope) for name in sorted(walk.defined_values(body)) if name}
    declared = {info.name: _declared_type(info) for info in (*body.value_info, *body.output)}
    for index, info in enumerate(body.input):
        value, origin = scope.find(info.name), passed[index] if index < len(passed) else None
        value.type, value.is_exposed = _declared_type(info) or (origin.type if origin else UNKNOWN), True
        scope.inputs.append(value)
    for tensor in body.initializer:
        value = scope.find(tensor.name)
        value.type, value.constant = tensor.data_type, tensor
    for node in _in_order(body):
        is_standard = node.domain in walk.DEFAULT_DOMAINS
        op = Op(
            node,
            node.op_type if is_standard else f"{node.domain}.{node.op_type}",
            _signature(node.op_type, opset) if is_standard else None,
            [scope.find(name) if name else None for name in node.input[:]],
            [scope.values[name] if name else None for name in node.output[:]],
        )
        for index, read in enumerate(op.inputs):
            if read:
                read.readers.append((op, index))
        handed_on = op.inputs if op.kind in ("Loop", "Scan") else []
        for attribute in node.attribute[:]:
            op.subgraphs += [_resolve(inner, scope, opset, handed_on) for inner in walk.subgraphs(attribute)]
        _infer(op, declared)
        scope.ops.append(op)
    scope.outputs = [scope.find(info.name) for info in body.output]
    for value in scope.outputs:
        value.is_exposed = True
    return scope


def _in_order(body: GraphProto) -> list[NodeProto]:
    """The nodes in topological order. ONNX requires that order, but runtimes accept any."""
    nodes = list(body.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output[:] if name}
    if all(
        makers.get(name, -1) < index for index, node in enumerate(nodes) for name in walk.values_read(node)
    ):
        return nodes
    needs = [[makers[name] for name in walk.values_read(node) if name in makers] for node in nodes]
    try:
        return [nodes[index] for index in TopologicalSorter(dict(enumerate(needs))).static_order()]
    except CycleError:
        return nodes


def _declared_type(info: ValueInfoProto) -> int:
    kind = info.type.WhichOneof("value")
    return info.type.tensor_type.elem_type if kind == "tensor_type" else NOT_A_TENSOR if kind else UNKNOWN


def _infer(op: Op, declared: dict[str, int]) -> None:
    bound: dict[str, int] = {}
    if signature := op.signature:
        reads = [(signature.of_input(index), value) for index, value in enumerate(op.inputs) if value]
        bound = {name: value.type for name, value in reads if value.type and name not in signature.mixed}
        # An unknown op's result has no type yet. It takes that of an operand with the same type variable.
        for name, value in reads:
            value.type = value.type or bound.get(name, UNKNOWN)
    for index, made in enumerate(op.outputs):
        if made:
            made.maker = op
            made.type = _output_type(op, index, bound) or declared.get(made.name, UNKNOWN)
    if op.kind == "Constant" and op.outputs and (made := op.outputs[0]):
        made.constant = _constant_of(op)
        made.type = made.constant.data_type if made.constant else made.type


def _output_type(op: Op, index: int, bound: dict[str, int]) -> int:
    if op.signature is None:
        return UNKNOWN
    variable = op.signature.of_output(index)
    if op.subgraphs and op.kind != "SequenceMap":
        results = op.subgraphs[0].outputs[-len(op.outputs) :]
        return results[index].type if index < len(results) else UNKNOWN
    if variable in bound:
        return bound[variable]
    if len(allowed := op.signature.allowed[variable]) == 1:
        return next(iter(allowed))
    if op.kind == "ConstantOfShape":
        return getattr(op.attribute("value"), "data_type", TensorProto.FLOAT)
    named = op.attribute("to") or op.attribute("dtype")
    return named if isinstance(named, int) else UNKNOWN


def _constant_of(op: Op) -> TensorProto | None:
    for attribute in op.node.attribute:
        if attribute.name == "value" and attribute.HasField("t"):
            return attribute.t
        if attribute.name in ("value_float", "value_floats"):
            numbers = attribute.floats if attribute.name == "value_floats" else [attribute.f]
            return TensorProto(data_type=TensorProto.FLOAT, dims=[len(numbers)], float_data=numbers)
    return None


@cache
def _signature(op_type: str, opset: int) -> Signature | None:
    try:
        schema = defs.get_schema(op_type, opset)
    except defs.SchemaError:
        return None
    parameters = (*schema.inputs, *schema.outputs)
    return Signature(
        tuple(parameter.type_str for parameter in schema.inputs),
        tuple(parameter.type_str for parameter in schema.outputs),
        {p.type_str: frozenset(_TYPES.get(name, NOT_A_TENSOR) for name in p.types) for p in parameters},
        frozenset(parameter.type_str for parameter in parameters if not parameter.is_homogeneous),
    )
