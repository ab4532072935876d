"""Splitting a serialized ONNX graph into its ops and its wiring.

An op is a node's type, domain and plain attributes. The wiring is all the rest, including every name and
offset. So renaming a value or moving a tensor changes no op's bytes.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from streampack.formats.onnx.schema import CHILDREN
from streampack.storage.wire import Scanner

_OP_TYPE, _ATTRIBUTE, _DOMAIN = 4, 5, 7
_OP_FIELDS = frozenset((_OP_TYPE, _ATTRIBUTE, _DOMAIN))
_TOWARDS_NODES = {
    kind: {number: child for number, child in children.items() if child not in ("tensor", "sparse")}
    for kind, children in CHILDREN.items()
}

_WINDOW = 4  # the hash of this many ops decides whether a shard ends after them
_AVERAGE_OPS_PER_SHARD = 128
# Cuts stay this far apart. So the cuts that an inserted op can affect are two at most.
_GAP = 16


class SplitGraph(NamedTuple):
    # Byte counts to take from the wiring and from the ops in turn, which gives the graph back.
    steps: list[int]
    ops: list[bytes]


def split_graph(model: bytes) -> SplitGraph:
    scanner = Scanner.of_bytes(model)
    # The offsets at which the bytes switch between wiring and ops. They start with wiring.
    turns = [0]
    ops: list[bytes] = []
    plain_fields: set[bytes] = set()

    def visit(kind: str, start: int, end: int) -> None:
        children = _TOWARDS_NODES[kind]
        for number, _, child_start, child_end in scanner.delimited(start, end, children):
            if children[number] == "node":
                visit_node(child_start, child_end)
            else:
                visit(children[number], child_start, child_end)

    def visit_node(start: int, end: int) -> None:
        ops.append(b"")
        for number, head, value_start, value_end in scanner.delimited(start, end, _OP_FIELDS):
            field = model[head:value_end]
            if number == _ATTRIBUTE and field not in plain_fields:
                # An attribute with a tensor or a subgraph holds names and offsets, so it is wiring.
                if any(scanner.delimited(value_start, value_end, CHILDREN["attribute"])):
                    visit("attribute", value_start, value_end)
                    continue
                plain_fields.add(field)
            ops[-1] += field
            if turns[-1] == head:
                turns[-1] = value_end
            else:
                turns.extend((head, value_end))

    visit("model", 0, len(model))
    turns += [len(model), len(model)]
    return SplitGraph([end - start for start, end in pairwise(turns)], list(filter(None, ops)))


def wiring_of(model: bytes, steps: list[int]) -> bytes:
    turns = list(accumulate(steps, initial=0))
    return b"".join([model[start:end] for start, end in zip(turns[::2], turns[1::2], strict=False)])


def cut_ops(ops: list[bytes]) -> list[bytes]:
    """Group the ops into shards by content-defined chunking.

    A cut depends only on the ops just before it, so inserting an op leaves distant shards unchanged.
    """
    shards = []
    start, last_candidate = 0, 0
    for end in range(1, len(ops)):
        if xxh3_64_intdigest(b"".join(ops[max(0, end - _WINDOW) : end])) % _AVERAGE_OPS_PER_SHARD == 0:
            if end - last_candidate > _GAP:
                shards.append(b"".join(ops[start:end]))
                start = end
            last_candidate = end
    return [*shards, b"".join(ops[start:])] if ops else []
