"""Coding a chunk of a tensor: the byte planes of its integers, or of their differences from the old ones.

Training moves a float by few steps of its last bit. So the difference of the bit patterns is small, and its
upper planes are nearly all zeros.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from streampack.core.dtypes import DType
from streampack.updates.deltafile import NUMBER, MalformedError, Reader
from streampack.updates.frames import decompress

_SAME, _RAW, _PLANES, _DIFFERENCES = (bytes([method]) for method in range(4))
_SAMPLE = 8 << 10
# Planes have runs but hardly any other repeats. With a tiny table zstd is twice as fast, and no worse.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=18, hash_log=6, chain_log=6, search_log=1, min_match=7
)
_THREAD = threading.local()


def width_of(dtype: DType) -> int:
    """Of the integers, in bytes."""
    return 1 if dtype.is_packed else min(dtype.block_bytes, 8)


def encode(new: bytes, old: bytes | None, width: int) -> bytes:
    if new == old:
        return _SAME
    values = np.frombuffer(new, f"<u{width}")
    codings = [_RAW + new] if old is None else [_DIFFERENCES + _planes(_differences(values, old))]
    # Coding every chunk both ways would double the time, so a sample from its middle decides whether to.
    sample = values[len(values) // 2 :][: _SAMPLE // width] if len(new) > 2 * _SAMPLE else values
    if old is None or len(_planes(sample)) * len(values) < 1.1 * len(codings[0]) * len(sample):
        codings.append(_PLANES + _planes(values))
    best = min(codings, key=len)
    return best if len(best) <= len(new) else _RAW + new


def decoder(reader: Reader, old: Callable[[], bytes] | None, size: int, width: int) -> Callable[[], bytes]:
    """Takes the next chunk from the delta. The result can run on any thread."""
    method, count = reader.take(1), size // width
    if method == _SAME and old:
        return old
    if method == _RAW:
        content = reader.take(size)
        return lambda: content
    if method != _PLANES and not (method == _DIFFERENCES and old):
        raise MalformedError("a chunk has an unknown method, or lacks its old tensor")
    planes = []
    for _ in range(width):
        if (stored := reader.number()) > count:
            raise MalformedError("a chunk is larger than its tensor")
        planes.append(reader.take(stored))

    def decode() -> bytes:
        joined = np.empty((count, width), np.uint8)
        for number, plane in enumerate(planes):
            joined[:, number] = np.frombuffer(
                plane if len(plane) == count else decompress(plane, count), "u1"
            )
        values = joined.reshape(-1).view(f"<u{width}")
        if method == _DIFFERENCES and old:
            values = (values >> 1) ^ -(values & 1)
            values += np.frombuffer(old(), values.dtype)
        return values.tobytes()

    return decode


def _differences(values: NDArray[Any], old: bytes) -> NDArray[Any]:
    """In zigzag order (0, -1, 1, -2), so that a small negative one does not fill the upper planes."""
    signed = (values - np.frombuffer(old, values.dtype)).view(f"<i{values.itemsize}")
    signs = signed >> (8 * values.itemsize - 1)
    signed += signed
    signed ^= signs
    result: NDArray[Any] = signed.view(values.dtype)
    return result


def _planes(values: NDArray[Any]) -> bytes:
    if not hasattr(_THREAD, "compressor"):
        _THREAD.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    parts = []
    for number in range(values.itemsize):
        # A shift and a cast use vector instructions, and a strided copy does not.
        plane = (values >> 8 * number if number else values).astype(np.uint8)
        frame = _THREAD.compressor.compress(plane)
        stored = frame if len(frame) < len(plane) else plane.tobytes()
        parts += [NUMBER.pack(len(stored)), stored]
    return b"".join(parts)
