"""Reading the header of one GGUF file, without trusting any count in it."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.limits import check_count
from streampack.core.tensors import View, shape_fault
from streampack.formats.gguf import MAGIC
from streampack.formats.gguf.codes import FROM_CODE
from streampack.formats.gguf.metadata import ALIGNMENT, ARRAY, NUMBERS, STRING, U32, Metadata

MAX_RANK = 4
MAX_HEADER_BYTES, MAX_KEYS, MAX_STRINGS, MAX_ALIGNMENT = 128 << 20, 65_536, 4_000_000, 2 << 20
_BLOCK = 1 << 20
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, View]


class _Cursor:
    def __init__(self, path: str, read: Callable[[int, int], bytes], size: int) -> None:
        self._path, self._read, self._size = path, read, size
        self._content = bytearray()
        self.position = self._strings = 0

    def fault(self, what: str) -> SourceError:
        return SourceError(f"{self._path} {what}")

    def skip(self, size: int) -> int:
        """Returns where those bytes start."""
        start, self.position = self.position, self.position + size
        if self.position > len(self._content):
            if self.position > self._size:
                raise self.fault(f"is truncated or damaged: its header goes on past its {self._size} bytes")
            if self.position > MAX_HEADER_BYTES:
                raise self.fault("has a header above the limit of 128 MiB")
            known = len(self._content)
            self._content += self._read(known, min(self.position + _BLOCK, self._size) - known)
        return start

    def number(self, kind: struct.Struct) -> Any:
        return kind.unpack_from(self._content, self.skip(kind.size))[0]

    def since(self, start: int) -> bytes:
        return bytes(self._content[start : self.position])

    def text(self) -> str:
        try:
            return self.since(self.skip(self.number(_U64))).decode()
        except UnicodeDecodeError:
            raise self.fault("is damaged: a name in it is not UTF-8") from None

    def skip_value(self, key: str) -> None:
        kind, count = self.number(_U32), 1
        if kind == ARRAY:
            kind, count = self.number(_U32), self.number(_U64)
        if kind in NUMBERS:
            self.skip(count * struct.calcsize(NUMBERS[kind]))
            return
        if kind != STRING:
            raise self.fault(f"is damaged: the key {key!r} has the type {kind}, which is unknown or nested")
        self._strings += count
        if self._strings > MAX_STRINGS:
            raise self.fault(f"has more than the limit of {MAX_STRINGS:,} strings in its header")
        self._skip_strings(count)

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has hundreds of thousands, so `skip` is only called to read more."""
        content, position, length_at = self._content, self.position, _U64.unpack_from
        for _ in range(count):
            if position + 8 > len(content):
                self.skip(position + 8 - self.position)
            position += 8 + length_at(content, position)[0]
        self.skip(position - self.position)

    def metadata(self) -> Metadata:
        found = Metadata()
        if (count := self.number(_U64)) > MAX_KEYS:
            raise self.fault(f"has more than the limit of {MAX_KEYS:,} keys")
        for _ in range(count):
            if (key := self.text()) in found.values:
                raise self.fault(f"has the key {key!r} twice")
            start = self.position
            self.skip_value(key)
            found.values[key] = self.since(start)
        if found.kind(ALIGNMENT) is not None and not (
            found.kind(ALIGNMENT) == U32
            and found.get(ALIGNMENT).bit_count() == 1
            and found.alignment <= MAX_ALIGNMENT
        ):
            raise self.fault("has an alignment that is no power of two up to 2 MiB")
        return found


def parse_metadata(serialized: bytes) -> Metadata:
    return _Cursor(
        "the manifest", lambda start, size: serialized[start : start + size], len(serialized)
    ).metadata()


def read_header(file: Blob) -> Header:
    with file.open() as descriptor:
        cursor = _Cursor(file.path, partial(file.read_at, descriptor), file.size)
        if cursor.since(cursor.skip(len(MAGIC))) != MAGIC:
            raise cursor.fault("is not a GGUF file")
        if (version := cursor.number(_U32)) not in (2, 3):
            what = "is big-endian" if version and not version & 0xFFFF else f"has the GGUF version {version}"
            raise cursor.fault(f"{what}; streampack reads little-endian files of the versions 2 and 3")
        check_count(file.path, count := cursor.number(_U64))
        metadata = cursor.metadata()
        entries = [_entry(cursor, file) for _ in range(count)]
    tensors, end = {}, cursor.position
    start = end + -end % metadata.alignment
    for name, view in sorted(entries, key=lambda entry: (entry[1].offset, entry[1].nbytes)):
        if name in tensors or start + view.offset < end:
            raise cursor.fault(f"is damaged: tensor {name!r} is in it twice, or overlaps another")
        tensors[name] = View(view.dtype, view.shape, file, start + view.offset)
        if (end := start + view.offset + view.nbytes) > file.size:
            raise cursor.fault(f"is truncated: tensor {name!r} ends at byte {end}, and it has {file.size}")
    return Header(metadata, tensors)


def _entry(cursor: _Cursor, file: Blob) -> tuple[str, View]:
    """The view's offset counts from the start of the data."""
    name = cursor.text()
    if (rank := cursor.number(_U32)) > MAX_RANK:
        raise cursor.fault(f"is damaged: tensor {name!r} has rank {rank}")
    shape = tuple(reversed([cursor.number(_U64) for _ in range(rank)]))
    if (dtype := FROM_CODE.get(code := cursor.number(_U32))) is None:
        raise cursor.fault(f"has tensor {name!r} in the unknown type {code}")
    if fault := shape_fault(shape):
        raise cursor.fault(f"is damaged: tensor {name!r} {fault}")
    if (shape or (1,))[-1] % dtype.block_length:
        raise cursor.fault(f"is damaged: the rows of tensor {name!r} are no whole blocks of {dtype.name}")
    return name, View(dtype, shape, file, cursor.number(_U64))
