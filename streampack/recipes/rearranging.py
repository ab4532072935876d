"""Tensors whose elements are those of others, in another order. No element may be smaller than a byte."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from math import prod

from xxhash import xxh3_128_hexdigest

from streampack.core.dtypes import DType
from streampack.core.recipes import Kernel, Part, Recipe
from streampack.core.tensors import Tensor, View


@dataclass(unsafe_hash=True, slots=True)
class Interleaved(Recipe):
    """Within each group of rows, those of the first half and those of the second take turns."""

    STREAMS_FIRST_INPUT = False

    rows: Tensor
    group: int  # It is even, and divides the first axis.

    @property
    def dtype(self) -> DType:
        return self.rows.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.rows,)

    @property
    def text(self) -> str:
        return f"interleaved 1 {self.group} "

    def needs(self, start: int, stop: int) -> list[Part]:
        """Two parts for each group, which cover whole pairs of rows."""
        width, half = prod(self.shape[1:]), self.group // 2
        pair, end, parts = start // (2 * width), -(-stop // (2 * width)), []
        while pair < end:
            count, row = min(end - pair, half - pair % half), pair // half * self.group + pair % half
            parts += [Part(0, first * width, (first + count) * width) for first in (row, row + half)]
            pair += count
        return parts

    def kernel(self, name: str) -> Kernel:
        width = prod(self.shape[1:])
        size = self.dtype.nbytes(width)

        def interleave(start: int, parts: Sequence[memoryview]) -> memoryview:
            pairs = b"".join(
                [
                    half[offset : offset + size]
                    for halves in zip(parts[::2], parts[1::2], strict=True)
                    for offset in range(0, len(halves[0]), size)
                    for half in halves
                ]
            )
            return memoryview(pairs)[self.dtype.nbytes(start % (2 * width)) :]

        return interleave


@dataclass(unsafe_hash=True, slots=True)
class Joined(Recipe):
    """Stretches of its inputs, which have one dtype, one after the other."""

    STREAMS_FIRST_INPUT = False

    tensors: tuple[Tensor, ...]
    stretches: tuple[Part, ...]
    result_shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.tensors[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.result_shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.tensors

    @property
    def text(self) -> str:
        return f"joined 1 {self.shape} {xxh3_128_hexdigest(repr(list(map(tuple, self.stretches))).encode())} "

    def needs(self, start: int, stop: int) -> list[Part]:
        starts, parts = _starts(self.stretches), []
        for index in range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1)):
            number, first, _ = self.stretches[index]
            shift = first - starts[index]
            parts.append(
                Part(number, max(start, starts[index]) + shift, min(stop, starts[index + 1]) + shift)
            )
        return parts

    def kernel(self, name: str) -> Kernel:
        return lambda start, parts: parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


@lru_cache(maxsize=16)
def _starts(stretches: tuple[Part, ...]) -> list[int]:
    return list(accumulate((stop - start for _, start, stop in stretches), initial=0))


def stretch_of(tensor: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    """The elements from `start` on, in another shape."""
    if isinstance(tensor, View) and tensor.layout is None:
        return replace(tensor, shape=shape, offset=tensor.offset + tensor.dtype.nbytes(start))
    return Joined((tensor,), (Part(0, start, start + prod(shape)),), shape)
