"""Decoding tensors that are stored as protobuf repeated number fields."""

from bisect import bisect_right
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampack.core.dtypes import DType
from streampack.core.layouts import Run, Runs
from streampack.core.tensors import View


def entry_bits(dtype: DType) -> int:
    """How many bits of the tensor one entry of its field carries."""
    if dtype.name.startswith("complex"):
        return dtype.bits // 2
    return 8 if dtype.bits in (2, 4) else dtype.bits


def entries_for(dtype: DType, count: int) -> int:
    return -(-count * dtype.bits // entry_bits(dtype))


def decode(view: View, layout: Runs, descriptor: int, start: int, stop: int) -> bytes:
    """The plain bytes of elements `start` to `stop`. `start` is a multiple of 8."""
    bits = entry_bits(view.dtype)
    first, last = entries_for(view.dtype, start), entries_for(view.dtype, stop)
    entries = np.empty(last - first, f"<u{max(bits // 8, 1)}")
    position = first
    index = bisect_right(layout.runs, first, key=lambda run: run.first) - 1
    while position < last:
        if index == len(layout.runs):
            entries[position - first :] = _last_entry(view, layout.runs[-1], descriptor)
            break
        run = layout.runs[index]
        values = _decode_run(run, view.file.read_at(descriptor, run.offset, run.length))
        if len(values) != run.entries:
            raise view.file.changed()
        values = values[position - run.first : last - run.first]
        entries[position - first :][: len(values)] = values
        position, index = position + len(values), index + 1
    if bits == 6:
        low_bits = np.unpackbits(entries[:, None], axis=1, count=6, bitorder="little")
        return np.packbits(low_bits, bitorder="little").tobytes()
    return entries.tobytes()


def _last_entry(view: View, run: Run, descriptor: int) -> NDArray[Any]:
    return _decode_run(run, view.file.read_at(descriptor, run.offset, run.length))[-1:]


def _decode_run(run: Run, encoded: bytes) -> NDArray[Any]:
    if run.width:
        stride = run.width + run.tagged
        return np.ndarray(run.entries, f"<u{run.width}", encoded, int(run.tagged), (stride,))
    values = _varints(np.frombuffer(encoded, np.uint8))
    return values[1::2] if run.tagged else values


def _varints(encoded: NDArray[np.uint8]) -> NDArray[np.uint64]:
    positions = np.flatnonzero(encoded < 0x80)
    more = np.diff(positions, prepend=-1) - 1
    # The last byte of a varint is its most significant, so work backwards from each.
    values = encoded[positions].astype(np.uint64)
    for step in range(1, int(more.max(initial=0)) + 1):
        values = np.where(
            more >= step, values << 7 | encoded.take(positions - step, mode="clip") & 0x7F, values
        )
    return values
