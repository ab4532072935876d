"""Rows of floats as C's hexadecimal literals: Python's float.hex(), without the fraction's trailing zeros.

Each value is looked up in tables as a record of fixed width, and then the records' zero bytes are dropped.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_SLICE = 1 << 14  # values; their records stay in cache
_GROUP = 12  # bits of the fraction that are looked up at once
_BETWEEN_VALUES, _BETWEEN_ROWS = (int.from_bytes(text, "little") for text in (b", ", b",\n\t"))


def _packed(texts: Iterable[str], width: int) -> Array:
    return np.array([text.encode() for text in texts], f"S{width}").view(f"<u{width}")


@cache
def _tables() -> tuple[Array, Array, Array]:
    """Three tables of text: before the fraction, after it, and its digits.

    The first two are indexed by a double's sign and exponent. The third is indexed by a group of fraction
    bits, and its second half has the digits without trailing zeros.
    """
    tops = [(top >> 11, top & 0x7FF) for top in range(1 << _GROUP)]
    heads = _packed((f"\0\0\0{'-' * sign}0x{min(exponent, 1)}." for sign, exponent in tops), 8)
    tails = _packed((f"p{max(exponent, 1) - 1023:+}" for _, exponent in tops), 8)
    digits = [f"{group:03x}" for group in range(1 << _GROUP)]
    return heads, tails, _packed([*digits, *(text.rstrip("0") for text in digits)], 4)


def _records(values: Array) -> Array:
    heads, tails, digits = _tables()
    bits = values.astype(np.float64).view(np.int64)
    groups = 2 if values.itemsize == 4 else 6
    records = np.empty((len(values), 2 + groups // 2), "<u8")
    tops = (bits >> 52) & 0xFFF
    records[:, 0] = heads.take(tops) | _BETWEEN_VALUES
    records[:, -1] = tails.take(np.where(values == 0, 1023, tops))
    rest = bits << _GROUP
    for column in range(2, 2 + groups):
        group, rest = (rest >> 52) & 0xFFF, rest << _GROUP
        records.view("<u4")[:, column] = digits.take(group | ((rest == 0) << _GROUP))
    return records


def rows(parts: Iterable[Array], columns: int, width: int) -> Iterator[bytes]:
    """`parts` are finite f32 or f64, cut anywhere. Zeros fill each row up from `columns` to `width`."""
    read = written = 0
    for part in parts:
        for start in range(0, len(part), _SLICE):
            given = part[start : start + _SLICE]
            ends = np.arange(columns - read % columns, len(given) + 1, columns)
            values = np.insert(given, ends.repeat(width - columns), 0) if width > columns else given
            records = _records(values)
            records[-written % width :: width, 0] ^= _BETWEEN_VALUES ^ _BETWEEN_ROWS
            text = records.tobytes().translate(None, b"\0")
            yield text if written else text.removeprefix(b",\n")
            read, written = read + len(given), written + len(values)
