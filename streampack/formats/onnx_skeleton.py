"""Reading an ONNX file without its weights.

The scanner copies the file's fields as they are, except the values of large tensors, which it only
locates. Protobuf then parses that small copy, so unknown fields survive.
"""

import os
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from streampack.formats.wire import FIXED32, FIXED64, LENGTH, VARINT, Scanner, WireError, length_field
from streampack.model.layouts import Run

RAW_DATA = 9
# TensorProto's repeated number fields, and the wire type of their entries.
NUMBER_FIELDS = {4: FIXED32, 5: VARINT, 7: VARINT, 10: FIXED64, 11: VARINT}
_EXTERNAL_DATA = 13

# The fields that lead from each message towards tensors.
CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}

SMALL_TENSOR = 1024  # bytes
MAX_GRAPH_BYTES = 1 << 30
_MAX_DEPTH = 90  # protobuf's parser stops at 100


@dataclass
class Payload:
    """Where one tensor's values lie in the file."""

    position: int
    # True if the values were left out of the skeleton.
    stripped: bool
    raw: tuple[int, int] | None = None  # offset and length
    runs: dict[int, list[Run]] = field(default_factory=dict)


class Skeleton:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._payloads: list[Payload] = []
        self._copied = 0
        # Each tensor carries its payload's index through the parser, under a key that no file has.
        self._ticket = os.urandom(8).hex()
        try:
            self.model = ModelProto.FromString(self._message("model", 0, scanner.size, 0))
        except DecodeError:
            raise WireError("it is not a valid ModelProto") from None

    def take_payload(self, tensor: TensorProto) -> Payload:
        entries = tensor.external_data
        tickets = [entry.value for entry in entries if entry.key == self._ticket]
        if len(tickets) != 1:
            raise WireError(f"tensor {tensor.name!r} is incomplete or defined twice")
        del entries[-1]
        return self._payloads[int(tickets[0])]

    def _copy(self, start: int, end: int) -> bytes:
        self._copied += end - start
        if self._copied > MAX_GRAPH_BYTES:
            raise WireError("apart from its weights it holds more than the limit of 1 GiB")
        return self._scanner.bytes_at(start, end)

    def _message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        if kind == "tensor":
            return self._tensor(start, end)
        if depth > _MAX_DEPTH:
            raise WireError(f"its graphs nest deeper than the limit of {_MAX_DEPTH // 3}")
        children = CHILDREN[kind]
        parts = []
        for number, wire_type, head, value_start, value_end in self._scanner.fields(start, end):
            if wire_type == LENGTH and number in children:
                parts.append(self._copy(start, head))
                parts.append(
                    length_field(number, self._message(children[number], value_start, value_end, depth + 1))
                )
                start = value_end
        parts.append(self._copy(start, end))
        return b"".join(parts)

    def _tensor(self, start: int, end: int) -> bytes:
        payload = Payload(start, stripped=False)
        parts, values_size = [], 0
        position = kept = start
        while position < end:
            item = self._scanner.field_at(position, end)
            position = item.end
            if item.number == RAW_DATA and item.kind == LENGTH:
                payload.raw = item.start, item.end - item.start
            elif item.number in NUMBER_FIELDS:
                runs = payload.runs.setdefault(item.number, [])
                position = self._scanner.number_runs(item, end, NUMBER_FIELDS[item.number], runs)
            else:
                continue
            parts.append(self._copy(kept, item.head))
            values_size += position - item.head
            kept = position
        parts.append(self._copy(kept, end))
        # A little above the limit, which counts no tags.
        payload.stripped = values_size >= SMALL_TENSOR + 4
        if not payload.stripped:
            parts = [self._scanner.bytes_at(start, end)]
        ticket = length_field(1, self._ticket.encode()) + length_field(2, b"%d" % len(self._payloads))
        self._payloads.append(payload)
        return b"".join(parts) + length_field(_EXTERNAL_DATA, ticket)
