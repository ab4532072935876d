"""The 256 values that a uint8 tensor can stand for, chosen as MACE chooses them."""

from math import ceil

import numpy as np

from streampack.recipes.affine import AffineParameters

_TOP = 255
_TINY = 1e-6


PROBABILITIES = AffineParameters(1 / _TOP, 0)


def grid_for(low: float, high: float, runtime: str, *, is_filter: bool = False) -> AffineParameters:
    """It always has 0. The cpu's kernels also assume that no filter holds the integer 0."""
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
    # Hexagon gets limits and no zero point, so one of them moves until 0 is a whole step from both.
    keeps_top = (ceil(zero) - zero) / top < (zero + 1 - ceil(zero)) / -bottom
    if round(zero) == 0 or (round(zero) < _TOP - 1 and keeps_top):
        return AffineParameters(top / (_TOP - ceil(zero)), ceil(zero))
    return AffineParameters(-bottom / round(zero), round(zero))
