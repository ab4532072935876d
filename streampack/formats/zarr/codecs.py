"""Undoing zarr's codecs, without ever producing more bytes than a chunk can have.

A coding is a list of steps, in the order of encoding. metadata.py writes them:

    {"kind": "transpose", "order": axes}
    {"kind": "filter", "codec": numcodecs' config, "shape": of its input}     array to array
    {"kind": "bytes", "dtype": numpy's string, "shape": shape}                array to bytes
    {"kind": "shards", "shape", "chunk", "coding", "dtype", "fill", "index"}  array to bytes
    {"kind": "codec", "codec": numcodecs' config}                             bytes to bytes

We do not use zarr's own pipeline: its output has no bound, and it runs each step through an event loop.
"""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import zstandard
from numcodecs import get_codec
from numcodecs.compat import ensure_contiguous_ndarray

from streampack.formats.zarr.coding import Step
from streampack.storage import boxes
from streampack.storage.streams import BlobStream
from streampack.storage.strided import Array

ABSENT = 2**64 - 1  # in a shard's index
# The widest filter turns a byte into eight. Framing and checksums add a little.
_GROWTH, _FRAMING = 9, 1 << 16
_DECODED_AT_ONCE = 32 << 20


class _Inflater:
    def __init__(self, stream: Any) -> None:
        self._stream, self._state = stream, zlib.decompressobj()

    def readinto(self, buffer: memoryview) -> int:
        while not self._state.eof:
            encoded = self._state.unconsumed_tail or self._stream.read(1 << 17)
            if piece := self._state.decompress(encoded, min(len(buffer), 1 << 20)):
                buffer[: len(piece)] = piece
                return len(piece)
            if not encoded and not self._state.eof:
                raise ValueError("it ends too early")
        return 0


_STREAMS: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "zstd": lambda stream, _: zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(
        stream, read_across_frames=True
    ),
    "gzip": lambda stream, _: gzip.GzipFile(fileobj=stream),
    "zlib": lambda stream, _: _Inflater(stream),
    "bz2": lambda stream, _: bz2.BZ2File(stream),
    "lzma": lambda stream, config: lzma.LZMAFile(  # noqa: SIM115
        stream,
        format=config.get("format"),
        filters=config.get("filters") if config.get("format") == lzma.FORMAT_RAW else None,
    ),
}


def decode(
    coding: Sequence[Step], encoded: BlobStream | Array, *, strict: bool, prefix: int | None = None
) -> Array:
    """Decode one chunk. With `prefix`, only that many of its first elements have to be right."""
    at = next(index for index, step in enumerate(coding) if step["kind"] in ("bytes", "shards"))
    packing, codecs = coding[at], [step["codec"] for step in coding[at + 1 :]]
    dtype = np.dtype(packing["dtype"])
    size = prod(packing["shape"]) * dtype.itemsize
    if prefix and packing["kind"] == "bytes" and at == 0 and len(codecs) == 1 and codecs[0]["id"] in _STREAMS:
        data = np.empty(size, np.uint8)
        _fill(data[: prefix * dtype.itemsize], codecs[0], encoded)
    else:
        limit = size * _GROWTH + _FRAMING + packing.get("index", {}).get("size", 0) * _GROWTH
        for config in reversed(codecs):
            encoded = _undo(config, encoded, size, limit)
        data = _as_bytes(encoded, limit)
    if packing["kind"] == "shards":
        values = _whole_shard(packing, data, strict)
    elif len(data) == size:
        values = data.view(dtype).reshape(packing["shape"])
    else:
        raise ValueError(f"it holds {len(data)} bytes, not {size}")
    for step in reversed(coding[:at]):
        if step["kind"] == "transpose":
            values = values.transpose(np.argsort(step["order"]))
        else:
            values = _codec(step["codec"]).decode(np.ascontiguousarray(values)).reshape(step["shape"])
    return values


def shard_index(shards: Step, shard: BlobStream | Array) -> Array:
    """The offset and the length of each chunk of a shard."""
    index, size = shards["index"], _size(shard)
    if size < index["size"]:
        raise ValueError("it is too short for its index")
    encoded = part(shard, 0 if index["at_start"] else size - index["size"], index["size"])
    entries = decode(index["coding"], encoded, strict=False).astype(np.uint64)
    offsets, lengths = entries[(entries != ABSENT).any(axis=-1)].T
    if (offsets > size).any() or (lengths > size - offsets).any():
        raise ValueError("its index points past its end")
    return entries


def part(encoded: BlobStream | Array, offset: int, size: int) -> BlobStream | Array:
    return encoded.part(offset, size) if isinstance(encoded, BlobStream) else encoded[offset : offset + size]


def _whole_shard(shards: Step, data: Array, strict: bool) -> Array:
    """Decode a shard that is inside another codec or shard, whose chunks cannot be read one by one."""
    index = shard_index(shards, data)
    values = np.empty(shards["shape"], shards["dtype"])
    for coordinates, _, box in boxes.cells(boxes.whole(values.shape), tuple(shards["chunk"])):
        offset, length = map(int, index[coordinates])
        if offset != ABSENT:
            chunk = decode(shards["coding"], part(data, offset, length), strict=strict)
        elif strict:
            raise ValueError("a chunk inside it is missing, which --strict-chunks forbids")
        else:
            chunk = np.frombuffer(bytes.fromhex(shards["fill"]), values.dtype)
        values[boxes.slices(box)] = chunk
    return values


def _undo(config: dict[str, Any], encoded: BlobStream | Array, likely: int, limit: int) -> Array:
    if config["id"] == "zstd" and max(likely, _size(encoded)) <= min(limit, _DECODED_AT_ONCE):
        encoded = _as_bytes(encoded, limit)
        # Decoding in one call is nearly twice as fast as streaming, but the frame must state its size.
        if zstandard.frame_content_size(encoded.data) == likely:
            _codec(config).decode(encoded, decoded := np.empty(likely, np.uint8))
            return decoded
    if config["id"] in _STREAMS:
        for room in (likely + _FRAMING, limit):
            decoded = np.empty(room, np.uint8)
            if (count := _fill(decoded, config, encoded)) < room:
                return decoded[:count]
        raise ValueError("it expands to more than a chunk")
    data = _as_bytes(encoded, limit)
    # blosc and lz4 allocate the size in their header, and blosc trusts it for the input's length too.
    if config["id"] == "blosc" and (len(data) < 16 or _number(data, 12) > len(data)):
        raise ValueError("it ends too early")
    if config["id"] in ("blosc", "lz4") and _number(data, 4 if config["id"] == "blosc" else 0) > limit:
        raise ValueError("it expands to more than a chunk")
    return _as_bytes(ensure_contiguous_ndarray(_codec(config).decode(data)), limit)


def _fill(buffer: Array, config: dict[str, Any], encoded: BlobStream | Array) -> int:
    source = encoded.part(0, encoded.size) if isinstance(encoded, BlobStream) else io.BytesIO(encoded.data)
    stream, count = _STREAMS[config["id"]](source, config), 0
    while count < len(buffer) and (found := stream.readinto(buffer[count : count + (1 << 20)].data)):
        count += found
    return count


def _as_bytes(encoded: BlobStream | Array, limit: int) -> Array:
    if _size(encoded) > limit:
        raise ValueError("it is far larger than a chunk")
    if not isinstance(encoded, BlobStream):
        return encoded.reshape(-1).view(np.uint8)
    data = np.empty(encoded.size, np.uint8)
    encoded.part(0, encoded.size).readinto(data)
    return data


def _size(encoded: BlobStream | Array) -> int:
    return encoded.size if isinstance(encoded, BlobStream) else encoded.nbytes


def _number(data: Array, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4].tobytes(), "little")


def _codec(config: dict[str, Any]) -> Any:
    return _cached_codec(json.dumps(config))


@lru_cache(maxsize=64)
def _cached_codec(config: str) -> Any:
    return get_codec(json.loads(config))
