"""The parts of a variable that was partitioned, or cut to fit into shards."""

import re

from streampack.formats.tensorflow.checkpoint.bundle_pb2 import Slice

# For each axis, a start and a length. A length of WHOLE is all of the axis.
Extents = tuple[tuple[int, int], ...]
WHOLE = -1
# No name starts like this, and the key of every slice does.
KEY_START = b"\0"
_SPEC = re.compile(r"(?:\d{1,18} )+((?:-|\d{1,18},\d{1,18})(?::(?:-|\d{1,18},\d{1,18}))*)")


def extents_of(part: Slice) -> Extents:
    return tuple((axis.start, axis.length if axis.HasField("length") else WHOLE) for axis in part.extent)


def parse_spec(spec: str) -> Extents | None:
    """The extents that a text such as "8 5 4,4:-" gives after the shape. None if it is malformed."""
    if not (match := _SPEC.fullmatch(spec)):
        return None
    pairs = (f"0,{WHOLE}" if axis == "-" else axis for axis in match[1].split(":"))
    return tuple((int(start), int(length)) for start, _, length in (pair.partition(",") for pair in pairs))


def key_of(name: bytes, extents: Extents) -> bytes:
    """The slice's key in the index, in a code that sorts as its parts do."""
    escaped = re.sub(rb"[\0\xff]", lambda match: match[0] + bytes([match[0][0] ^ 0xFF]), name)
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = (_signed(number) for extent in extents for number in extent)
    return b"".join([KEY_START, escaped, b"\0\1", rank, *numbers])


def _signed(number: int) -> bytes:
    """Big-endian, with one of its first bits flipped for each byte that it takes."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")
