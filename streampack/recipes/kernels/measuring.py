"""What a conversion does to the values of one chunk."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampack.core.dtypes import DType
from streampack.core.statistics import ValueStatistics

# Several copies in float64 are made, so a chunk is taken in slices.
_SLICE = 1 << 15
_SMALLEST_CEILING = float(np.finfo(np.float16).max)


def measure(chunk: memoryview, dtype: DType, result: NDArray[Any] | None) -> ValueStatistics:
    """`result` has the values that the stored bytes stand for, unless those are a copy."""
    total = ValueStatistics()
    if not dtype.is_packed and not dtype.name.startswith("complex"):
        values = np.frombuffer(chunk, dtype.numpy())
        with np.errstate(all="ignore"):
            for part in (slice(start, start + _SLICE) for start in range(0, len(values), _SLICE)):
                total = total.plus(_measure(values[part], None if result is None else result[part]))
    return total


def _measure(source: NDArray[Any], result: NDArray[Any] | None) -> ValueStatistics:
    if not source.view(np.uint8).any():  # tensors of zeros are common, and can be large
        return ValueStatistics(0.0, 0.0)
    before = source.astype(np.float64)
    finite = np.isfinite(before)
    if not_finite := len(before) - int(np.count_nonzero(finite)):
        before, result = before[finite], None if result is None else result[finite]
    if not len(before):
        return ValueStatistics(not_finite=not_finite)
    statistics = ValueStatistics(float(before.min()), float(before.max()), not_finite=not_finite)
    if result is None:
        return statistics
    after, largest = result.astype(np.float64), max(-statistics.minimum, statistics.maximum)
    overflowed = clamped = 0
    if largest > _SMALLEST_CEILING:
        overflowed = int(np.count_nonzero(np.isinf(after)))
        clamped = int(np.count_nonzero(np.isinf(before.astype(result.dtype)))) - overflowed
    return statistics._replace(
        norm=_norm(before, largest),
        error_norm=np.inf if overflowed else _norm(after - before, largest),
        clamped=clamped,
        overflowed=overflowed,
        flushed=int(np.count_nonzero(before) - np.count_nonzero(after)),
    )


def _norm(values: NDArray[Any], largest: float) -> float:
    """Scaled so that no square overflows, and not by BLAS, whose sums depend on its threads."""
    return largest and largest * float(np.sqrt(np.square(values / largest).sum()))
