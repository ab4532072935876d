"""Whether a constant's values fit f16."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from streampack.model import dtypes, graph
from streampack.model.tensors import Tensor, View
from streampack.stream.reading import chunks

_F16 = np.finfo(np.float16)


class Need(IntEnum):
    """Why a value cannot be f16. See ranges.py for how far each one reaches."""

    NONE = 0
    PRECISION = 1  # it is tiny, or counts something
    RANGE = 2  # it is huge


def need_of(values: NDArray[Any]) -> Need:
    return _need(_largest(values))


def need_of_constant(constant: TensorProto, tensors: Mapping[str, Tensor]) -> Need:
    dtype = dtypes.BY_ONNX.get(constant.data_type)
    if dtype is None or not dtype.is_float or dtype.bits < 16:
        return Need.NONE
    if (name := graph.placeholder_name(constant)) is not None:
        return need_of_view(tensors[name].source)
    try:
        return need_of(numpy_helper.to_array(constant))
    except (ValueError, TypeError):  # malformed, which is for the runtime to say
        return Need.RANGE


def need_of_view(view: View) -> Need:
    with view.file.open() as descriptor:
        parts = chunks(view, descriptor, 0, view.count, mapped=False)
        return _need(max((_largest(np.frombuffer(part, view.dtype.numpy())) for part in parts), default=0))


def _largest(values: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _need(largest: float) -> Need:
    if largest > float(_F16.max):
        return Need.RANGE
    return Need.PRECISION if 0 < largest < float(_F16.smallest_normal) else Need.NONE
