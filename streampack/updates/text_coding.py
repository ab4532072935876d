"""Coding a piece of a text, with the nearby part of the old text as zstd's dictionary."""

from collections.abc import Callable, Iterator
from functools import partial
from struct import Struct

import zstandard

from streampack.updates.deltafile import MalformedError, Reader
from streampack.updates.frames import decompress
from streampack.updates.texts import Text

PIECE = 1 << 20
# What a thread holds while it codes one: the dictionary, and two copies of zstd's tables.
MEMORY = 32 << 20
_WINDOW = 3 * PIECE
_COPIED, _RAW, _COMPRESSED = range(3)
# The method, the start and the size of a range of the old text, and the size of what follows.
_HEAD = Struct("<BQII")


def pieces_of(text: Text) -> Iterator[tuple[int, int]]:
    return ((start, min(PIECE, text.size - start)) for start in range(0, text.size, PIECE))


def encode(new: Text, old: Text, start: int, size: int) -> bytes:
    piece = new.read(start, size)
    # Before the first edit a piece keeps its distance from the start, and after the last from the end.
    for place in dict.fromkeys((start, start + old.size - new.size)):
        if place >= 0 and old.read(place, size) == piece:
            return _HEAD.pack(_COPIED, place, size, 0)
    place = max(0, min(start * old.size // new.size - PIECE, old.size - _WINDOW))
    window = old.read(place, _WINDOW)
    # A level's own tables are too small to remember a dictionary of this size.
    reach = max(10, (len(window) + size).bit_length())
    parameters = zstandard.ZstdCompressionParameters.from_level(
        7, window_log=reach, hash_log=min(reach, 21), chain_log=min(reach, 21)
    )
    frame = zstandard.ZstdCompressor(dict_data=_dictionary(window), compression_params=parameters).compress(
        piece
    )
    if len(frame) >= size:
        return _HEAD.pack(_RAW, 0, 0, size) + piece
    return _HEAD.pack(_COMPRESSED, place, len(window), len(frame)) + frame


def decoder(reader: Reader, old: Text, size: int) -> Callable[[], bytes]:
    """Takes the next piece from the delta. The result can run on any thread."""
    method, place, length, stored = reader.fields(_HEAD)
    if length > _WINDOW or place + length > old.size or stored > size:
        raise MalformedError("a piece of a file is out of bounds")
    content = reader.take(stored)
    if (method, length, stored) == (_COPIED, size, 0):
        return partial(old.read, place, size)
    if (method, stored) == (_RAW, size):
        return lambda: content
    if method == _COMPRESSED:
        return lambda: decompress(content, size, _dictionary(old.read(place, length)))
    raise MalformedError("a piece of a file has an unknown method")


def _dictionary(window: bytes) -> zstandard.ZstdCompressionDict | None:
    return zstandard.ZstdCompressionDict(window, zstandard.DICT_TYPE_RAWCONTENT) if window else None
