"""Where a checkpoint's tensors lie in its data files."""

import os

from google.protobuf.message import DecodeError

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.limits import check_count
from streampack.core.tensors import Tensor, View, shape_fault
from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.checkpoint import slices
from streampack.formats.tensorflow.checkpoint.bundle_pb2 import Entry, Header
from streampack.formats.tensorflow.checkpoint.crc import RecordedCrc
from streampack.formats.tensorflow.checkpoint.table import read_table
from streampack.formats.tensorflow.locating import INDEX
from streampack.recipes.assembling import assembled
from streampack.storage.sources import SourceFiles
from streampack.storage.wire import WireError

_VERSION = 1


class Bundle:
    """A build checks each tensor that is taken from it against its CRC."""

    def __init__(self, index: Blob, files: SourceFiles) -> None:
        self.index, self._files = index, files
        try:
            table = read_table(index)
            if b"" not in table:
                raise WireError("it has no header")
            header = Header.FromString(table.pop(b""))
            check_count(index.path, len(table))
            self._entries = {key: Entry.FromString(value) for key, value in table.items()}
        except WireError as error:
            raise self._damaged(str(error)) from None
        except DecodeError:
            raise self._damaged("one of its entries cannot be read") from None
        if header.version.min_consumer > _VERSION or header.endianness:
            raise SourceError(f"{index.path} is big-endian, or of a newer format than streampack reads")
        prefix, count = os.path.basename(index.path).removesuffix(INDEX), header.num_shards
        self._shards = [
            files.open_beside(index, f"{prefix}.data-{number:05}-of-{count:05}", "a data file")
            for number in range(count)
        ]
        for key, entry in self._entries.items():
            self._check_place(key, entry)

    def _damaged(self, cause: str) -> SourceError:
        return SourceError(f"{self.index.path} is truncated, damaged or not a checkpoint's index: {cause}")

    def _check_place(self, key: bytes, entry: Entry) -> None:
        if entry.slices:
            return
        if not 0 <= entry.shard_id < len(self._shards) or min(entry.offset, entry.size) < 0:
            raise self._damaged(f"{shown(key)!r} has an impossible place")
        if entry.offset + entry.size > (shard := self._shards[entry.shard_id]).size:
            raise SourceError(
                f"{shard.path} is truncated, or not of the same save as its index: it has {shard.size:,} "
                f"bytes, and {shown(key)!r} ends at {entry.offset + entry.size:,}"
            )

    def types(self) -> dict[bytes, int]:
        """The key of each tensor, with TensorFlow's number for its type."""
        return {
            key: entry.dtype for key, entry in self._entries.items() if not key.startswith(slices.KEY_START)
        }

    def tensor(self, key: bytes, name: str, extents: slices.Extents = ()) -> Tensor | None:
        """The tensor, or the slice of it that was saved with these extents. None if there is no such one.

        `name` is for messages.
        """
        entry = self._entries.get(key)
        if entry is None or graphdef.dtype_of(entry.dtype) is None:
            return None
        shape = self._shape(name, entry)
        if extents and (part := self._entries.get(slices.key_of(key, extents))):
            return self._view(name, part)
        if any(
            extent not in ((0, slices.WHOLE), (0, size)) for extent, size in zip(extents, shape, strict=False)
        ):
            return None
        if not entry.slices:
            return self._view(name, entry)
        pieces: dict[tuple[int, ...], Tensor] = {}
        for listed in map(slices.extents_of, entry.slices):
            part = self._entries.get(slices.key_of(key, listed)) if len(listed) == len(shape) else None
            if part is None or part.dtype != entry.dtype:
                raise self._damaged(f"it lacks a slice of {name!r}")
            pieces[tuple(start for start, _ in listed)] = self._view(name, part)
        if (whole := assembled(shape, pieces)) is None:
            raise SourceError(f"{self.index.path}: the slices of {name!r} overlap or leave a gap")
        return whole

    def _shape(self, name: str, entry: Entry) -> tuple[int, ...]:
        shape = tuple(axis.size for axis in entry.shape.dim)
        if fault := shape_fault(shape):
            raise self._damaged(f"{name!r} {fault}")
        return shape

    def _view(self, name: str, entry: Entry) -> View:
        dtype, shape = graphdef.dtype_of(entry.dtype), self._shape(name, entry)
        if dtype is None or entry.slices or dtype.shape_nbytes(shape) != entry.size:
            raise self._damaged(f"the {entry.size:,} bytes of {name!r} do not fit its type and shape")
        view = View(dtype, shape, self._shards[entry.shard_id], entry.offset)
        if entry.size:
            self._files.checks[RecordedCrc(view, entry.crc32c)] = name
        return view


def shown(key: bytes) -> str:
    return key.decode(errors="backslashreplace")
