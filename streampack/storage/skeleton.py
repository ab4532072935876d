"""Reading a protobuf model without its weights.

The scanner copies the file's fields as they are, except the values of large tensors, which it only
locates. Protobuf then parses that small copy, so unknown fields survive.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from streampack.core.layouts import Run, Runs
from streampack.storage.wire import LENGTH, Scanner, WireError, length_field

SMALL_TENSOR = 1024  # bytes
MAX_GRAPH_BYTES = 1 << 30
_MAX_DEPTH = 90  # protobuf's parser stops at 100


class Schema(NamedTuple):
    # For each kind of message, the fields that lead towards the kind "tensor". The first kind is the root.
    children: Mapping[str, Mapping[int, str]]
    raw_fields: tuple[int, ...]
    # A tensor's repeated number fields, and the wire type of their entries.
    number_fields: Mapping[int, int]
    # Encodes a payload's index as a field. It is added to the tensor, so that the parsed tensor can be
    # matched with its payload.
    index_field: Callable[[int], bytes]


@dataclass(slots=True)
class Payload:
    """Where one tensor's values lie in the file."""

    position: int
    # True if the values were left out of the skeleton.
    stripped: bool
    raw: tuple[int, int] | None = None  # offset and length
    runs: dict[int, list[Run]] = field(default_factory=dict)


def layout_of(runs: list[Run]) -> Runs | None:
    """The layout of these runs, or None if they are plain bytes, as one packed field of floats is."""
    is_plain = all(run.width and not run.tagged for run in runs) and all(
        run.offset + run.length == following.offset for run, following in pairwise(runs)
    )
    return None if is_plain else Runs(tuple(runs))


class Stripper:
    def __init__(self, scanner: Scanner, schema: Schema) -> None:
        self._scanner, self._schema = scanner, schema
        self.payloads: list[Payload] = []
        self._copied = 0
        stripped = self._message(next(iter(schema.children)), 0, scanner.size, 0)
        self.skeleton = self._copy(0, scanner.size) if stripped is None else stripped

    def _copy(self, start: int, end: int) -> bytes:
        self._copied += end - start
        if self._copied > MAX_GRAPH_BYTES:
            raise WireError("apart from its weights it holds more than the limit of 1 GiB")
        return self._scanner.bytes_at(start, end)

    def _message(self, kind: str, start: int, end: int, depth: int) -> bytes | None:
        """The message without its large values, or None if it holds no tensor and so stays as it is."""
        if kind == "tensor":
            return self._tensor(start, end)
        if depth > _MAX_DEPTH:
            raise WireError(f"its graphs nest deeper than the limit of {_MAX_DEPTH // 3}")
        children = self._schema.children[kind]
        content = bytearray()
        for number, head, value_start, value_end in self._scanner.delimited(start, end, children):
            if (child := self._message(children[number], value_start, value_end, depth + 1)) is not None:
                content += self._copy(start, head)
                content += length_field(number, child)
                start = value_end
        return bytes(content + self._copy(start, end)) if content else None

    def _tensor(self, start: int, end: int) -> bytes:
        payload = Payload(start, stripped=False)
        parts, values_size = [], 0
        position = kept = start
        while position < end:
            item = self._scanner.field_at(position, end)
            position = item.end
            if item.number in self._schema.raw_fields and item.kind == LENGTH:
                payload.raw = item.start, item.end - item.start
            elif item.number in self._schema.number_fields:
                runs = payload.runs.setdefault(item.number, [])
                position = self._scanner.number_runs(item, end, self._schema.number_fields[item.number], runs)
            else:
                continue
            parts.append(self._copy(kept, item.head))
            values_size += position - item.head
            kept = position
        parts.append(self._copy(kept, end))
        # values_size includes a field's tag and length, which SMALL_TENSOR does not, hence the 4.
        payload.stripped = values_size >= SMALL_TENSOR + 4
        if not payload.stripped:
            parts = [self._scanner.bytes_at(start, end)]
        self.payloads.append(payload)
        return b"".join(parts) + self._schema.index_field(len(self.payloads) - 1)
