"""A TensorFlow graph as the nodes between its inputs and outputs, with calls inlined and Identities gone."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from streampack.core.errors import ConversionError
from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.graphdef_pb2 import Function, Graph, Node

MAX_NODES = 2_000_000
_MAX_CALL_DEPTH = 100
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_CONDITIONS = ("If", "StatelessIf")
SWITCHES = ("Switch", "RefSwitch")
# These ops pass their inputs through: output n is input n.
PASSING = (
    *("Identity", "IdentityN", "StopGradient", "PreventGradient", "PlaceholderWithDefault", "Snapshot"),
    *(
        "CheckNumerics",
        "CheckNumericsV2",
        "EnsureShape",
        "ReadVariableOp",
        "RefIdentity",
        "Print",
        "DeepCopy",
    ),
)
# Inside a function, outputs are referred to by name. These names are not an op's first output.
_LATER_OUTPUTS = {
    "indices": 1,
    "output_true": 1,
    "value_index": 1,
    "batch_mean": 1,
    "batch_variance": 2,
    "idx": 1,
}

Port = tuple[str, int]


@dataclass(eq=False, slots=True)
class FlatNode:
    """A node of the flattened graph, with its inputs as ports and its attributes as Python values."""

    name: str
    op: str
    inputs: list[Port]
    attributes: dict[str, Any] = field(default_factory=dict)
    # For a constant, its name in the model.
    tensor: str = ""
    # For a call, the results of the Switches that decide whether it is reached.
    pivots: list[Port] = field(default_factory=list)


def flatten(graph: Graph) -> dict[str, FlatNode]:
    functions = {function.signature.name: function for function in graph.library.function}
    nodes = {
        node.name: _flat(node, node.name, node.name, map(graphdef.split, _data_inputs(node)), {})
        for node in graph.node
    }
    # A constant in a branch depends on the branch's Switch through a control input.
    for node in (node for node in graph.node if node.op == "Const"):
        pivots = (nodes.get(reference[1:]) for reference in node.input if reference.startswith("^"))
        nodes[node.name].inputs = [(pivot.name, 0) for pivot in pivots if pivot and _is_pivot(pivot, nodes)]
    pending = [(node, 0) for node in nodes.values()]
    while pending:
        call, depth = pending.pop()
        if call.op in _CONDITIONS and call.inputs:
            pending += [(branch, depth) for branch in _as_switches(call, nodes)]
        callee = call.attributes.get("f") if call.op in _CALLS else None
        if function := functions.get(getattr(callee, "name", call.op)):
            if depth == _MAX_CALL_DEPTH or len(nodes) > MAX_NODES:
                raise ConversionError(
                    f"the calls of {function.signature.name!r} go past the limit of {_MAX_CALL_DEPTH} levels "
                    f"or {MAX_NODES:,} nodes; --weights-only drops the graph"
                )
            given = (
                {name: graphdef.value_of(item) for name, item in callee.attr.items()}
                if callee
                else call.attributes
            )
            pending += [(node, depth + 1) for node in _inline(call, function, given, functions, nodes)]
    return nodes


def _is_pivot(node: FlatNode, nodes: Mapping[str, FlatNode]) -> bool:
    sources = (nodes.get(name) for name, _ in node.inputs)
    return node.op == "Identity" and any(source and source.op in SWITCHES for source in sources)


def _as_switches(call: FlatNode, nodes: dict[str, FlatNode]) -> list[FlatNode]:
    """Rewrites an If as TensorFlow 1 spells it. Returns the calls of its two branches."""

    def added(label: str, op: str, inputs: list[Port], **fields: Any) -> FlatNode:
        name = f"{call.name}/{label}"
        while name in nodes:
            name += "_"
        nodes[name] = FlatNode(name, op, inputs, **fields)
        return nodes[name]

    condition = call.inputs[0]
    pivot, *switches = (
        added(f"switch{index}", "Switch", [port, condition]) for index, port in enumerate(call.inputs)
    )
    branches = [
        added(
            side,
            _CALLS[0],
            [(switch.name, taken) for switch in switches],
            attributes={"f": call.attributes.get(f"{side}_branch")},
            pivots=[(pivot.name, taken)],
        )
        for taken, side in enumerate(("else", "then"))
    ]
    merges = [
        added(f"merge{index}", "Merge", [(branch.name, index) for branch in branches])
        for index in range(len(call.attributes.get("Tout") or ()))
    ]
    call.op, call.inputs = "IdentityN", [(merge.name, 0) for merge in merges]
    return branches


def _data_inputs(node: Node) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]


def _flat(node: Node, name: str, tensor: str, inputs: Iterable[Port], given: Mapping[str, Any]) -> FlatNode:
    attributes = {
        key: given.get(item.placeholder) if item.HasField("placeholder") else graphdef.value_of(item)
        for key, item in node.attr.items()
    }
    return FlatNode(name, node.op, list(inputs), attributes, tensor)


def _inline(
    call: FlatNode,
    function: Function,
    given: Mapping[str, Any],
    functions: Mapping[str, Function],
    nodes: dict[str, FlatNode],
) -> list[FlatNode]:
    signature = function.signature
    arguments = dict(zip((argument.name for argument in signature.input_arg), call.inputs, strict=False))
    ops = {node.name: node.op for node in function.node_def}
    prefix = f"{call.name}/"
    while any(prefix + name in nodes for name in ops):
        prefix += "_"

    def port(reference: str) -> Port:
        name, _, rest = reference.partition(":")
        output, _, index = rest.partition(":")
        if name not in ops:
            return arguments.get(name, (f"{prefix}{reference}", 0))
        callee = functions.get(ops[name])
        outputs = [argument.name for argument in callee.signature.output_arg] if callee else []
        first = (
            outputs.index(output)
            if output in outputs
            else _LATER_OUTPUTS.get(output, 3 * output.startswith("reserve"))
        )
        return prefix + name, first + graphdef.split(f":{index}")[1]

    inner = [
        _flat(node, prefix + node.name, f"{signature.name}/{node.name}", map(port, _data_inputs(node)), given)
        for node in function.node_def
    ]
    for node in inner:
        node.pivots = call.pivots
        node.inputs = list(call.pivots) if node.op == "Const" else node.inputs
    nodes.update((node.name, node) for node in inner)
    call.op, call.inputs = (
        "IdentityN",
        [port(function.ret.get(argument.name, "")) for argument in signature.output_arg],
    )
    return inner


def between(
    nodes: Mapping[str, FlatNode], inputs: Collection[Port], outputs: list[Port]
) -> tuple[list[FlatNode], list[Port]]:
    """The nodes that the outputs need, and the outputs' ports with pass-through ops skipped.

    The nodes are in topological order, unless they form a loop.
    """
    origins: dict[Port, Port] = {}

    def origin(port: Port) -> Port:
        chain: dict[Port, None] = {}
        while port not in inputs and port not in origins and (node := _node(nodes, port)).op in PASSING:
            if port in chain or port[1] >= len(node.inputs):
                raise ConversionError(f"the graph is damaged: nothing gives {node.name!r} a value")
            chain[port], port = None, node.inputs[port[1]]
        port = origins.get(port, port)
        origins.update(dict.fromkeys(chain, port))
        return port

    ends = list(map(origin, outputs))
    ordered, seen = [], set()
    pending: list[Port | FlatNode] = [*reversed(ends)]
    while pending:
        if isinstance(item := pending.pop(), FlatNode):
            ordered.append(item)
        elif item not in inputs and item[0] not in seen:
            seen.add(item[0])
            node = _node(nodes, item)
            node.inputs = list(map(origin, node.inputs))
            pending += [node, *reversed(node.inputs)]
    return ordered, ends


def _node(nodes: Mapping[str, FlatNode], port: Port) -> FlatNode:
    if port[0] not in nodes:
        raise ConversionError(f"the graph is damaged: it reads {port[0]!r}, which it does not have")
    return nodes[port[0]]
