"""Reading a few values of each of very many tensors. A job for each would cost many times the read."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from streampack.core.blobs import Blob
from streampack.core.dtypes import DType
from streampack.core.tensors import View
from streampack.engine.executors import Executor

_MOST_IN_A_BATCH = 256


class Excerpts(NamedTuple):
    """Of views that have one dtype."""

    indexes: list[int]  # among the views that were asked for
    size: int  # of each excerpt
    content: bytes


def excerpts(
    views: Sequence[View], count: int, executor: Executor, *, from_middle: bool = False
) -> Iterator[Excerpts]:
    """Up to `count` elements of each view, in any order. No view may have a layout."""
    groups: dict[tuple[Blob, DType, int], tuple[list[int], list[int]]] = {}
    last = None
    for index, view in enumerate(views):
        spare = max(0, (total := view.count) - count)
        if (kind := (view.file, view.dtype, total - spare)) != last:
            indexes, offsets = groups.setdefault(last := kind, ([], []))
        indexes.append(index)
        offsets.append(view.offset + view.dtype.nbytes(spare // 2) if from_middle else view.offset)
    batches = (
        (
            file,
            indexes[start : start + _MOST_IN_A_BATCH],
            offsets[start : start + _MOST_IN_A_BATCH],
            dtype.nbytes(taken),
        )
        for (file, dtype, taken), (indexes, offsets) in groups.items()
        for start in range(0, len(indexes), _MOST_IN_A_BATCH)
    )
    return executor.in_order((partial(_read, *batch) for batch in batches), 0)


def _read(file: Blob, indexes: list[int], offsets: list[int], size: int) -> Excerpts:
    content = bytearray(size * len(offsets))
    with file.open() as descriptor:
        file.read_runs(descriptor, offsets, size, memoryview(content), size)
    return Excerpts(indexes, size, bytes(content))
