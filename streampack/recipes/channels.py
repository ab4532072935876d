"""Kernels for one chunk that treat each channel differently: scaling, and int8's two passes."""

from collections.abc import Iterator
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streampack.core.errors import ConversionError
from streampack.core.layouts import Derived
from streampack.core.tensors import Quantized, Scales, View
from streampack.recipes.cast import widened

Array = NDArray[Any]

LARGEST = 127
_F32 = np.finfo(np.float32)


class Block(NamedTuple):
    """Part of a chunk, seen as (repeats, channels, elements of each)."""

    part: slice
    shape: tuple[int, int, int]
    first_channel: int


def blocks(shape: tuple[int, ...], axis: int, start: int, count: int) -> Iterator[Block]:
    """At most five, for the `count` elements from `start` on."""
    channels, inner = shape[axis], prod(shape[axis + 1 :])
    done = 0
    while left := count - done:
        row, within = divmod(start + done, inner)
        channel = row % channels
        if within or left < inner:
            found = 1, 1, min(left, inner - within)
        elif channel or left < channels * inner:
            found = 1, min(left // inner, channels - channel), inner
        else:
            found = left // (channels * inner), channels, inner
        yield Block(slice(done, done + prod(found)), found, channel)
        done += prod(found)


def add_maxima(
    found: dict[tuple[int, int], Array], chunk: memoryview, view: View, axis: int, start: int
) -> None:
    """`found` has runs of channels, by the first one and their number."""
    # The bits of magnitudes order like integers, with NaN on top.
    magnitudes = np.frombuffer(chunk, f"u{view.dtype.bits // 8}") & (1 << view.dtype.bits - 1) - 1
    for block in blocks(view.shape, axis, start, len(magnitudes)):
        bits = magnitudes[block.part].reshape(block.shape).max(axis=(0, 2))
        run = block.first_channel, len(bits)
        with np.errstate(all="ignore"):
            found[run] = np.maximum(bits.view(view.dtype.numpy()).astype(np.float32), found.get(run, 0))


def scaled(layout: Derived, chunk: memoryview, start: int) -> memoryview:
    values = np.frombuffer(chunk, layout.inner.dtype.numpy()).astype(np.float32)
    factors, offsets = (
        np.frombuffer(numbers, np.float32)[:, None] for numbers in (layout.factors, layout.offsets)
    )
    shape, axis = (layout.inner.shape, layout.axis) if len(factors) > 1 else ((1, layout.inner.count), 0)
    with np.errstate(all="ignore"):
        for block in blocks(shape, axis, start, len(values)):
            part, channels = (
                values[block.part].reshape(block.shape),
                slice(block.first_channel, block.first_channel + block.shape[1]),
            )
            part *= factors[channels]
            if len(offsets):
                part += offsets[channels]
    return values.data.cast("B")


def scales_of(name: str, tensor: Scales, largest: Array) -> Array:
    def fault(what: str) -> ConversionError:
        return ConversionError(f"tensor {name!r} holds {what}; keep it with --rule NAME=keep")

    if np.isnan(largest).any():
        raise fault("NaN, which int8 cannot hold")
    if np.isinf(largest).any():
        beyond = " or a value beyond float32" if tensor.source.dtype.bits > 32 else ""
        raise fault(f"infinity{beyond}, which int8 cannot hold")
    if tensor.for_f16 and largest.max() > np.finfo(np.float16).max:
        raise fault(f"{largest.max():.7g}, which overflows in f16 arithmetic")
    # A scale that is 0 or subnormal would break those who divide by it.
    scales = np.where(largest == 0, 1, np.maximum(largest / np.float32(LARGEST), _F32.tiny))
    return np.minimum(scales, np.nextafter(_F32.max / np.float32(LARGEST), np.float32(0)))


def sample_stride(count: int) -> int:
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


class Quantizer:
    """Converts consecutive chunks of one tensor. Each result is valid until the next call."""

    def __init__(self, tensor: Quantized, scales: View, start: int, chunk: int) -> None:
        self._tensor, self._scales, self._position = tensor, scales, start
        self._steps, self._output = np.empty(chunk, np.float32), np.empty(chunk, np.int8)
        self._blocks: list[tuple[Block, Array]] = []

    def __call__(self, chunk: memoryview) -> memoryview:
        tensor = self._tensor
        values = widened(chunk, tensor.source.dtype)
        steps, output = self._steps[: len(values)], self._output[: len(values)]
        self._blocks = [
            (block, self._scales_of(block))
            for block in blocks(tensor.shape, tensor.axis, self._position, len(values))
        ]
        self._position += len(values)
        # Only a source that changes under us can give a value out of range, and then nothing is committed.
        with np.errstate(all="ignore"):
            for block, scales in self._blocks:
                np.divide(
                    values[block.part].reshape(block.shape),
                    scales,
                    out=steps[block.part].reshape(block.shape),
                )
            np.rint(steps, out=output, casting="unsafe")
        return output.data.cast("B")

    def _scales_of(self, block: Block) -> Array:
        content = self._scales.file.read(self._scales.offset + 4 * block.first_channel, 4 * block.shape[1])
        return np.frombuffer(content, np.float32)[:, None]

    def restored(self) -> Array:
        """What the last result stands for."""
        parts = [
            (self._output[block.part].reshape(block.shape) * scales).ravel() for block, scales in self._blocks
        ]
        return np.concatenate(parts)
