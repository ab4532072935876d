"""Choosing the scale and zero point of a uint8 tensor as MACE chooses them."""

from math import ceil

import numpy as np

from streampack.recipes.affine import AffineParameters

_TOP = 255
_TINY = 1e-6


PROBABILITIES = AffineParameters(1 / _TOP, 0)


def choose_quantization(
    low: float, high: float, runtime: str, *, is_filter: bool = False
) -> AffineParameters:
    """The parameters that cover the range from `low` to `high`, which is widened to include 0.

    For a filter on the cpu, the integer 0 is left unused, because MACE's kernels assume that.
    """
    bottom, top = min(low, 0.0), max(high, 0.0)
    if top - bottom < _TOP * float(np.finfo(np.float32).tiny):
        low, bottom, top = 0.0, 0.0, _TOP * _TINY
    avoids_bottom = is_filter and runtime == "cpu"
    if avoids_bottom:
        bottom -= (top - bottom) / (_TOP - 1)
    scale = (top - bottom) / _TOP
    zero = -bottom / scale
    if runtime != "dsp" or not bottom < 0 < top:
        return AffineParameters(scale, ceil(zero - _TINY) if avoids_bottom else round(zero))
    # Hexagon takes limits and no zero point, so one limit is moved until 0 falls exactly on an integer.
    keeps_top = (ceil(zero) - zero) / top < (zero + 1 - ceil(zero)) / -bottom
    if round(zero) == 0 or (round(zero) < _TOP - 1 and keeps_top):
        return AffineParameters(top / (_TOP - ceil(zero)), ceil(zero))
    return AffineParameters(-bottom / round(zero), round(zero))
