"""Turning a loop of Enter, Merge, Switch, NextIteration and Exit nodes into one While.

TensorFlow 1 writes loops in that way, and so does freezing a graph of TensorFlow 2.
"""

from collections import defaultdict

from streampack.formats.tensorflow.nodes import (
    LOOP_ARGUMENT,
    MERGES,
    SWITCHES,
    FlatNode,
    Port,
    Region,
    add_node,
)

_ENTERS, _NEXTS, _EXITS = ((op, f"Ref{op}") for op in ("Enter", "NextIteration", "Exit"))


class _Frame:
    """The nodes of one loop."""

    def __init__(self) -> None:
        # For each variable's Merge, its first value and its next one.
        self.variables: dict[FlatNode, tuple[Port, Port]] = {}
        self.constants: list[FlatNode] = []
        self.switches: list[FlatNode] = []
        self.conditions: set[FlatNode] = set()


def raise_loops(nodes: dict[str, FlatNode]) -> None:
    """Change the nodes in place. A loop of any other form stays, and its ops are refused later."""

    def read(node: FlatNode, ops: tuple[str, ...]) -> FlatNode | None:
        sources = (nodes.get(name) for name, index in node.inputs if not index)
        return next((source for source in sources if source and source.op in ops and source.inputs), None)

    frames: dict[str, _Frame] = defaultdict(_Frame)
    frame_of: dict[FlatNode, _Frame] = {}
    for node in nodes.values():
        if node.op in _ENTERS and node.inputs and node.attributes.get("is_constant"):
            frames[str(node.attributes.get("frame_name"))].constants.append(node)
        elif node.op in MERGES and (enter := read(node, _ENTERS)) and (following := read(node, _NEXTS)):
            frame_of[node] = frames[str(enter.attributes.get("frame_name"))]
            frame_of[node].variables[node] = enter.inputs[0], following.inputs[0]
    for node in (node for node in nodes.values() if node.op in SWITCHES):
        merge, condition = read(node, MERGES), read(node, ("LoopCond",))
        if merge in frame_of and merge and condition:
            frame_of[merge].switches.append(node)
            frame_of[merge].conditions.add(condition)
    raised: set[str] = set()
    for frame in frames.values():
        if len(frame.conditions) == 1:
            _raise(frame, nodes)
            raised.update(switch.name for switch in frame.switches)
    for node in nodes.values():
        if node.op in _EXITS and node.inputs and node.inputs[0][0] in raised:
            node.op = "Identity"


def _raise(frame: _Frame, nodes: dict[str, FlatNode]) -> None:
    (condition,) = frame.conditions
    ends = frame.variables | {enter: (enter.inputs[0], (enter.name, 0)) for enter in frame.constants}
    arguments = dict(enumerate(node.name for node in ends))
    regions = (
        Region(dict(arguments), {0: condition.inputs[0]}),
        Region(dict(arguments), dict(enumerate(following for _, following in ends.values()))),
    )
    name = condition.name.rpartition("/")[0] or "while"
    loop = add_node(nodes, FlatNode(name, "While", [first for first, _ in ends.values()], regions=regions))
    for position, node in enumerate(ends):
        node.op, node.inputs = LOOP_ARGUMENT, [(loop.name, position)]
    for switch in frame.switches:
        # Its first result leaves the loop, and its second goes into the body.
        merge = next(nodes[name] for name, _ in switch.inputs if nodes.get(name) in frame.variables)
        switch.op, switch.inputs = "IdentityN", [merge.inputs[0], (merge.name, 0)]
