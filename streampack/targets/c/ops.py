"""Splitting a serialized graph into ops, which hold no names, and the wiring around them."""

from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from streampack.formats.onnx_skeleton import CHILDREN
from streampack.formats.wire import LENGTH, Scanner

_OP_TYPE, _ATTRIBUTE, _DOMAIN = 4, 5, 7

_WINDOW = 4  # ops whose hash decides a cut
_ODDS = 128
# Cuts stay this far apart. So the cuts that an inserted op can affect are two at most.
_GAP = 16


class SplitGraph(NamedTuple):
    wiring: bytes
    # Byte counts to take from the wiring and from the ops in turn, which gives the graph back.
    steps: list[int]
    ops: list[bytes]


def split_graph(model: bytes) -> SplitGraph:
    scanner = Scanner.of_bytes(model)
    ranges: list[list[int]] = []
    ops: list[bytearray] = []

    def visit(kind: str, start: int, end: int) -> None:
        children = CHILDREN[kind]
        if kind == "node":
            ops.append(bytearray())
        for field in scanner.fields(start, end):
            if field.kind != LENGTH:
                continue
            if kind == "node" and (
                field.number in (_OP_TYPE, _DOMAIN)
                or (field.number == _ATTRIBUTE and is_plain(field.start, field.end))
            ):
                ops[-1] += model[field.head : field.end]
                if ranges and ranges[-1][1] == field.head:
                    ranges[-1][1] = field.end
                else:
                    ranges.append([field.head, field.end])
            elif children.get(field.number, "tensor") != "tensor":
                visit(children[field.number], field.start, field.end)

    def is_plain(start: int, end: int) -> bool:
        # Tensors and subgraphs hold names and offsets.
        return not any(field.number in CHILDREN["attribute"] for field in scanner.fields(start, end))

    visit("model", 0, len(model))
    wiring, steps, position = [], [], 0
    for start, end in (*ranges, (len(model), len(model))):
        wiring.append(model[position:start])
        steps += [start - position, end - start]
        position = end
    return SplitGraph(b"".join(wiring), steps, [bytes(op) for op in ops if op])


def cut_ops(ops: list[bytes]) -> list[bytes]:
    """The content of each shard. A cut depends only on the ops just before it, never on a position."""
    shards = []
    start, last_candidate = 0, 0
    for end in range(1, len(ops)):
        if xxh3_64_intdigest(b"".join(ops[max(0, end - _WINDOW) : end])) % _ODDS == 0:
            if end - last_candidate > _GAP:
                shards.append(b"".join(ops[start:end]))
                start = end
            last_candidate = end
    return [*shards, b"".join(ops[start:])] if ops else []
