"""A TensorFlow graph as one set of nodes, with its functions inlined."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from streampack.core.errors import ConversionError
from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.frames import raise_loops
from streampack.formats.tensorflow.graphdef_pb2 import Function, Graph, Node
from streampack.formats.tensorflow.nodes import (
    BRANCH_ARGUMENT,
    CASES,
    CONDITIONS,
    LOOP_ARGUMENT,
    LOOPS,
    SWITCHES,
    FlatNode,
    Port,
    Region,
    add_node,
)

MAX_NODES = 2_000_000
_MAX_CALL_DEPTH = 100
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# Inside a function, outputs are referred to by name. These names are not an op's first output.
_LATER_OUTPUTS = {
    "indices": 1,
    "output_true": 1,
    "value_index": 1,
    "batch_mean": 1,
    "batch_variance": 2,
    "idx": 1,
    "lengths": 1,
}


def flatten(graph: Graph) -> dict[str, FlatNode]:
    functions = {function.signature.name: function for function in graph.library.function}
    nodes = {
        node.name: _flat(node, node.name, node.name, map(graphdef.split, _data_inputs(node)), {})
        for node in graph.node
    }
    raise_loops(nodes)
    # A constant in a branch depends on the branch's Switch through a control input.
    for node in (node for node in graph.node if node.op == "Const"):
        pivots = (nodes.get(reference[1:]) for reference in node.input if reference.startswith("^"))
        nodes[node.name].inputs = [(pivot.name, 0) for pivot in pivots if pivot and _is_pivot(pivot, nodes)]
    pending = [(node, 0) for node in nodes.values()]
    while pending:
        call, depth = pending.pop()
        if call.op in (*CONDITIONS, *CASES, *LOOPS) and call.inputs and not call.regions:
            pending += [(inner, depth) for inner in _add_regions(call, nodes)]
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


def _add_regions(owner: FlatNode, nodes: dict[str, FlatNode]) -> list[FlatNode]:
    """Give an If, a Case or a While its regions, each of which is one call. Returns those calls."""
    is_loop, calls = owner.op in LOOPS, []
    outputs = owner.inputs if is_loop else owner.attributes.get("Tout")
    for side, callee in _callees(owner).items():
        name, arguments = f"{owner.name}/{side}", {}
        # The first input of an If or a Case only chooses the branch.
        for position in range(0 if is_loop else 1, len(owner.inputs)):
            op, port = (
                (LOOP_ARGUMENT, (owner.name, position))
                if is_loop
                else (BRANCH_ARGUMENT, owner.inputs[position])
            )
            arguments[position] = add_node(nodes, FlatNode(f"{name}/argument{position}", op, [port])).name
        inputs = [(argument, 0) for argument in arguments.values()]
        calls.append(call := add_node(nodes, FlatNode(name, _CALLS[0], inputs, {"f": callee})))
        count = 1 if side == "cond" else len(outputs) if isinstance(outputs, list) else 0
        owner.regions += (Region(arguments, {index: (call.name, index) for index in range(count)}),)
    return calls


def _callees(owner: FlatNode) -> dict[str, Any]:
    """The function of each region, by a name for that region."""
    if owner.op in LOOPS:
        return {side: owner.attributes.get(side) for side in ("cond", "body")}
    if owner.op in CONDITIONS:
        return {side: owner.attributes.get(f"{side}_branch") for side in ("else", "then")}
    listed = owner.attributes.get("branches")
    return {f"branch{at}": callee for at, callee in enumerate(listed if isinstance(listed, list) else [])}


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

    def place(name: str, output: str) -> int:
        callee = functions.get(ops[name])
        outputs = [argument.name for argument in callee.signature.output_arg] if callee else []
        if output in outputs:
            return outputs.index(output)
        return _LATER_OUTPUTS.get(output, 3 * output.startswith("reserve"))

    # The file does not give the order of an op's outputs. If we would take several for the first, each gets
    # a node of its own, or --input-node would feed one value to them all.
    firsts: dict[str, set[str]] = defaultdict(set)
    for reference in chain(function.ret.values(), *map(_data_inputs, function.node_def)):
        name, output, _ = _parts(reference)
        if name in ops and not place(name, output):
            firsts[name].add(output)
    apart = {name: sorted(outputs) for name, outputs in firsts.items() if len(outputs) > 1}

    def port(reference: str) -> Port:
        name, output, index = _parts(reference)
        if name not in ops:
            return arguments.get(name, (f"{prefix}{reference}", 0))
        if output in apart.get(name, ()):
            return f"{prefix}{name}:{output}", index
        return prefix + name, place(name, output) + index

    inner = []
    for node in function.node_def:
        for ending in ["", *(f":{output}" for output in apart.get(node.name, ()))]:
            name, tensor = prefix + node.name + ending, f"{signature.name}/{node.name}"
            inner.append(_flat(node, name, tensor, map(port, _data_inputs(node)), given))
            if ending:
                inner[-1].attributes.pop("_output_shapes", None)
    nodes.update((node.name, node) for node in inner)
    call.op, call.inputs = (
        "IdentityN",
        [port(function.ret.get(argument.name, "")) for argument in signature.output_arg],
    )
    return inner


def _parts(reference: str) -> tuple[str, str, int]:
    """Inside a function, a reference has a node, the name of one of its outputs, and an index within that."""
    name, _, rest = reference.partition(":")
    output, _, index = rest.partition(":")
    return name, output, graphdef.split(f":{index}")[1]
