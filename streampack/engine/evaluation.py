"""Computing a chunk of any tensor's tree.

The streamed leaf arrives a chunk at a time. Every other input is read by range when a recipe asks for it.
Reductions, and views that cannot be read by range, have been put into scratch files before.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import repeat
from typing import cast

from streampack.core.dtypes import DType
from streampack.core.fingerprints import CHUNK
from streampack.core.readings import declared
from streampack.core.recipes import Accumulator, Conversion, ConversionKernel, Recipe, Reduction, Space
from streampack.core.statistics import ValueStatistics
from streampack.core.tensors import Tensor, View
from streampack.engine.reading import chunks

NO_CHUNK = memoryview(b"")
READ_AHEAD = 32 << 10
# Gives elements `start` to `stop`. The last argument is the streamed leaf's chunk for that range.
_Reader = Callable[[int, int, memoryview], memoryview]


class Evaluator:
    """For one recipe and all below it. Each result is valid until the next call."""

    def __init__(
        self, name: str, recipe: Recipe, ready: Mapping[Reduction, View], *, is_streamed: bool = True
    ) -> None:
        self._recipe, self._kernel = recipe, recipe.kernel(name)
        self._readers = [
            _reader(name, tensor, ready, is_streamed=is_streamed and _is_streamed(recipe, index))
            for index, tensor in enumerate(recipe.inputs)
        ]
        self._source = self._result = NO_CHUNK

    def __call__(self, start: int, stop: int, chunk: memoryview) -> memoryview:
        parts = [
            self._readers[index](first, end, chunk) for index, first, end in self._recipe.needs(start, stop)
        ]
        self._source = parts[0] if parts else NO_CHUNK
        self._result = self._kernel(start, parts)[: self._recipe.dtype.nbytes(stop - start)]
        return self._result

    def statistics(self) -> ValueStatistics:
        """Of the last result. Only a conversion has an error."""
        from streampack.recipes.kernels.measuring import measure

        if not isinstance(self._recipe, Conversion):
            return measure(self._result, self._recipe.dtype, None)
        restored = cast(ConversionKernel, self._kernel).restored()
        return measure(self._source, self._recipe.source.dtype, restored)


def _is_streamed(recipe: Recipe, index: int) -> bool:
    return index == 0 and recipe.STREAMS_FIRST_INPUT


def _reader(name: str, tensor: Tensor, ready: Mapping[Reduction, View], *, is_streamed: bool) -> _Reader:
    if isinstance(tensor, Recipe):
        evaluate = Evaluator(name, tensor, ready, is_streamed=is_streamed)
        # A recipe may ask for several parts of one input, and a kernel reuses its buffer.
        return evaluate if is_streamed else lambda *given: memoryview(bytes(evaluate(*given)))
    if is_streamed and isinstance(tensor, View):
        return lambda start, stop, chunk: chunk
    if isinstance(tensor, View):
        view = ready[Decoded(tensor)] if tensor.layout else tensor
    else:
        view = ready[cast(Reduction, tensor)]
    return _RangeReader(view)


class _RangeReader:
    """It reads ahead, since small inputs such as scales are asked for a few values at a time."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._start, self._content = 0, NO_CHUNK

    def __call__(self, start: int, stop: int, _: memoryview) -> memoryview:
        view = self._view
        first, size = view.dtype.nbytes(start), view.dtype.nbytes(stop - start)
        if not self._start <= first <= self._start + len(self._content) - size:
            taken = max(size, min(READ_AHEAD, view.nbytes - first))
            self._start, self._content = first, memoryview(view.file.read(view.offset + first, taken))
        return self._content[first - self._start :][:size]


def needed_whole(tensor: Tensor, *, is_streamed: bool = True) -> list[Reduction]:
    """What has to be in a scratch file before any chunk of the tensor can be computed."""
    if isinstance(tensor, View):
        return [] if is_streamed or tensor.layout is None else [Decoded(tensor)]
    if isinstance(tensor, Reduction):
        return [tensor]
    recipe, found = cast(Recipe, tensor), []
    for index, given in enumerate(recipe.inputs):
        found += needed_whole(given, is_streamed=is_streamed and _is_streamed(recipe, index))
    return found


@dataclass(unsafe_hash=True, slots=True)
class Decoded(Reduction):
    """A plain copy of a compressed or transposed view, from which any range is cheap to read."""

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def summarize(self, summary: bytearray | None, start: int, chunk: memoryview) -> bytearray:
        summary = summary or bytearray()
        summary += chunk
        return summary

    def accumulator(self, name: str, result: Space, offset: int) -> Accumulator:
        return _Appender(result, offset)


@dataclass
class _Appender:
    result: Space
    offset: int

    def add(self, summary: bytearray) -> None:
        self.result.write(memoryview(summary), self.offset)
        self.offset += len(summary)

    def finish(self) -> None:
        return None


def computed_chunks(name: str, tensor: Tensor, stop: int | None = None) -> Iterator[memoryview]:
    """On this thread, for a pass that looks at values. The tensor must need no input whole."""
    view, stop = tensor.streamed, tensor.count if stop is None else min(stop, tensor.count)
    evaluate = Evaluator(name, tensor, {}) if isinstance(tensor, Recipe) else None
    with view.file.open() if view else nullcontext(-1) as descriptor:
        given = chunks(view, descriptor, 0, stop, mapped=False) if view else repeat(NO_CHUNK)
        for chunk, start in zip(given, range(0, stop, CHUNK), strict=False):
            yield evaluate(start, min(start + CHUNK, stop), chunk) if evaluate else chunk


@declared
def read_whole(name: str, tensor: Tensor) -> bytes:
    """For a tensor that has to stand inside a graph. The caller bounds its size."""
    return b"".join(map(bytes, computed_chunks(name, tensor)))
