"""The variables that a signature changes as it runs. They are state, and cannot become constants.

A change is harmless if no output reads that variable, as with a counter or the seed of an unused dropout.
"""

from collections.abc import Collection, Mapping

import numpy as np

from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.flatten import flatten
from streampack.formats.tensorflow.graphdef_pb2 import Callee, Graph
from streampack.formats.tensorflow.nodes import (
    BRANCH_ARGUMENT,
    CONDITIONS,
    FIXED,
    LOOP_ARGUMENT,
    LOOPS,
    PASSING,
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
    return changed_by(flatten(graph), variables)


def changed_by(nodes: Mapping[str, FlatNode], variables: Collection[str]) -> dict[str, str]:
    """The same for a flattened graph, in which inputs with a fixed value may have turned branches off."""
    origin, changed = Origins(nodes), dict[str, str]()
    _see_through_regions(nodes, origin)
    for node in (node for node in nodes.values() if node.inputs):
        if _writes(node.op):
            # An optimizer's op also writes to its slots.
            ports = node.inputs if "Apply" in node.op else node.inputs[:1]
        elif _has_hidden_code(node):
            ports = node.inputs
        else:
            continue
        targets = [origin(port)[0] for port in ports]
        if any(nodes[name].op == BRANCH_ARGUMENT for name in targets):  # This branch is never taken.
            continue
        if _writes(node.op) and targets[0] not in variables:
            return dict.fromkeys(variables, node.name)
        changed |= {name: node.name for name in targets if name in variables}
    return changed


def _has_hidden_code(node: FlatNode) -> bool:
    """Whether it runs a function that is not inlined, as a loop over a dataset does."""
    if node.regions or node.op in PASSING:
        return False
    lists = (value if isinstance(value, list) else [value] for value in node.attributes.values())
    return any(isinstance(value, Callee) for values in lists for value in values[:1])


def _see_through_regions(nodes: Mapping[str, FlatNode], origin: Origins) -> None:
    """Let `origin` follow a variable out of each loop, and out of each branch that may be taken."""
    earlier: dict[Port, Port] = {}
    for node in (node for node in nodes.values() if node.inputs):
        if node.op in SWITCHES:
            earlier |= {(node.name, index): node.inputs[0] for index in (0, 1)}
        elif node.op == LOOP_ARGUMENT:
            name, position = node.inputs[0]
            if origin(nodes[name].regions[1].results[position]) == (node.name, 0):
                earlier[node.name, 0] = nodes[name].inputs[position]
    origin.earlier |= earlier
    # An outer branch was made earlier, so the condition of an inner one can be followed through it.
    for owner in (node for node in nodes.values() if node.regions and node.op not in LOOPS):
        condition, regions = nodes[origin(owner.inputs[0])[0]], owner.regions
        if owner.op in CONDITIONS and condition.op == FIXED:
            value = np.asarray(condition.attributes["numbers"]).astype(condition.attributes["dtype"].numpy())
            regions = (regions[bool(value)],)
        for name in (name for region in regions for name in region.arguments.values()):
            origin.earlier[name, 0] = nodes[name].inputs[0]
