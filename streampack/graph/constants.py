"""Reading the values of a graph's constants, and telling whether they fit f16."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import IntEnum
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from streampack.core.fingerprints import CHUNK
from streampack.core.readings import declared
from streampack.core.tensors import Tensor
from streampack.engine.evaluation import computed_chunks, read_whole
from streampack.graph import walk
from streampack.graph.dataflow import Value
from streampack.graph.element_types import FROM_ONNX

Tensors = Mapping[str, Tensor]

# Of a layer's weight with more elements than this, usually only the start is read here. The engine finds its
# overflows while it converts it.
MAX_SMALL_CONSTANT = 4096
_F16 = np.finfo(np.float16)
SMALLEST_NORMAL = float(_F16.smallest_normal)


class Need(IntEnum):
    """Why a value cannot be f16. graph/half/ranges.py follows each need through the graph."""

    NONE = 0
    PRECISION = 1  # it is tiny, nearly 1, or counts something
    RANGE = 2  # it is huge


def need_of(parts: Iterable[NDArray[Any]]) -> Need:
    largest, count = 0.0, 0
    for part in parts:
        largest, count = max(largest, _largest(part)), count + part.size
    if largest > float(_F16.max):
        return Need.RANGE
    # A scalar such as 1 - 1e-7, which keeps a probability below 1, would round to 1.
    is_nearly_one = count == 1 and largest != 1 and np.float16(largest) == 1
    return Need.PRECISION if is_nearly_one or 0 < largest < SMALLEST_NORMAL else Need.NONE


def scalar_value(value: Value | None, tensors: Tensors) -> float | None:
    if not (value and value.constant and prod(value.constant.dims) == 1):
        return None
    return next((float(part[0]) for part in numbers_of(value.constant, tensors)), None)


def numbers_of(constant: TensorProto, tensors: Tensors) -> Iterator[NDArray[Any]]:
    """Yields the constant's values in chunks.

    Yields nothing unless they are real and at least 16 bits wide.
    """
    if not _has_numbers(constant):
        return
    if (name := walk.placeholder_name(constant)) is None:
        with suppress(ValueError, TypeError):  # the runtime will report a malformed constant
            yield numpy_helper.to_array(constant).ravel()
    elif (tensor := tensors[name].source).count > CHUNK:
        yield from (part.copy() for part in _parts_of(tensor))
    elif tensor.count:
        yield np.frombuffer(read_whole(name, tensor), tensor.dtype.numpy())


def _has_numbers(constant: TensorProto) -> bool:
    dtype = FROM_ONNX.get(constant.data_type)
    return dtype is not None and dtype.bits >= 16 and not dtype.name.startswith("complex")


def need_of_constant(constant: TensorProto, tensors: Tensors) -> Need:
    if _has_numbers(constant) and (name := walk.placeholder_name(constant)) is not None:
        return need_of_tensor(tensors[name].source)
    return need_of(numbers_of(constant, tensors))


@declared
def need_of_tensor(tensor: Tensor) -> Need:
    return need_of(_parts_of(tensor))


def _parts_of(tensor: Tensor, limit: int | None = None) -> Iterator[NDArray[Any]]:
    """The tensor's values in chunks. Each chunk is only valid until the next one is read."""
    return (np.frombuffer(chunk, tensor.dtype.numpy()) for chunk in computed_chunks("", tensor, limit))


@declared
def is_tiny(tensor: Tensor) -> bool:
    """Whether a weight is nonzero, but all below f16's normal range.

    Its first values nearly always show that it is not, so they are checked first.
    """
    leaf = tensor.leaves[0]
    parts = (part for limit in (MAX_SMALL_CONSTANT, None) for part in _parts_of(leaf, limit))
    return all(_largest(part) < SMALLEST_NORMAL for part in parts) and bool(need_of_tensor(leaf))


def _largest(values: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        finite = values[np.isfinite(values)]
        return max(float(finite.max(initial=0)), -float(finite.min(initial=0)))
