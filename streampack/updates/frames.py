"""zstd frames whose size is known beforehand."""

import zstandard

from streampack.updates.deltafile import MalformedError


def decompress(frame: bytes, size: int, dictionary: zstandard.ZstdCompressionDict | None = None) -> bytes:
    try:
        # The library would allocate whatever size the frame claims.
        if zstandard.frame_content_size(frame) != size:
            raise MalformedError("a compressed block has the wrong size")
        return zstandard.ZstdDecompressor(dictionary).decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError:
        raise MalformedError("a block does not decompress") from None
