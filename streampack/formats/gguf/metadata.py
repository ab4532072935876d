"""The keys of a GGUF header. Values stay encoded, so one that is only passed on keeps its bytes."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from streampack.core.model import Graph, Outline

U16, U32, I32, F32, BOOL, STRING, ARRAY = 2, 4, 5, 6, 7, 8, 9
# The struct module's code for each type of number.
NUMBERS = {
    0: "B",
    1: "b",
    U16: "H",
    3: "h",
    U32: "I",
    I32: "i",
    F32: "f",
    BOOL: "?",
    10: "Q",
    11: "q",
    12: "d",
}

DEFAULT_ALIGNMENT = 32
ARCHITECTURE, ALIGNMENT = "general.architecture", "general.alignment"
SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"

Scalar = str | bool | int | float


def string(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return len(encoded).to_bytes(8, "little") + encoded


@dataclass
class Metadata(Graph):
    """It stands in for a graph, since it tells llama.cpp which one to build around the tensors."""

    TITLE = "GGUF"
    IS_PORTABLE = False
    IS_METADATA = True
    TARGETS = "gguf"

    # Each has its type, and then its content.
    values: dict[str, bytes] = field(default_factory=dict)

    def set(self, key: str, value: Scalar, kind: int | None = None) -> None:
        """By default a count is a u32 and a real number an f32, as llama.cpp expects of nearly every key."""
        kind = {str: STRING, bool: BOOL, int: U32, float: F32}[type(value)] if kind is None else kind
        content = string(value) if isinstance(value, str) else struct.pack(f"<{NUMBERS[kind]}", value)
        self.values[key] = struct.pack("<I", kind) + content

    def set_strings(self, key: str, texts: Sequence[str]) -> None:
        content, length = bytearray(struct.pack("<IIQ", ARRAY, STRING, len(texts))), struct.Struct("<Q").pack
        for encoded in map(str.encode, texts):
            content += length(len(encoded))
            content += encoded
        self.values[key] = bytes(content)

    def set_numbers(self, key: str, numbers: Sequence[float], kind: int) -> None:
        self.values[key] = struct.pack(
            f"<IIQ{len(numbers)}{NUMBERS[kind]}", ARRAY, kind, len(numbers), *numbers
        )

    def kind(self, key: str) -> int | None:
        return int.from_bytes(self.values[key][:4], "little") if key in self.values else None

    def get(self, key: str) -> Any:
        """None if it is missing. An array gives its first element."""
        kind, content = self.kind(key), self.values.get(key, b"")[4:]
        if kind == ARRAY:
            kind, content = int.from_bytes(content[:4], "little"), content[12:]
        if kind is None or not content:
            return None
        if kind == STRING:
            return content[8:][: int.from_bytes(content[:8], "little")].decode(errors="surrogateescape")
        return struct.unpack_from(f"<{NUMBERS[kind]}", content)[0]

    @property
    def alignment(self) -> int:
        return int(self.get(ALIGNMENT) or DEFAULT_ALIGNMENT)

    def serialized(self) -> bytes:
        """Their count and then the keys, as they stand in a header."""
        pairs = (part for key, value in self.values.items() for part in (string(key), value))
        return b"".join([len(self.values).to_bytes(8, "little"), *pairs])

    def outline(self) -> Outline:
        return Outline({}, [], [])
