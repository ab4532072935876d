"""The nodes of a flattened TensorFlow graph."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from streampack.core.errors import ConversionError

CONDITIONS = ("If", "StatelessIf")
CASES = ("Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
SWITCHES = ("Switch", "RefSwitch")
MERGES = ("Merge", "RefMerge")
# Our own ops, through which values enter a region. The input of the first is the value that its If gets.
# That of the second is the loop's port for the same variable.
BRANCH_ARGUMENT, LOOP_ARGUMENT = "argument of a branch", "variable of a loop"
# The op of a placeholder that was given a value.
FIXED = "fixed placeholder"
# These ops pass their inputs through: output n is input n.
PASSING = (
    *("Identity", "IdentityN", "StopGradient", "PreventGradient", "PlaceholderWithDefault", "Snapshot"),
    *("CheckNumerics", "CheckNumericsV2", "EnsureShape", "ReadVariableOp", "RefIdentity", "Print"),
    "DeepCopy",
)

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
    # An If has its else and its then branch here, a Case its branches, and a While its condition and its
    # body.
    regions: "tuple[Region, ...]" = ()
    # Once such a node has lost the inputs that nothing needs, the former position of each that is left.
    positions: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class Region:
    """Nodes that their owner may run, or run many times. They read nothing but its arguments."""

    # The names of their nodes, by the position of the owner's input that they start from.
    arguments: dict[int, str]
    # By the position of the owner's output. A loop's condition has one.
    results: dict[int, Port]
    # Those between the two, in order, once they are known.
    nodes: list[FlatNode] = field(default_factory=list)


def add_node(nodes: dict[str, FlatNode], node: FlatNode) -> FlatNode:
    """Add a node that the source does not have, under a name that is free."""
    while node.name in nodes:
        node.name += "_"
    nodes[node.name] = node
    return node


def node_at(nodes: Mapping[str, FlatNode], port: Port) -> FlatNode:
    if port[0] not in nodes:
        raise ConversionError(f"the graph is damaged: it reads {port[0]!r}, which it does not have")
    return nodes[port[0]]


class Origins:
    """Follows a port back through the ops that only pass a value on, but not past any of `stops`."""

    def __init__(self, nodes: Mapping[str, FlatNode], stops: Collection[Port] = ()) -> None:
        self._nodes, self._stops = nodes, stops
        # For a port, an earlier one that has the same value.
        self.earlier: dict[Port, Port] = {}

    def __call__(self, port: Port) -> Port:
        chain: dict[Port, None] = {}
        while port not in self._stops:
            node = node_at(self._nodes, port)
            if port not in self.earlier and node.op not in PASSING:
                break
            if port in chain or (port[1] >= len(node.inputs) and port not in self.earlier):
                raise ConversionError(f"the graph is damaged: nothing gives {node.name!r} a value")
            chain[port], port = None, self.earlier.get(port) or node.inputs[port[1]]
        self.earlier.update(dict.fromkeys(chain, port))
        return port
