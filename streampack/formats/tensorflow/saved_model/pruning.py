"""The part of a SavedModel's graph that some of its nodes need."""

from collections.abc import Collection, Iterable

from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.graphdef_pb2 import Graph, Node


def pruned(graph: Graph, ends: Iterable[str], starts: Collection[str] = ()) -> Graph:
    """A copy with what runs before the nodes `ends`, and the functions that this calls.

    It keeps the nodes `starts` too.
    """
    nodes = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}
    needed, pending = set(), [*ends, *starts]
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += (graphdef.split(reference.removeprefix("^"))[0] for reference in nodes[name].input)
    kept = [node for node in graph.node if node.name in needed]
    called, callers = set(), list(kept)
    while callers:
        for name in _callees(callers.pop()):
            if name in functions and name not in called:
                called.add(name)
                callers += functions[name].node_def
    result = Graph(node=kept, versions=graph.versions)
    result.library.function.extend(function for name, function in functions.items() if name in called)
    return result


def _callees(node: Node) -> list[str]:
    return [node.op, *(callee.name for item in node.attr.values() for callee in (item.func, *item.list.func))]
