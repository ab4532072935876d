"""Reading a zip member from its start: decoded, and checked against its CRC-32."""

import codecs
import zlib
from collections.abc import Iterator

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.layouts import Member

_PIECE = 256 << 10


def content(file: Blob, descriptor: int, member: Member, piece: int = _PIECE) -> Iterator[bytes]:
    """Yields the member's bytes in pieces. Damage raises an error before the last piece is yielded."""

    def damaged(cause: object) -> SourceError:
        holder = "pickle" if member.encoding else "archive"
        return SourceError(f"{file.path}: {member.name!r} in this {holder} is damaged ({cause})")

    stored = (
        file.read_at(descriptor, member.offset + start, min(piece, member.stored - start))
        for start in range(0, member.stored, piece)
    )
    size = crc = 0
    try:
        for part in _decoded(member, stored, piece):
            size, crc = size + len(part), zlib.crc32(part, crc)
            if size > member.size:
                raise damaged(f"it expands to more than its {member.size} bytes")
            if size == member.size and member.crc not in (None, crc):
                raise damaged("its CRC-32 does not match")
            yield part
    except (zlib.error, UnicodeError) as error:
        raise damaged(error) from None
    if size < member.size:
        raise damaged(f"it has {size} of its {member.size} bytes")


def stretch(file: Blob, descriptor: int, member: Member, start: int, stop: int) -> Iterator[memoryview]:
    """Yields the bytes from `start` to `stop`. The CRC-32 is only checked if the read reaches the end."""
    position = 0
    for part in content(file, descriptor, member, min(_PIECE, stop + 1024)):
        if position + len(part) > start:
            yield memoryview(part)[max(0, start - position) : stop - position]
        position += len(part)
        if position >= stop:
            return


def _decoded(member: Member, stored: Iterator[bytes], piece: int) -> Iterator[bytes]:
    if member.encoding:
        return (text.encode("latin-1") for text in codecs.iterdecode(stored, member.encoding))
    return _inflated(stored, piece) if member.deflated else stored


def _inflated(stored: Iterator[bytes], piece: int) -> Iterator[bytes]:
    state = zlib.decompressobj(-zlib.MAX_WBITS)
    for encoded in stored:
        while not state.eof and (part := state.decompress(encoded, piece)):
            yield part
            encoded = state.unconsumed_tail
        if state.eof:
            return
