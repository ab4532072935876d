"""The two passes of int8: finding each channel's scale, and dividing by it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from streampack.core.dtypes import F32, DType
from streampack.core.errors import ConversionError
from streampack.core.recipes import Space
from streampack.core.tensors import Tensor
from streampack.recipes.channels import ChannelRun, channel_runs
from streampack.recipes.kernels.cast import Array, widened

LARGEST = 127
_F32 = np.finfo(np.float32)
_CHANNELS_AT_ONCE = 1 << 16


class Summary(NamedTuple):
    # The largest magnitudes of runs of channels as f32, by each run's first channel and length.
    maxima: dict[tuple[int, int], bytearray]
    # Some of the values, which show whether int8 can span the tensor.
    sample: bytearray


def find_largest(dtype: DType, run: ChannelRun, chunk: memoryview, largest: bytearray) -> None:
    """Raise the f32 of each of the run's channels to the largest magnitude there."""
    bits = np.frombuffer(chunk, f"u{dtype.block_bytes}")[run.part].reshape(run.shape)
    # The bits of magnitudes order like integers, with NaN on top.
    found = (bits & (1 << dtype.bits - 1) - 1).max(axis=(0, 2)).view(dtype.numpy())
    with np.errstate(all="ignore"):
        known = np.frombuffer(largest, np.float32)
        np.maximum(known, found.astype(np.float32), out=known)


def summarize(
    source: Tensor,
    axis: int,
    summary: Summary | None,
    start: int,
    chunk: memoryview,
    find_largest: Callable[[DType, ChannelRun, memoryview, bytearray], None],
) -> Summary:
    maxima, sample = summary = summary or Summary({}, bytearray())
    dtype, stride = source.dtype, _sample_stride(source.count)
    bits = np.frombuffer(chunk, f"u{dtype.block_bytes}")
    sample += bits[-start % stride :: stride].tobytes()
    for run in channel_runs(source.shape, axis, start, len(bits)):
        if (key := (run.channels.start, run.shape[1])) not in maxima:
            maxima[key] = bytearray(F32.nbytes(run.shape[1]))
        find_largest(dtype, run, chunk, maxima[key])
    return summary


class ScalesAccumulator:
    """Works in the result's space, since a tensor can have nearly as many channels as elements."""

    def __init__(
        self, name: str, source: Tensor, axis: int, for_f16: bool, result: Space, offset: int
    ) -> None:
        self._name, self._source, self._axis, self._for_f16 = name, source, axis, for_f16
        self._result, self._offset = result, offset
        self._sample = bytearray()

    def add(self, summary: Summary) -> None:
        self._sample += summary.sample
        for (first, count), largest in summary.maxima.items():
            self._write(first, np.maximum(self._read(first, count), np.frombuffer(largest, np.float32)))

    def finish(self) -> str | None:
        source, total = self._source, self._source.shape[self._axis]
        sample = np.frombuffer(self._sample, source.dtype.numpy())
        inner = prod(source.shape[self._axis + 1 :])
        channels = np.arange(len(sample)) * _sample_stride(source.count) // inner % total
        sample_scales = np.empty(len(sample))
        for first in range(0, total, _CHANNELS_AT_ONCE):
            count = min(_CHANNELS_AT_ONCE, total - first)
            self._write(
                first, scales := _scales_of(self._name, source, self._for_f16, self._read(first, count))
            )
            is_here = (first <= channels) & (channels < first + count)
            sample_scales[is_here] = scales[channels[is_here] - first]
        is_unfit = is_too_wide(sample.astype(float), sample_scales)
        return "has a range that int8 cannot span" if is_unfit else None

    def _read(self, first: int, count: int) -> Array:
        return np.frombuffer(
            self._result.read(self._offset + F32.nbytes(first), F32.nbytes(count)), np.float32
        )

    def _write(self, first: int, values: Array) -> None:
        self._result.write(values.data, self._offset + F32.nbytes(first))


def _scales_of(name: str, source: Tensor, for_f16: bool, largest: Array) -> Array:
    def fault(what: str) -> ConversionError:
        return ConversionError(f"tensor {name!r} holds {what}; keep it with --rule NAME=keep")

    if np.isnan(largest).any():
        raise fault("NaN, which int8 cannot hold")
    if np.isinf(largest).any():
        beyond = " or a value beyond float32" if source.dtype.bits > 32 else ""
        raise fault(f"infinity{beyond}, which int8 cannot hold")
    if for_f16 and largest.max() > np.finfo(np.float16).max:
        raise fault(f"{largest.max():.7g}, which overflows in f16 arithmetic")
    # A scale that is 0 or subnormal would break those who divide by it.
    scales = np.where(largest == 0, 1, np.maximum(largest / np.float32(LARGEST), _F32.tiny))
    return np.minimum(scales, np.nextafter(_F32.max / np.float32(LARGEST), np.float32(0)))


@lru_cache(maxsize=1024)
def _sample_stride(count: int) -> int:
    """For about a thousand elements, spread over all axes."""
    stride = max(count // 1024, min(count // 128, 7), 1)
    while gcd(stride, count) > 1:
        stride += 1
    return stride


def is_too_wide(sample: Array, scales: Array) -> bool:
    """Whether outliers make the steps so coarse that the other values are lost. Each has its own scale here.

    Real weights come close: 56% of GPT-2's position embedding rounds to zero, at little cost.
    """
    magnitudes = np.abs(sample)
    # Dead weights, which decay has taken below a millionth, are no loss.
    steps = (magnitudes / scales)[magnitudes > 2.0**-20]
    lost, middling = np.count_nonzero(steps < 0.5), np.count_nonzero((steps >= 0.5) & (steps < LARGEST / 4))
    # Either most are lost, or there are two kinds of values with a gap between, as in a mask with a bias.
    return bool(lost > len(sample) / 20 and (lost > 0.75 * len(steps) or lost > 8 * middling))


class QuantizeKernel:
    def __init__(self, source: Tensor, axis: int) -> None:
        self._source, self._axis = source, axis
        self._steps, self._output = np.empty(0, np.float32), np.empty(0, np.int8)
        self._runs: list[tuple[ChannelRun, memoryview]] = []

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        values = widened(parts[0], self._source.dtype)
        if len(values) > len(self._output):
            self._steps, self._output = np.empty(len(values), np.float32), np.empty(len(values), np.int8)
        steps, output = self._steps[: len(values)], self._output[: len(values)]
        runs = channel_runs(self._source.shape, self._axis, start, len(values))
        self._runs = list(zip(runs, parts[1:], strict=True))
        # Only a source that changes under us can give a value out of range, and then nothing is committed.
        with np.errstate(all="ignore"):
            for run, scales in self._runs:
                np.divide(
                    values[run.part].reshape(run.shape),
                    _column(scales),
                    out=steps[run.part].reshape(run.shape),
                )
            np.rint(steps, out=output, casting="unsafe")
        return output.data.cast("B")

    def restored(self) -> Array:
        return dequantized(self._output.data, self._runs)


def dequantized(chunk: memoryview, runs: Sequence[tuple[ChannelRun, memoryview]]) -> Array:
    """Each run comes with the scales of its channels."""
    integers = np.frombuffer(chunk, np.int8)
    return np.concatenate(
        [(integers[run.part].reshape(run.shape) * _column(scales)).ravel() for run, scales in runs]
    )


def _column(scales: memoryview) -> Array:
    return np.frombuffer(scales, np.float32)[:, None]
