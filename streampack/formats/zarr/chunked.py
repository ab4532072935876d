"""Reading boxes of a zarr array from its chunk files. A box is one range of indexes on each axis."""

import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod

import numpy as np

from streampack.core.blobs import Blob, Stamp
from streampack.core.errors import SourceError, StreampackError
from streampack.core.layouts import Strided, c_strides
from streampack.core.tensors import View
from streampack.formats.zarr import codecs
from streampack.formats.zarr.coding import ChunkCoding, Step
from streampack.storage import boxes
from streampack.storage.boxes import Box, Shape
from streampack.storage.files import LocalFile, chunk_stamps, current_stamp, refuse_lfs_pointer
from streampack.storage.streams import BlobStream
from streampack.storage.strided import Array, apply_flags, gather


def key_of(layout: ChunkCoding, coordinates: Shape) -> str:
    return layout.separator.join([*layout.prefix, *map(str, coordinates)]) or "0"


def file_shape(layout: ChunkCoding) -> Shape:
    """The part of the array that one file holds."""
    return tuple(json.loads(layout.shards)["shape"]) if layout.shards else layout.chunk


def raw_layout(layout: ChunkCoding) -> Strided | None:
    """The layout of an uncompressed chunk, which can be read in part. None for any other chunk."""
    *transposes, packing = json.loads(layout.coding)
    if packing["kind"] != "bytes" or any(step["kind"] != "transpose" for step in transposes):
        return None
    strides = c_strides(packing["shape"])
    for step in reversed(transposes):
        strides = tuple(strides[axis] for axis in np.argsort(step["order"]))
    return Strided(strides or (1,), big_endian=packing["dtype"].startswith(">"))


def count_stored(folder: Blob, shape: Shape, layout: ChunkCoding) -> int:
    """How many of the array's chunks exist."""
    file_grid, count = boxes.grid(shape, file_shape(layout)), 0
    shards = json.loads(layout.shards) if layout.shards else None
    strays = []
    with folder.open() as descriptor:
        for key in chunk_stamps(folder.path):
            coordinates = tuple(int(part) for part in key.split(layout.separator) if part.isdecimal())[
                : len(shape)
            ]
            if key != key_of(layout, coordinates) or len(coordinates) < len(shape):
                strays += [key] if re.fullmatch(r"(c[./])?\d+([./]\d+)*", key) else []
                continue
            # Shrinking an array can leave chunks outside it.
            if any(index >= size for index, size in zip(coordinates, file_grid, strict=True)):
                continue
            if shards is None:
                count += 1
                continue
            with opened(folder, descriptor, key) as found:
                if found:
                    index = codecs.shard_index(shards, BlobStream(*found, 0, found[0].size))
                    left = [
                        size - n * step
                        for size, n, step in zip(shape, coordinates, shards["shape"], strict=True)
                    ]
                    inside = index[boxes.slices(boxes.whole(boxes.grid(left, layout.chunk)))]
                    count += int((inside[..., 0] != codecs.ABSENT).sum())
    if strays and not count:
        raise SourceError(
            f"{folder.path} has chunks such as {min(strays)!r}, but its metadata calls them like "
            f"{key_of(layout, (0,) * len(shape))!r}; correct its shape or its separator"
        )
    return count


@contextmanager
def opened(folder: Blob, descriptor: int, key: str) -> Iterator[tuple[Blob, int] | None]:
    """Yields a chunk's file and descriptor, or None if it is missing.

    An error in the block becomes a SourceError that names the file.
    """
    path = os.path.join(folder.path, key)
    try:
        chunk = os.open(key, os.O_RDONLY | os.O_NONBLOCK, dir_fd=descriptor)
    except FileNotFoundError:
        chunk = None
    if chunk is None:
        yield None
        return
    try:
        status = os.fstat(chunk)
        if not stat.S_ISREG(status.st_mode):
            raise SourceError(f"{path} is not a regular file")
        file = LocalFile(path, Stamp.of(status))
        refuse_lfs_pointer(file, chunk)
        yield file, chunk
    except StreampackError:
        raise
    except Exception as error:  # each codec has errors of its own
        if current_stamp(folder.path) != folder.stamp:
            raise folder.changed() from None
        cause = "there is not enough memory for it" if isinstance(error, MemoryError) else error
        raise SourceError(f"{path} is truncated, damaged or cannot be decoded: {cause}") from None
    finally:
        os.close(chunk)


class ChunkReader:
    def __init__(self, view: View, layout: ChunkCoding, descriptor: int, *, sampling: bool) -> None:
        self._view, self._layout, self._descriptor = view, layout, descriptor
        # A sample needs no checksum: the pass that follows reads whole chunks.
        self._sampling = sampling
        self._coding: list[Step] = json.loads(layout.coding)
        self._shards: Step | None = json.loads(layout.shards) if layout.shards else None
        self._raw = raw_layout(layout)
        self._chunk = layout.chunk or (1,)
        self._file_shape = file_shape(layout) or (1,)

    def __call__(self, box: Box, out: Array) -> Array:
        values = _assemble(box, self._file_shape, out, self._read_file)
        if not values.flags.c_contiguous:
            out[...] = values
            return out
        return values

    def _read_file(self, coordinates: Shape, box: Box, out: Array) -> Array:
        key = key_of(self._layout, coordinates if self._view.shape else ())
        with opened(self._view.file, self._descriptor, key) as found:
            if found is None:
                return self._filled(out)
            file, descriptor = found
            if self._shards is None:
                return self._read_chunk(file, descriptor, 0, file.size, box, out)
            index = codecs.shard_index(self._shards, BlobStream(file, descriptor, 0, file.size))
            index = index.reshape(*boxes.grid(self._file_shape, self._chunk), 2)

            def read_inner(coordinates: Shape, box: Box, out: Array) -> Array:
                offset, length = map(int, index[coordinates])
                if offset == codecs.ABSENT:
                    return self._filled(out)
                return self._read_chunk(file, descriptor, offset, length, box, out)

            return _assemble(box, self._chunk, out, read_inner)

    def _filled(self, out: Array) -> Array:
        out[...] = np.frombuffer(self._layout.fill, out.dtype)
        return out

    def _read_chunk(
        self, file: Blob, descriptor: int, offset: int, length: int, box: Box, out: Array
    ) -> Array:
        if self._raw is None:
            last = sum(r[-1] * stride for r, stride in zip(box, c_strides(self._chunk), strict=True))
            values = codecs.decode(
                self._coding,
                BlobStream(file, descriptor, offset, length),
                strict=self._layout.strict,
                prefix=last + 1 if self._sampling else None,
            )
            wanted = values.reshape(self._chunk)[boxes.slices(box)]
            return wanted.astype(self._layout.stored, casting="equiv", copy=False).view(out.dtype)
        dtype = self._view.dtype
        if length != (size := dtype.nbytes(prod(self._chunk))):
            raise ValueError(f"it holds {length} bytes, not {size}")
        out = np.empty_like(out, order="C") if self._raw.big_endian else out
        start = offset + dtype.nbytes(boxes.corner_offset(box, self._raw.strides))
        gather(out, file, descriptor, start, self._raw.strides)
        if self._raw.big_endian:
            apply_flags(out, dtype, self._raw)
        return out


def _assemble(box: Box, cell: Shape, out: Array, read: Callable[[Shape, Box, Array], Array]) -> Array:
    """Read a box cell by cell.

    `read` may fill the array that it is given or return another, so a box within one cell needs no copy.
    """
    for coordinates, in_cell, in_box in boxes.cells(box, cell):
        part = out[boxes.slices(in_box)]
        values = read(coordinates, in_cell, part)
        if part.shape == out.shape:
            return values
        if values is not part:
            part[...] = values
    return out
