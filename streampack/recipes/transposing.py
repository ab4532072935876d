"""Swapping the last two axes of any tensor."""

from dataclasses import dataclass, replace

from streampack.core.dtypes import DType
from streampack.core.layouts import Strided, Zipped, c_strides, unless_plain
from streampack.core.recipes import Accumulator, Reduction, Space
from streampack.core.tensors import Tensor, View
from streampack.recipes.patches import patches
from streampack.recipes.rearranging import stretch_of


def transposed(tensor: Tensor) -> Tensor:
    """Where other strides do that, the result is a view. Otherwise it passes through a scratch file."""
    shape = _swapped(tensor.shape)
    if isinstance(tensor, View):
        outer = tensor.layout
        if isinstance(inner := outer.inner if isinstance(outer, Zipped) else outer, Strided | None):
            strided = inner or Strided(c_strides(tensor.shape))
            turned = unless_plain(shape, replace(strided, strides=_swapped(strided.strides)))
            layout = replace(outer, inner=turned) if isinstance(outer, Zipped) else turned
            return replace(tensor, shape=shape, layout=layout)
    return stretch_of(TransposedCopy(tensor), 0, shape)


def _swapped(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2])


@dataclass(unsafe_hash=True, slots=True)
class TransposedCopy(Reduction):
    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return _swapped(self.source.shape)

    @property
    def text(self) -> str:
        return "transposed 1 "

    def summarize(self, summary: bytearray | None, start: int, chunk: memoryview) -> bytearray:
        summary = summary or bytearray()
        summary += chunk
        return summary

    def accumulator(self, name: str, result: Space, offset: int) -> Accumulator:
        return _ColumnWriter(self.source, result, offset)


@dataclass
class _ColumnWriter:
    source: Tensor
    result: Space
    offset: int
    done: int = 0  # elements

    def add(self, summary: bytearray) -> None:
        import numpy as np

        size, (height, width) = self.source.dtype.block_bytes, self.source.shape[-2:]
        values = np.frombuffer(summary, f"u{size}")
        for patch in patches(height, width, self.done, self.done + len(values)):
            matrix, row = divmod(patch.rows.start, height)
            columns = values[patch.part].reshape(patch.shape).T.copy()
            corner = self.offset + size * ((matrix * width + patch.columns.start) * height + row)
            # Whole columns follow each other in the result, so one write takes them all.
            for number, run in enumerate([columns] if len(patch.rows) == height else columns):
                self.result.write(run.ravel().data, corner + size * number * height)
        self.done += len(values)

    def finish(self) -> None:
        return None
