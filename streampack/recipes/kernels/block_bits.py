"""Between the bytes of blocks, the numbers in them, and the values that those stand for."""

from functools import cache

import numpy as np

from streampack.core.dtypes import DType
from streampack.recipes.block_formats import BLOCK_FORMATS, DMIN, MINS, NUMBERS, SCALES, D, Field, Range
from streampack.recipes.kernels.cast import Array


@cache
def _places(field: Field) -> tuple[Array, Array]:
    _, places, shifts = zip(*field.places(), strict=True)
    return np.array(places), np.array(shifts, np.uint8)


def packed(dtype: DType, numbers: Array) -> Array:
    """`numbers` has a row for each block, as block_formats.py counts them."""
    blocks = np.zeros((len(numbers), dtype.block_bytes), np.uint8)
    for field in BLOCK_FORMATS[dtype.name].fields:
        places, shifts = _places(field)
        bits = numbers[:, field.first : field.first + field.length] >> field.shift & (1 << field.bits) - 1
        # Among those with one shift, no two share a byte.
        for shift in np.unique(shifts):
            blocks[:, places[shifts == shift]] |= bits[:, shifts == shift].astype(np.uint8) << shift
    return blocks


def dequantized(dtype: DType, content: memoryview) -> Array:
    """As flat f32."""
    kind, blocks = BLOCK_FORMATS[dtype.name], np.frombuffer(content, np.uint8).reshape(-1, dtype.block_bytes)
    numbers = np.zeros((len(blocks), NUMBERS), np.uint16)
    for field in kind.fields:
        places, shifts = _places(field)
        bits = blocks.take(places, axis=1) >> shifts & (1 << field.bits) - 1
        numbers[:, field.first : field.first + field.length] |= bits.astype(np.uint16) << field.shift
    groups, codes = dtype.block_length // kind.group, numbers[:, : dtype.block_length]
    values = np.array(kind.levels, np.float32)[codes] if kind.levels else _unbiased(codes, kind.codes)
    values = values.reshape(len(blocks), groups, kind.group)
    d, dmin = (numbers[:, number, None].view(np.float16).astype(np.float32) for number in (D, DMIN))
    with np.errstate(all="ignore"):
        values *= (d * _unbiased(numbers[:, SCALES : SCALES + groups], kind.scales) if groups > 1 else d)[
            ..., None
        ]
        if kind.has_offset:
            values -= (dmin * numbers[:, MINS : MINS + groups] if groups > 1 else -dmin)[..., None]
    return values.reshape(-1)


def _unbiased(stored: Array, kind: Range) -> Array:
    if kind.lowest < 0 and not kind.bias:
        return stored.astype(np.int8).astype(np.float32)
    return stored.astype(np.float32) - np.float32(kind.bias)
