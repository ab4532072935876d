"""The sorted table in a checkpoint's index, whose layout is LevelDB's.

A footer points at a block that lists the other blocks, and those hold the keys and the values.
"""

from collections.abc import Iterator

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError, size_text
from streampack.formats.tensorflow.checkpoint.crc import masked_crc
from streampack.storage.wire import WireError

MAX_INDEX = 256 << 20
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER = 48
_TRAILER = 5  # after each block: how it is compressed, and its CRC
# A key repeats the start of the one before it, so a small block could spell any number of bytes.
_MOST_KEY_BYTES = 2 * MAX_INDEX


class _Cursor:
    def __init__(self, content: bytes) -> None:
        self.content, self.position = content, 0

    def number(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise WireError("one of its numbers is too long")

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.content):
            raise WireError("an entry runs past the end of its block")
        return self.content[start : self.position]


def read_table(file: Blob) -> dict[bytes, bytes]:
    """Raises a WireError if the file is damaged."""
    if file.size < _FOOTER or (footer := file.read(file.size - _FOOTER, _FOOTER))[-len(_MAGIC) :] != _MAGIC:
        raise WireError("it does not end as an index does")
    if file.size > MAX_INDEX:
        raise SourceError(
            f"{file.path} is above the limit of {size_text(MAX_INDEX)} for a checkpoint's index"
        )
    handles, table = _Cursor(footer), dict[bytes, bytes]()
    with file.open() as descriptor:

        def block(handle: _Cursor, earliest: int = 0) -> tuple[bytes, int]:
            """The block that the next two numbers point at, and where it ends."""
            offset, size = handle.number(), handle.number()
            if not earliest <= offset <= file.size - _FOOTER - _TRAILER - size:
                raise WireError(f"it lists a block at byte {offset}, where none can be")
            stored = file.read_at(descriptor, offset, size + _TRAILER)
            if masked_crc(stored[:-4]) != int.from_bytes(stored[-4:], "little"):
                raise WireError(f"the block at byte {offset} does not have its CRC-32C")
            if stored[size]:
                raise SourceError(
                    f"{file.path} is compressed, as only some early versions of TensorFlow did; "
                    "load the model with TensorFlow and save it again"
                )
            return stored[:size], offset + len(stored)

        block(handles)  # It would list filters, which a checkpoint does not have.
        end, last, room = 0, None, _MOST_KEY_BYTES
        for _, handle in _pairs(block(handles)[0]):
            content, end = block(_Cursor(handle), end)
            for key, value in _pairs(content):
                if (room := room - len(key)) < 0 or (last is not None and key <= last):
                    raise WireError("its names are too long, or out of order")
                table[last := key] = value
    return table


def _pairs(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    # A block ends with offsets for a binary search, and their count.
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    if end < 0:
        raise WireError("one of its blocks is too short")
    cursor, key = _Cursor(block[:end]), b""
    while cursor.position < end:
        shared, rest, size = cursor.number(), cursor.number(), cursor.number()
        if shared > len(key):
            raise WireError("a name repeats more than the one before it has")
        key = key[:shared] + cursor.take(rest)
        yield key, cursor.take(size)
