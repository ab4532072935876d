"""Cutting a range of a tensor's elements along the channels of one axis."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from streampack.core.dtypes import F32, DType
from streampack.core.tensors import Tensor


class ChannelRun(NamedTuple):
    """A stretch of the range that can be viewed with the shape (repeats, channels, elements of each)."""

    part: slice
    shape: tuple[int, int, int]
    channels: slice

    def bytes_in(self, chunk: memoryview, dtype: DType) -> memoryview:
        return chunk[self.part.start * dtype.block_bytes : self.part.stop * dtype.block_bytes]


@lru_cache(maxsize=1024)
def channel_runs(shape: tuple[int, ...], axis: int, start: int, count: int) -> Sequence[ChannelRun]:
    """At most five, which cover the `count` elements from `start` on."""
    channels, inner = shape[axis], prod(shape[axis + 1 :])
    runs, done = [], 0
    while left := count - done:
        row, within = divmod(start + done, inner)
        channel = row % channels
        if within or left < inner:
            found = 1, 1, min(left, inner - within)
        elif channel or left < channels * inner:
            found = 1, min(left // inner, channels - channel), inner
        else:
            found = left // (channels * inner), channels, inner
        runs.append(
            ChannelRun(slice(done, done := done + prod(found)), found, slice(channel, channel + found[1]))
        )
    return tuple(runs)


class ChannelFactors(NamedTuple):
    """As f32: one factor for all, or one for each index of the axis; and as many offsets, or none."""

    source: Tensor
    axis: int
    factors: bytes
    offsets: bytes

    def runs(self, start: int, count: int) -> Sequence[ChannelRun]:
        if len(self.factors) == F32.block_bytes:
            return channel_runs((1, self.source.count), 0, start, count)
        return channel_runs(self.source.shape, self.axis, start, count)
