"""Per-channel int8, computed on whole arrays."""

import numpy as np
from support import contents


def reference(array, axis=0):
    """The integers and the scales, by the definition."""
    values = array.astype(np.float32)
    largest = np.abs(values).max(axis=tuple(set(range(array.ndim)) - {axis}), keepdims=True)
    scales = np.where(largest == 0, np.float32(1), largest / np.float32(127))
    return np.rint(values / scales).astype(np.int8), scales


def quantized(arrays, axis=0):
    result = {}
    for name, array in arrays.items():
        result[name], scales = reference(array, axis)
        result[f"{name}.scale"] = scales.ravel()
    return contents(result)


def restored(array, axis):
    integers, scales = reference(array, axis)
    return (integers * scales).astype(array.dtype)
