"""Finding the numbers of blocks that give the smallest weighted error.

Each group's scale, and its offset if it has one, come from trials: round with a guess, and fit by least
squares. Those are then quantized against the block's largest, and their neighbours are tried too.

The C twin does these operations in this order. Arrays have the axes (element, group, block), or the last few.
"""

import numpy as np

from streampack.core.dtypes import DType
from streampack.recipes.block_formats import BLOCK_FORMATS, DMIN, MINS, NUMBERS, SCALES, BlockFormat, D
from streampack.recipes.kernels.block_bits import packed
from streampack.recipes.kernels.cast import Array

_LARGEST_HALF = np.float32(65504)
_ZERO, _ONE = np.float32(0), np.float32(1)
_NEGLIGIBLE = np.float32(1e-30)
# An error counts by its value's magnitude over the block's mean magnitude, plus this. Outliers thus count
# more. A smaller number gave a larger KL divergence on a real model.
_EVENNESS = np.float32(8)
# Even a column that the importance matrix never saw used counts a little.
_LEAST_IMPORTANCE = np.float32(2**-16)
_ROUNDER = np.float32(1.5 * 2**23)


def quantized(dtype: DType, values: memoryview, importance: bytes) -> memoryview | None:
    """Both are f32, and the second may be empty. None if a value is not within the range of f16."""
    kind = BLOCK_FORMATS[dtype.name]

    def arranged(content: memoryview | bytes) -> Array:
        numbers = np.frombuffer(content, np.float32)
        return numbers.reshape(-1, dtype.block_length // kind.group, kind.group).T.copy()

    x = arranged(values)
    if not (np.abs(x) <= _LARGEST_HALF).all():
        return None
    with np.errstate(all="ignore"):
        mean = _total(_total(np.abs(x))) / np.float32(dtype.block_length)
        w = np.abs(x) * _over(_ONE, mean) + _EVENNESS
        if importance:
            given = arranged(importance)
            w *= given * _over(_ONE, given.max(axis=(0, 1))) + _LEAST_IMPORTANCE
        scale, offset = _fit_with_offset(kind, x, w) if kind.has_offset else (_fit(kind, x, w), None)
        return packed(dtype, _numbers(kind, x, w, scale, offset)).reshape(-1).data


def _total(terms: Array) -> Array:
    """Along the first axis, in order. numpy's own sum chooses its order by the array's shape."""
    return sum(terms, np.zeros(terms.shape[1:], np.float32))


def _over(top: Array | np.float32, bottom: Array) -> Array:
    return np.where(np.abs(bottom) > _NEGLIGIBLE, top / bottom, _ZERO)


def _extreme(values: Array) -> Array:
    """The first of the largest magnitude, along the first axis."""
    return np.asarray(np.take_along_axis(values, np.abs(values).argmax(axis=0)[None], axis=0)[0])


def _rounded(values: Array, lowest: int, highest: int) -> Array:
    return np.asarray(np.clip(values, lowest, highest) + _ROUNDER - _ROUNDER)


def _codes(kind: BlockFormat, steps: Array) -> Array:
    if not kind.levels:
        return _rounded(steps, kind.codes.lowest, kind.codes.highest)
    levels = np.array(kind.levels, np.float32)
    return np.searchsorted((levels[:-1] + levels[1:]) / 2, steps)


def _nearest(kind: BlockFormat, steps: Array) -> Array:
    codes = _codes(kind, steps)
    return np.array(kind.levels, np.float32)[codes] if kind.levels else codes


def _fit(kind: BlockFormat, x: Array, w: Array) -> Array:
    unit, wx = _over(_ONE, _extreme(x)), w * x
    best = most = np.zeros_like(unit)
    for target, _ in kind.trials:
        q = _nearest(kind, x * (unit * np.float32(target)))
        xq = _total(wx * q)
        scale = _over(xq, _total(w * q * q))
        is_better = scale * xq > most
        best, most = np.where(is_better, scale, best), np.where(is_better, scale * xq, most)
    return best


def _fit_with_offset(kind: BlockFormat, x: Array, w: Array) -> tuple[Array, Array]:
    # Groups that share a block can only have offsets up to zero.
    is_capped = x.shape[1] > 1
    least = (np.minimum(x.min(axis=0), _ZERO) if is_capped else x.min(axis=0)) + _ZERO
    y = x - least
    span, wy = y.max(axis=0), w * y
    unit, sum_w, sum_y = _over(_ONE, span), _total(w), _total(wy)
    best, best_shift = span / np.float32(kind.codes.highest), np.zeros_like(span)
    most = np.full_like(span, -np.inf)
    for steps, start in kind.trials:
        q = _nearest(kind, y * (unit * np.float32(steps)) + np.float32(start))
        sum_q, qq, yq = _total(w * q), _total(w * q * q), _total(wy * q)
        determinant = sum_w * qq - sum_q * sum_q
        shift = _over(qq * sum_y - sum_q * yq, determinant)
        if is_capped:
            shift = np.where(shift > -least, -least, shift)
        scale = _over(yq - shift * sum_q, qq)
        gain = scale * (yq - shift * sum_q) + shift * (sum_y + sum_y - shift * sum_w)
        is_better = (gain > most) & (scale > 0)
        best, best_shift = np.where(is_better, scale, best), np.where(is_better, shift, best_shift)
        most = np.where(is_better, gain, most)
    return best, best_shift + least


def _half(values: Array) -> Array:
    return np.asarray(np.clip(values, -_LARGEST_HALF, _LARGEST_HALF) + _ZERO, np.float16)


def _numbers(kind: BlockFormat, x: Array, w: Array, scale: Array, offset: Array | None) -> Array:
    (size, groups, blocks), (lowest, highest, bias) = x.shape, kind.scales
    offset = np.zeros_like(scale) if offset is None else offset
    d = _half(_extreme(scale) / np.float32(lowest or highest))
    dmin = _half(_extreme(offset) / np.float32(-highest if groups > 1 else 1))
    step, least_step = d.astype(np.float32), dmin.astype(np.float32)

    def steps(s: Array, n: Array) -> Array:
        return np.asarray((x + least_step * n) * _over(_ONE, step * s))

    best_s, best_n = np.ones_like(scale), -np.ones_like(scale)
    if groups > 1:
        ideal_s, ideal_n = _over(scale, step), _over(-offset, least_step)
        least = np.full_like(scale, np.inf)
        for more_s, more_n in kind.nudges:
            s = _rounded(ideal_s + np.float32(more_s), lowest, highest)
            n = _rounded(ideal_n + np.float32(more_n), 0, highest)
            error = step * s * _nearest(kind, steps(s, n)) - (x + least_step * n)
            total = _total(w * error * error)
            is_better = total < least
            best_s, best_n = np.where(is_better, s, best_s), np.where(is_better, n, best_n)
            least = np.where(is_better, total, least)

    numbers = np.zeros((blocks, NUMBERS), np.int32)
    numbers[:, : size * groups] = _codes(kind, steps(best_s, best_n)).T.reshape(blocks, -1) + kind.codes.bias
    numbers[:, SCALES : SCALES + groups], numbers[:, MINS : MINS + groups] = best_s.T + bias, best_n.T
    numbers[:, D], numbers[:, DMIN] = d.view(np.uint16), dmin.view(np.uint16)
    return numbers
