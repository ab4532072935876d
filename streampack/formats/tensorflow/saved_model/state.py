"""The variables that a signature changes as it runs. They are state, and cannot become constants.

A change is harmless if no output reads that variable, as with a counter or the seed of an unused dropout.
"""

from collections.abc import Collection, Mapping

from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.flatten import flatten
from streampack.formats.tensorflow.graphdef_pb2 import Graph
from streampack.formats.tensorflow.nodes import (
    BRANCH_ARGUMENT,
    LOOP_ARGUMENT,
    SWITCHES,
    FlatNode,
    Origins,
    Port,
)

# The ops whose names start with one of these write to the variable that is their first input.
_WRITING = (
    *("Assign", "Apply", "SparseApply", "CountUpTo", "StridedSliceAssign", "RngReadAndSkip", "RngSkip"),
    *("ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceCountUpTo"),
    *("ResourceStridedSliceAssign", "Scatter", "DestroyResourceOp", "Stateful"),
)
_NOT_WRITING = ("ScatterNd", "ScatterNdNonAliasingAdd", "StatefulPartitionedCall")


def _writes(op: str) -> bool:
    return op.startswith(_WRITING) and op not in _NOT_WRITING


def changed_variables(graph: Graph, variables: Collection[str]) -> dict[str, str]:
    """Each with the name of a node that writes to it. If it is unclear where one writes, all count."""
    if not any(_writes(node.op) for node in graphdef.all_nodes(graph)):
        return {}
    nodes = flatten(graph)
    origin, changed = Origins(nodes), dict[str, str]()
    _see_through_regions(nodes, origin)
    for node in (node for node in nodes.values() if _writes(node.op) and node.inputs):
        target = origin(node.inputs[0])[0]
        # An optimizer's op also writes to its slots.
        slots = (origin(port)[0] for port in node.inputs[1:] if "Apply" in node.op)
        if target not in variables:
            return dict.fromkeys(variables, node.name)
        changed |= {name: node.name for name in (target, *slots) if name in variables}
    return changed


def _see_through_regions(nodes: Mapping[str, FlatNode], origin: Origins) -> None:
    earlier: dict[Port, Port] = {}
    for node in (node for node in nodes.values() if node.inputs):
        if node.op in (BRANCH_ARGUMENT, *SWITCHES):
            earlier |= {(node.name, index): node.inputs[0] for index in (0, 1)}
        elif node.op == LOOP_ARGUMENT:
            name, position = node.inputs[0]
            if origin(nodes[name].regions[1].results[position]) == (node.name, 0):
                earlier[node.name, 0] = nodes[name].inputs[position]
    origin.earlier |= earlier
