"""The nodes of a flattened graph that its outputs need, in the order in which they can run."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from streampack.formats.tensorflow.nodes import LOOP_ARGUMENT, LOOPS, FlatNode, Origins, Port, Region, node_at


class Needed(NamedTuple):
    # In topological order, unless they form a cycle. Those of a region are in the region.
    nodes: list[FlatNode]
    # The outputs' ports, with pass-through ops skipped.
    ends: list[Port]
    # Also those in regions.
    all_nodes: list[FlatNode]


def between(nodes: Mapping[str, FlatNode], inputs: Collection[Port], outputs: list[Port]) -> Needed:
    """Find the nodes that lead from the inputs to the outputs.

    This changes them: they skip pass-through ops, and an If or a While loses what nothing needs.
    """
    origin = Origins(nodes, inputs)
    owners = [node for node in nodes.values() if node.regions]
    unchanged = _unchanged_variables(owners, origin)
    ends = list(map(origin, outputs))
    owners = _trim(nodes, inputs, ends, origin, unchanged) if owners else []

    def in_order(results: Iterable[Port], arguments: Collection[str] = ()) -> tuple[list[FlatNode], set[str]]:
        ordered, seen = [], set()
        pending: list[Port | FlatNode] = [*reversed(list(results))]
        while pending:
            if isinstance(item := pending.pop(), FlatNode):
                ordered.append(item)
            elif item not in inputs and item[0] not in seen:
                seen.add(item[0])
                if item[0] not in arguments:
                    node = node_at(nodes, item)
                    node.inputs = list(map(origin, node.inputs))
                    pending += [node, *reversed(node.inputs)]
        return ordered, seen

    outer, _ = in_order(ends)
    inner = []
    for region in (region for owner in owners for region in owner.regions):
        region.results = {position: origin(port) for position, port in region.results.items()}
        region.nodes, reached = in_order(region.results.values(), set(region.arguments.values()))
        region.arguments = {position: name for position, name in region.arguments.items() if name in reached}
        inner += region.nodes
    return Needed(outer, ends, outer + inner)


def _unchanged_variables(owners: list[FlatNode], origin: Origins) -> set[Port]:
    """The ports of the variables that a loop only hands on. Its weights are among them, and stay constant."""
    found = set()
    # An inner loop was made later, and has to be seen through first.
    for loop in (owner for owner in reversed(owners) if owner.op in LOOPS):
        body = loop.regions[1]
        for position, name in body.arguments.items():
            if origin(body.results[position]) == (name, 0):
                found.add(port := (loop.name, position))
                origin.earlier[port] = loop.inputs[position]
    return found


def _giving(owner: FlatNode) -> tuple[Region, ...]:
    """The regions whose results are those of their owner: all but a loop's condition."""
    return owner.regions[1:] if owner.op in LOOPS else owner.regions


def _trim(
    nodes: Mapping[str, FlatNode],
    inputs: Collection[Port],
    ends: list[Port],
    origin: Origins,
    unchanged: set[Port],
) -> list[FlatNode]:
    """Cut each If and While down to what the ends need, and return those that are left.

    One that was traced for training also collects values for its gradient, with ops that we do not translate.
    """
    live: dict[FlatNode, None] = {}
    wanted: set[Port] = set()
    pending = list(ends)

    def want(owner: FlatNode, position: int) -> None:
        if (owner.name, position) not in wanted and position in _giving(owner)[0].results:
            wanted.add((owner.name, position))
            if owner.op in LOOPS:
                pending.append(owner.inputs[position])
            pending.extend(region.results[position] for region in _giving(owner))

    while pending:
        if (port := origin(pending.pop())) in inputs:
            continue
        if (node := nodes[port[0]]).regions:
            want(node, port[1])
        if node in live:
            continue
        live[node] = None
        if node.regions:
            pending.append(node.regions[0].results[0] if node.op in LOOPS else node.inputs[0])
        elif node.op != LOOP_ARGUMENT or not node.inputs:
            pending += node.inputs
        elif node.inputs[0] in unchanged:
            pending.append(origin.earlier[node.inputs[0]])
        elif (loop := nodes[node.inputs[0][0]]).regions:
            want(loop, node.inputs[0][1])

    for node in live:
        if node.op == LOOP_ARGUMENT:
            node.inputs = []
        elif node.regions:
            for region in _giving(node):
                region.results = {
                    at: port for at, port in region.results.items() if (node.name, at) in wanted
                }
            read = {
                at for region in node.regions for at, name in region.arguments.items() if nodes[name] in live
            }
            node.positions = tuple(sorted(read.union(node.regions[1].results if node.op in LOOPS else [0])))
            node.inputs = [node.inputs[position] for position in node.positions]
    return [node for node in live if node.regions]
