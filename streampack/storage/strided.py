"""Gathering strided elements from a file, in blocks that stay in cache."""

from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampack import native
from streampack.core.blobs import Blob
from streampack.core.dtypes import DType
from streampack.core.layouts import Strided, c_strides, reach

Array = NDArray[Any]

_BLOCK = 512 << 10
# Reading over a gap of this many bytes is cheaper than another system call.
_GAP = 4 << 10
_CACHE_LINE, _VECTOR = 64, 16


def opaque(dtype: DType) -> np.dtype[Any]:
    """A type of the same size, which numpy copies quickly and bit for bit."""
    return np.dtype(f"u{dtype.block_bytes}" if dtype.bits <= 64 else "V16")


def gather(out: Array, file: Blob, descriptor: int, offset: int, strides: Sequence[int]) -> None:
    """Fill `out` with the elements that start at byte `offset` and have these strides."""
    if out.flags.c_contiguous and reach(out.shape, strides) == out.size and _in_order(out.shape, strides):
        file.read_into(descriptor, out.reshape(-1).view(np.uint8).data, offset)
        return
    order = sorted(range(out.ndim), key=lambda axis: -strides[axis])
    byte_strides = [strides[axis] * out.itemsize if out.shape[axis] > 1 else 0 for axis in order]
    _gather(out.transpose(order), file, descriptor, offset, byte_strides)


def _in_order(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, c_strides(shape), strict=True))


def _gather(out: Array, file: Blob, descriptor: int, offset: int, strides: list[int]) -> None:
    """Like `gather`, with the axes in the file's order and the strides in bytes.

    The last axes are read in one run for each index of the others.
    """
    outer, run = out.ndim, out.itemsize
    while outer and (out.shape[outer - 1] == 1 or strides[outer - 1] - run <= _GAP):
        outer -= 1
        run += (out.shape[outer] - 1) * strides[outer]
    # Runs that are a power of two apart would all compete for the same place in the cache.
    pitch = run + _CACHE_LINE
    size = pitch * prod(out.shape[:outer])
    if size > 2 * _BLOCK:
        axis = next(axis for axis in range(out.ndim) if out.shape[axis] > 1 and strides[axis])
        step = max(1, out.shape[axis] * _BLOCK // size)
        for start in range(0, out.shape[axis], step):
            part = out[(*[slice(None)] * axis, slice(start, start + step))]
            _gather(part, file, descriptor, offset + start * strides[axis], strides)
        return
    buffer = np.empty(size, np.uint8)
    starts = [offset]
    for count, stride in zip(out.shape[:outer], strides, strict=False):
        runs = (
            range(start, start + count * stride, stride) if stride else [start] * count for start in starts
        )
        starts = list(chain.from_iterable(runs))
    file.read_runs(descriptor, starts, run, buffer.data, pitch)
    pitches = [stride * pitch for stride in c_strides(out.shape[:outer])]
    rearrange(np.ndarray(out.shape, out.dtype, buffer, 0, (*pitches, *strides[outer:])), out)


def rearrange(values: Array, out: Array) -> None:
    """Copy the values. If that transposes them, the C kernel does it in tiles."""
    along, across = _contiguous_axis(values), _contiguous_axis(out)
    if along is None or across is None or along == across or out.itemsize > 8 or not native.is_active():
        out[...] = values
    else:
        order = [*(axis for axis in range(out.ndim) if axis not in (along, across)), across, along]
        native.extension.transpose(values.transpose(order), out.transpose(order))


def _contiguous_axis(array: Array) -> int | None:
    """None unless it is long enough to fill a vector."""
    axes = enumerate(zip(array.shape, array.strides, strict=True))
    return next(
        (axis for axis, (size, step) in axes if step == array.itemsize and size * step >= _VECTOR), None
    )


def apply_flags(values: Array, dtype: DType, layout: Strided) -> None:
    """Apply the layout's byte order, conjugation and negation to contiguous values, in place."""
    parts = 2 if dtype.name.startswith("complex") else 1
    numbers = values.reshape(-1).view(f"u{values.itemsize // parts}")
    if layout.big_endian:
        numbers.byteswap(inplace=True)
    sign = numbers.dtype.type(1 << (8 * numbers.itemsize - 1))
    if layout.conjugate and parts == 2:
        numbers[1::2] ^= sign
    if layout.negate and (dtype.is_float or parts == 2):
        numbers ^= sign
    elif layout.negate:
        np.negative(numbers, out=numbers)
