"""Splitting a serialized ONNX graph into its ops and its wiring.

An op is a node's type, domain and plain attributes. The wiring is all the rest, including every name and
offset. So renaming a value or moving a tensor changes no op's bytes.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from streampack.formats.onnx.schema import CHILDREN
from streampack.storage.wire import Scanner

_NAME, _OP_TYPE, _ATTRIBUTE, _DOMAIN = 3, 4, 5, 7
_OP_FIELDS = frozenset((_NAME, _OP_TYPE, _ATTRIBUTE, _DOMAIN))
_TOWARDS_NODES = {
    kind: {number: child for number, child in children.items() if child not in ("tensor", "sparse")}
    for kind, children in CHILDREN.items()
}


@dataclass(slots=True)
class Op:
    content: bytes = b""
    # These two are for its comment.
    type: bytes = b""
    name: bytes = b""


class SplitGraph(NamedTuple):
    # Byte counts to take from the wiring and from the ops in turn, which gives the graph back.
    steps: list[int]
    ops: list[Op]


def split_graph(model: bytes) -> SplitGraph:
    scanner = Scanner.of_bytes(model)
    # The offsets at which the bytes switch between wiring and ops. They start with wiring.
    turns = [0]
    ops: list[Op] = []
    plain_fields: set[bytes] = set()

    def visit(kind: str, start: int, end: int) -> None:
        children = _TOWARDS_NODES[kind]
        for number, _, child_start, child_end in scanner.delimited(start, end, children):
            if children[number] == "node":
                visit_node(child_start, child_end)
            else:
                visit(children[number], child_start, child_end)

    def visit_node(start: int, end: int) -> None:
        ops.append(op := Op())
        for number, head, value_start, value_end in scanner.delimited(start, end, _OP_FIELDS):
            if number == _NAME:
                op.name = model[value_start:value_end]
                continue
            if number == _OP_TYPE:
                op.type = model[value_start:value_end]
            field = model[head:value_end]
            if number == _ATTRIBUTE and field not in plain_fields:
                # An attribute with a tensor or a subgraph holds names and offsets, so it is wiring.
                if any(scanner.delimited(value_start, value_end, CHILDREN["attribute"])):
                    visit("attribute", value_start, value_end)
                    continue
                plain_fields.add(field)
            # After a subgraph this is one of its ops, which keeps the bytes in the graph's order.
            ops[-1].content += field
            if turns[-1] == head:
                turns[-1] = value_end
            else:
                turns.extend((head, value_end))

    visit("model", 0, len(model))
    turns += [len(model), len(model)]
    return SplitGraph([end - start for start, end in pairwise(turns)], ops)


def wiring_of(model: bytes, steps: list[int]) -> bytes:
    turns = list(accumulate(steps, initial=0))
    return b"".join([model[start:end] for start, end in zip(turns[::2], turns[1::2], strict=False)])
