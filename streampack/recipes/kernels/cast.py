"""Float conversion of one chunk.

numpy and ml_dtypes define the results. numkong is many times faster but mangles some NaNs,
so it only sees chunks whose values are all finite and in range.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numkong
import numpy as np
from numpy.typing import NDArray

from streampack.core.dtypes import BF16, F16, F32, DType
from streampack.core.errors import ConversionError

Array = NDArray[Any]

# The reference path makes several temporaries, so it takes a chunk in slices.
_REFERENCE_SLICE = 1 << 15


class CastKernel:
    def __init__(self, name: str, source: DType, target: DType, on_overflow: str, truncates: bool) -> None:
        self._name, self._source, self._target = name, source, target
        self._on_overflow, self._truncates = on_overflow, truncates
        self._output = self._last = np.empty(0, target.numpy())

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        values = original = np.frombuffer(parts[0], self._source.numpy())
        if len(values) > len(self._output):
            self._output = np.empty(len(values), self._output.dtype)
        if not values.flags.aligned:
            values = values.copy()
        output = self._last = self._output[: len(values)]
        if self._source.bits == 8:
            values = _float8_table(self._source)[values.view(np.uint8)]
        if self._truncates:
            bits = values.astype(np.float32).view(np.uint32) >> 16
            # A NaN whose set bits are all dropped would become infinity.
            output.view(np.uint16)[:] = np.where(np.isnan(values), bits | 0x40, bits)
        elif not _cast_quickly(values, output):
            for first in range(0, len(values), _REFERENCE_SLICE):
                part = slice(first, first + _REFERENCE_SLICE)
                self._cast_by_reference(original[part], output[part])
        return output.view(np.uint8).data

    def restored(self) -> Array:
        return self._last

    def _cast_by_reference(self, values: Array, output: Array) -> None:
        with np.errstate(all="ignore"):
            np.copyto(output, values, casting="unsafe")
            overflowed = np.isinf(output) & np.isfinite(values)
        if self._on_overflow == "inf" or not overflowed.any():
            return
        largest = _largest(output.dtype)
        if self._on_overflow == "error":
            raise ConversionError(
                f"tensor {self._name!r} holds {float(values[overflowed][0]):.7g}, which overflows "
                f"{self._target.name} (largest value {largest:.7g}); keep it with --rule NAME=keep, "
                "or pass --on-overflow clamp or inf"
            )
        output[overflowed] = np.copysign(largest, values[overflowed].astype(np.float64))


def widened(chunk: memoryview, dtype: DType) -> Array:
    """As float32, for a chunk whose values are finite."""
    values = np.require(np.frombuffer(chunk, dtype.numpy()), requirements="A")
    if dtype == F32:
        return values
    with np.errstate(all="ignore"):
        _convert(values, output := np.empty(len(values), np.float32))
    return output


def _cast_quickly(values: Array, output: Array) -> bool:
    """Convert a chunk that needs no special care. False if this one does."""
    if not _all_within(values, output.dtype):
        return False
    if values.dtype.itemsize == 2 and output.dtype.itemsize == 2:
        widened = np.empty(len(values), np.float32)
        _convert(values, widened)
        values = widened
    _convert(values, output)
    return True


def _convert(values: Array, output: Array) -> None:
    if name := _simd_name(values.dtype, output.dtype):
        numkong.astype(values, name, out=output)
    else:
        np.copyto(output, values, casting="unsafe")


def _all_within(values: Array, target: np.dtype[Any]) -> bool:
    """Float bits order like integers, with infinity and NaN above every finite value."""
    width = values.dtype.itemsize
    limit = _limit_bits(values.dtype, target)
    sign = 1 << (8 * width - 1)
    return bool(values.view(f"i{width}").max() <= limit and values.view(f"u{width}").max() <= sign | limit)


@cache
def _largest(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


@cache
def _limit_bits(source: np.dtype[Any], target: np.dtype[Any]) -> int:
    """The bits of the largest source value that the target holds."""
    bound = min(_largest(source), _largest(target))
    nearest = np.array(bound).astype(source)
    return int(nearest.view(f"u{source.itemsize}")) - (float(nearest) > bound)


@cache
def _float8_table(dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype.numpy()).astype(np.float32)


@cache
def _simd_name(source: np.dtype[Any], target: np.dtype[Any]) -> Any:
    """numkong's name for the target, if its kernel for this CPU rounds as the reference does.

    It picks instructions at run time, and some (AVX-512 BF16) flush subnormals.
    """
    pairs = {(F32, F16), (F32, BF16), (F16, F32)}
    if not any((source, target) == (a.numpy(), b.numpy()) for a, b in pairs):
        return None
    # Each sign and exponent, with fractions on and beside the ties of both narrow types.
    fractions = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0x18000, 0x400000, 0x7FFFFF]
    bits = (np.arange(512, dtype=np.uint32)[:, None] << 23 | np.array(fractions, np.uint32)).ravel()
    hard = bits.view(np.float32)
    with np.errstate(all="ignore"):
        hard = hard[np.abs(hard) <= min(_largest(source), _largest(target))].astype(source)
        expected = hard.astype(target)
    name: Any = target.name
    result = np.empty_like(expected)
    numkong.astype(hard, name, out=result)
    return name if result.tobytes() == expected.tobytes() else None
