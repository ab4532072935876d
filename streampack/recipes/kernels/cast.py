"""Float conversion of one chunk. numpy and ml_dtypes define the results."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from streampack.core.dtypes import DType
from streampack.core.errors import ConversionError

Array = NDArray[Any]

# The check for overflow makes several temporaries, so a chunk is taken in slices.
_SLICE = 1 << 15


class CastKernel:
    def __init__(self, name: str, source: DType, target: DType, on_overflow: str, truncates: bool) -> None:
        self._name, self._source, self._target = name, source, target
        self._on_overflow, self._truncates = on_overflow, truncates
        self._output = self._last = np.empty(0, target.numpy())

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        values = aligned(parts[0], self._source)
        if len(values) > len(self._output):
            self._output = np.empty(len(values), self._output.dtype)
        output = self._last = self._output[: len(values)]
        with np.errstate(all="ignore"):
            if self._truncates:
                bits = values.astype(np.float32).view(np.uint32) >> 16
                # A NaN whose set bits are all dropped would become infinity.
                output.view(np.uint16)[:] = np.where(np.isnan(values), bits | 0x40, bits)
            else:
                for first in range(0, len(values), _SLICE):
                    self._round(values[first : first + _SLICE], output[first : first + _SLICE])
        return output.view(np.uint8).data

    def restored(self) -> Array:
        return self._last

    def _round(self, values: Array, output: Array) -> None:
        np.copyto(output, values, casting="unsafe")
        if self._on_overflow == "inf" or (is_finite := np.isfinite(output)).all():
            return
        # A float8 without infinity overflows to NaN.
        overflowed = ~is_finite & np.isfinite(values)
        largest = float(ml_dtypes.finfo(output.dtype).max)  # type: ignore[no-untyped-call]
        if self._on_overflow == "error" and overflowed.any():
            raise ConversionError(
                f"tensor {self._name!r} holds {float(values[overflowed][0]):.7g}, which overflows "
                f"{self._target.name} (largest value {largest:.7g}); keep it with --rule NAME=keep, "
                "or pass --on-overflow clamp or inf"
            )
        output[overflowed] = np.copysign(largest, values[overflowed].astype(np.float64))


def aligned(chunk: memoryview, dtype: DType) -> Array:
    return np.require(np.frombuffer(chunk, dtype.numpy()), requirements="A")


def widened(chunk: memoryview, dtype: DType) -> Array:
    """As float32. The result may share the chunk's memory."""
    with np.errstate(all="ignore"):
        return aligned(chunk, dtype).astype(np.float32, copy=False)


def as_doubles(chunk: memoryview, dtype: DType) -> Array:
    """As float64. The result may share the chunk's memory."""
    with np.errstate(all="ignore"):
        return aligned(chunk, dtype).astype(np.float64, copy=False)
