"""diff --values: how far the values of each changed tensor have moved."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import hypot, isfinite
from typing import NamedTuple

import numpy as np

from streampack.core.errors import ConversionError
from streampack.core.recipes import Reduction
from streampack.core.tensors import Tensor
from streampack.engine.spans import Job, Outcome, Span
from streampack.engine.workers import Workers
from streampack.recipes.kernels.cast import as_doubles
from streampack.recipes.sums import Subtracted
from streampack.weights.dequantizing import as_floats

# The largest magnitude, and the L2 norm of the finite values.
_Size = tuple[float, float]


class Deviation(NamedTuple):
    largest: float
    relative: float | None  # in the L2 norm. It has no value if the old tensor is zero.


@dataclass(unsafe_hash=True, slots=True)
class _Sizing(Reduction):
    """Only its summaries are used."""

    def summarize(self, summary: _Size | None, start: int, chunk: memoryview) -> _Size:
        magnitudes = np.abs(as_doubles(chunk, self.source.dtype))
        finite = magnitudes[np.isfinite(magnitudes)]
        largest = float(finite.max(initial=0))
        # Scaled so that no square overflows.
        norm = largest and largest * float(np.sqrt(np.square(finite / largest).sum()))
        return _joined(summary or (0, 0), (largest if len(finite) == len(magnitudes) else np.inf, norm))


def _joined(first: _Size, second: _Size) -> _Size:
    return max(first[0], second[0]), hypot(first[1], second[1])


def deviations(pairs: Mapping[str, tuple[Tensor, Tensor]], workers: Workers) -> dict[str, Deviation]:
    """Of each old and new tensor. Those of different shapes, or without real values, are left out."""
    jobs = []
    for name, pair in pairs.items():
        try:
            old, new = (as_floats(name, tensor) for tensor in pair)
        except ConversionError:
            continue
        if old.shape == new.shape and not any(
            t.dtype.is_packed or "complex" in t.dtype.name for t in (old, new)
        ):
            jobs += [Job(name, tensor, reduction=_Sizing(tensor)) for tensor in (old, Subtracted((old, new)))]
    sizes: dict[int, _Size] = {id(job): (0.0, 0.0) for job in jobs}

    def add(span: Span, outcome: Outcome) -> None:
        if outcome.summary:
            sizes[id(span.job)] = _joined(sizes[id(span.job)], outcome.summary)

    workers.run(jobs, add)
    found = {}
    for of_old, of_difference in zip(jobs[::2], jobs[1::2], strict=True):
        (_, norm), (largest, distance) = sizes[id(of_old)], sizes[id(of_difference)]
        relative = distance / norm if norm else np.inf if distance else 0.0
        if isfinite(largest):
            found[of_old.name] = Deviation(largest, relative if isfinite(relative) else None)
    return found
