"""Block quantization in C, which knows no type: it is given each one's description."""

import struct
from functools import cache
from itertools import chain

from streampack import native
from streampack.core.dtypes import F32, DType
from streampack.recipes.block_formats import BLOCK_FORMATS

# These follow `struct block_format` in kernels.h.
_MOST_LEVELS, _MOST_TRIALS, _MOST_NUDGES, _MOST_PIECES = 16, 64, 16, 640


def quantized(dtype: DType, values: memoryview, importance: bytes) -> memoryview | None:
    blocks = bytearray(dtype.nbytes(len(values) // F32.block_bytes))
    is_done = native.extension.quantize_blocks(description(dtype), values, importance, blocks)
    return memoryview(blocks) if is_done else None


@cache
def description(dtype: DType) -> bytes:
    kind = BLOCK_FORMATS[dtype.name]
    pieces = [
        (number, field.shift, field.bits, byte, at)
        for field in kind.fields
        for number, byte, at in field.places()
    ]
    sizes = dtype.block_length, dtype.block_bytes, kind.group, *kind.codes, *kind.scales, kind.has_offset
    counts = map(len, (kind.levels, kind.trials, kind.nudges, pieces))
    return b"".join(
        [
            struct.pack("14i", *sizes, *counts),
            _table("f", _MOST_LEVELS, list(kind.levels)),
            _table("f", 2 * _MOST_TRIALS, list(chain(*kind.trials))),
            _table("f", 2 * _MOST_NUDGES, list(chain(*kind.nudges))),
            _table("H", 5 * _MOST_PIECES, list(chain(*pieces))),
        ]
    )


def _table(code: str, length: int, numbers: list[float]) -> bytes:
    return struct.pack(f"{length}{code}", *numbers, *[0] * (length - len(numbers)))
