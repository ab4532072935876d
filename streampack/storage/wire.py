"""The protobuf wire format, scanned without loading what is skipped."""

import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from streampack.core.blobs import Blob
from streampack.core.layouts import Run

VARINT, FIXED64, LENGTH, FIXED32 = 0, 1, 2, 5
WIDTHS = {VARINT: 0, FIXED64: 8, FIXED32: 4}

_BLOCK = 64 << 10
_LONGEST_HEAD = 20  # a tag and a varint
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))
_OVERLONG_VARINT = re.compile(rb"[\x80-\xff]{10}")


class WireError(Exception):
    pass


class Field(NamedTuple):
    number: int
    kind: int
    head: int  # where its tag starts
    start: int  # where its value starts
    end: int


def varint(value: int) -> bytes:
    if value <= 0x7F:
        return bytes((value,))
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def length_field(number: int, content: bytes) -> bytes:
    return varint(number << 3 | LENGTH) + varint(len(content)) + content


class Scanner:
    """Reads fields through `read(offset, size)`, holding one block at a time."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self.size = size
        self._base = 0
        self._block = b""

    @classmethod
    def of_bytes(cls, content: bytes) -> "Scanner":
        return cls(lambda offset, size: content[offset : offset + size], len(content))

    def bytes_at(self, start: int, end: int) -> bytes:
        if self._base <= start and end <= self._base + len(self._block):
            return self._block[start - self._base : end - self._base]
        return self._read(start, end - start)

    def fields(self, start: int, end: int) -> Iterator[Field]:
        while start < end:
            field = self.field_at(start, end)
            yield field
            start = field.end

    def delimited(self, start: int, end: int, numbers: Container[int]) -> Iterator[tuple[int, int, int, int]]:
        """Yields the number, head, start and end of the length-delimited fields that have these numbers.

        It makes the same checks as `fields`, but is faster: it skips short fields without a function call.
        """
        base, block = self._base, self._block
        safe = base + len(block) - 1 if start >= base else 0
        while start < end:
            if start < safe:
                tag, byte = block[start - base], block[start - base + 1]
                if 8 <= tag < 0x80 and byte < 0x80:
                    if tag & 7 == LENGTH and (stop := start + 2 + byte) <= end:
                        if tag >> 3 in numbers:
                            yield tag >> 3, start, start + 2, stop
                        start = stop
                        continue
                    if tag & 7 == VARINT and start + 2 <= end:
                        start += 2
                        continue
            number, kind, head, value_start, start = self.field_at(start, end)
            base, block = self._base, self._block
            safe = base + len(block) - 1
            if kind == LENGTH and number in numbers:
                yield number, head, value_start, start

    def field_at(self, head: int, limit: int) -> Field:
        block_end = self._base + len(self._block)
        if head < self._base or (head + _LONGEST_HEAD > block_end and block_end < self.size):
            self._base, self._block = head, self._read(head, min(_BLOCK, self.size - head))
        tag, start = self._varint(head)
        kind = tag & 7
        if kind == LENGTH:
            length, start = self._varint(start)
            end = start + length
        elif kind == VARINT:
            end = self._varint(start)[1]
        elif kind in WIDTHS:
            end = start + WIDTHS[kind]
        else:
            tag = 0
        if tag < 8:
            raise WireError(f"byte {head} does not start a protobuf field")
        if end > limit:
            what = "the file" if end > self.size else "its message"
            raise WireError(f"the field at byte {head} runs {end - limit} bytes past the end of {what}")
        return Field(tag >> 3, kind, head, start, end)

    def _varint(self, position: int) -> tuple[int, int]:
        block, index = self._block, position - self._base
        try:
            if (value := block[index]) < 0x80:
                return value, position + 1
            value &= 0x7F
            for count in range(1, 10):
                byte = block[index + count]
                value |= (byte & 0x7F) << 7 * count
                if byte < 0x80:
                    return value, position + count + 1
        except IndexError:
            raise WireError("the file ends inside a number") from None
        raise WireError(f"the number at byte {position} is too long")

    def number_runs(self, field: Field, limit: int, kind: int, runs: list[Run]) -> int:
        """Add a piece of a repeated number field to `runs`, and return where the piece ends.

        An unpacked piece takes in the entries that directly follow it.
        """
        width = WIDTHS[kind]

        def add(offset: int, length: int, entries: int, tagged: bool) -> None:
            first = runs[-1].first + runs[-1].entries if runs else 0
            runs.append(Run(first, entries, offset, length, width, tagged))

        if field.kind == kind and field.number >= 16:  # its tag has two bytes
            add(field.start, field.end - field.start, 1, False)
            return field.end
        if field.kind == kind:
            value = b".{%d}" % width if width else rb"[\x80-\xff]{0,9}[\x00-\x7f]"
            entries = re.compile(rb"(?:\x%02x%s)++" % (field.number << 3 | kind, value), re.DOTALL)
            match = entries.match(self.bytes_at(field.head, min(field.head + _BLOCK, limit)))
            if not match:
                raise WireError(f"the tag at byte {field.head} is padded")
            length = match.end()
            add(field.head, length, length // (width + 1) if width else _varint_count(match[0]) // 2, True)
            return field.head + length
        if field.kind != LENGTH or (width and (field.end - field.start) % width):
            raise WireError(f"the field at byte {field.head} does not hold whole numbers of its type")
        position = field.start
        while position < field.end:
            length = min(_BLOCK, field.end - position)
            if width:
                add(position, length, length // width, False)
            else:
                block = self.bytes_at(position, position + length).rstrip(_CONTINUATION_BYTES)
                if not block or _OVERLONG_VARINT.search(block):
                    raise WireError(f"a number after byte {position} is cut off or too long")
                length = len(block)
                add(position, length, _varint_count(block), False)
            position += length
        return field.end


def _varint_count(encoded: bytes) -> int:
    return len(encoded.translate(None, _CONTINUATION_BYTES))


def top_fields(file: Blob) -> set[tuple[int, int]]:
    """The number and the kind of each outermost field, in any order. Empty unless the file parses."""
    with file.open() as descriptor:
        fields = Scanner(partial(file.read_at, descriptor), file.size).fields(0, file.size)
        try:
            return {(field.number, field.kind) for field in islice(fields, 10_000)}
        except WireError:
            return set()
