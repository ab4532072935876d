"""The two passes of quantizing by rows: finding each row's scale, and dividing by it."""

from collections.abc import Sequence

import numpy as np

from streampack.core.dtypes import UINT8, UINT8_ZERO, DType
from streampack.core.errors import ConversionError
from streampack.core.recipes import Kernel, Space
from streampack.recipes.kernels.cast import Array, widened
from streampack.recipes.kernels.int8 import Summary
from streampack.recipes.patches import patches


class RowScalesAccumulator:
    def __init__(
        self, name: str, rows: int, dtype: DType, largest_code: int, result: Space, offset: int
    ) -> None:
        self._name, self._dtype, self._largest_code = name, dtype, largest_code
        self._largest, self._result, self._offset = np.zeros(rows, np.float32), result, offset

    def add(self, summary: Summary) -> None:
        for (first, count), largest in summary.maxima.items():
            known = self._largest[first : first + count]
            np.maximum(known, np.frombuffer(largest, np.float32), out=known)

    def finish(self) -> None:
        with np.errstate(all="ignore"):
            exact = np.where(self._largest == 0, 1, self._largest.astype(np.float64) / self._largest_code)
            scales = exact.astype(self._dtype.numpy())
            # The next float above a positive one has the next bit pattern.
            scales.view(f"u{self._dtype.block_bytes}")[scales.astype(np.float64) < exact] += 1
            if not np.isfinite(scales).all():
                raise ConversionError(
                    f"tensor {self._name!r} holds NaN, infinity or a value too large for a scale in "
                    f"{self._dtype.name}; keep it with --rule NAME=keep"
                )
        self._result.write(scales.view(np.uint8).data, self._offset)


class RowKernel:
    def __init__(
        self, shape: tuple[int, ...], dtype: DType, scale_dtype: DType, widen: Kernel, narrow: Kernel | None
    ) -> None:
        """`widen` casts the source to f32. `narrow` casts f32 to the codes, if those are floats."""
        self._shape, self._dtype, self._scale_dtype = shape, dtype, scale_dtype
        self._widen, self._narrow = widen, narrow
        self._start, self._scales, self._codes = 0, np.empty(0, np.float32), memoryview(b"")

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        self._start, self._scales = start, widened(parts[1], self._scale_dtype)
        steps = self._with_scales(np.divide, np.frombuffer(self._widen(start, parts[:1]), np.float32))
        if self._narrow:
            self._codes = self._narrow(start, [steps.data.cast("B")])
        else:
            with np.errstate(all="ignore"):
                self._codes = (np.rint(steps, out=steps).astype(np.int8).view(np.uint8) ^ UINT8_ZERO).data
        return self._codes

    def restored(self) -> Array:
        zero = np.float32(UINT8_ZERO if self._dtype == UINT8 else 0)
        return self._with_scales(np.multiply, widened(self._codes, self._dtype) - zero)

    def _with_scales(self, operation: np.ufunc, values: Array) -> Array:
        """In place."""
        (height, width), first_row = self._shape, self._start // self._shape[1]
        with np.errstate(all="ignore"):
            for patch in patches(height, width, self._start, self._start + len(values)):
                part = values[patch.part].reshape(patch.shape)
                operation(part, self._scales[patch.rows.start - first_row :][: len(part), None], out=part)
        return values
