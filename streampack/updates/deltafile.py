"""The delta file's frame: a header, a body that is read in order, and a checksum of both."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntFlag
from pathlib import Path
from struct import Struct
from typing import Any, BinaryIO

from xxhash import xxh3_128

from streampack.core.errors import DeltaError, OutputError, os_errors_as
from streampack.core.system import sync_to_disk
from streampack.pack.folder import start_writeback, sync, temporary_path, write_at

MAGIC = b"SPACKDLT"
VERSION = 1
# The magic, the version, and the identities of the old and the new build.
_HEADER = Struct("<8sI16s16s")
_CHECKSUM_SIZE = 16
_BUFFER = 4 << 20

NUMBER = Struct("<I")
SIZE = Struct("<Q")
# In place of the number of an old file or extent.
NO_BASE = 0xFFFFFFFF


class Role(IntFlag):
    """What the manifest does not say about a file beside a data file."""

    INDEX = 1
    MISLEADS = 2
    RENDERED = 4  # It spells out weights. The delta does not hold it, and its target renders it again.


class MalformedError(DeltaError):
    """The body is not what a writer gives. `reading` adds the name of the file."""


class Writer:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._buffer, self._checksum = descriptor, bytearray(), xxh3_128()
        self._flushed = 0

    @property
    def size(self) -> int:
        """Of the file, if it ended here."""
        return self._flushed + len(self._buffer) + _CHECKSUM_SIZE

    def write(self, content: bytes) -> None:
        self._buffer += content
        if len(self._buffer) >= _BUFFER:
            self._flush()

    def finish(self) -> None:
        self._flush()
        write_at(self._descriptor, memoryview(self._checksum.digest()), self._flushed)
        sync_to_disk(self._descriptor)

    def _flush(self) -> None:
        content, start, self._buffer = self._buffer, self._flushed, bytearray()
        self._checksum.update(content)
        write_at(self._descriptor, memoryview(content), start)
        self._flushed += len(content)
        start_writeback(self._descriptor, start, self._flushed)


@contextmanager
def writing(path: Path, old: bytes, new: bytes) -> Iterator[Writer]:
    """The file appears whole or not at all."""
    with os_errors_as(OutputError, f"cannot write {path}"):
        _refuse_other_file(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = temporary_path(path.parent, f"delta-{os.urandom(8).hex()}")
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            writer = Writer(descriptor)
            writer.write(_HEADER.pack(MAGIC, VERSION, old, new))
            yield writer
            writer.finish()
            _refuse_other_file(path)
            os.replace(temporary, path)
            sync(path.parent)
        except BaseException:
            with suppress(OSError):
                temporary.unlink()
            raise
        finally:
            os.close(descriptor)


def _refuse_other_file(path: Path) -> None:
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                return
    if os.path.lexists(path):
        raise OutputError(f"{path} exists and is not a delta; move it, or choose another output")


class Reader:
    """It checks the whole file before it gives any of the body."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.size = self._left = os.fstat(file.fileno()).st_size
        start = self.take(min(self.size, _HEADER.size))
        if not start or not MAGIC.startswith(start[: len(MAGIC)]):
            raise DeltaError(f"{path} is not a delta; streampack delta makes one")
        if self._left < _CHECKSUM_SIZE:
            raise MalformedError("it ends too early")
        _, version, self.old, self.new = _HEADER.unpack(start)
        if version > VERSION:
            raise DeltaError(
                f"{path} is from a newer release: it has format version {version}, and this one reads up to "
                f"{VERSION}; upgrade streampack"
            )
        checksum = xxh3_128(start)
        while self._left > _CHECKSUM_SIZE:
            checksum.update(self.take(min(_BUFFER, self._left - _CHECKSUM_SIZE)))
        if self.take(_CHECKSUM_SIZE) != checksum.digest() or version < 1:
            raise MalformedError("its checksum does not match")
        file.seek(_HEADER.size)
        self._left = self.size - _HEADER.size - _CHECKSUM_SIZE

    def take(self, size: int) -> bytes:
        with os_errors_as(DeltaError, f"cannot read {self.path}"):
            content = self._file.read(size) if size <= self._left else b""
        if len(content) < size:
            raise MalformedError("it ends too early")
        self._left -= size
        return content

    def fields(self, layout: Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def number(self, layout: Struct = NUMBER) -> int:
        return int(self.fields(layout)[0])

    def check_ended(self) -> None:
        if self._left:
            raise MalformedError("it holds more than its manifest calls for")


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    with os_errors_as(DeltaError, f"cannot read {path}"):
        if path.is_dir():
            raise DeltaError(f"{path} is a folder; the delta comes first, and then the folder")
        if not stat.S_ISREG(path.stat().st_mode):
            raise DeltaError(f"{path} is not a regular file; a delta is read twice, so save it first")
        file = path.open("rb")
    with file:
        try:
            yield Reader(path, file)
        except MalformedError as error:
            raise DeltaError(f"{path} is truncated or damaged ({error}); get it again") from None
