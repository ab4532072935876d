"""A mapping of names to numpy arrays or torch tensors, such as a state_dict(), as a source."""

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from streampack.core import dtypes
from streampack.core.errors import SourceError
from streampack.core.layouts import Strided, reach, unless_plain
from streampack.core.limits import MAX_NESTING
from streampack.core.model import Model
from streampack.core.tensors import View
from streampack.storage import listing
from streampack.storage.memory import MemoryBlob
from streampack.storage.sources import SourceFiles


class _Found(NamedTuple):
    owner: object  # It keeps the memory alive.
    address: int
    dtype: dtypes.DType
    shape: tuple[int, ...]
    layout: Strided


class _UnreadableError(Exception):
    pass


def read(mapping: Mapping[Any, Any], path: str, files: SourceFiles) -> Model:
    """Nested mappings give names with dots. torch is not imported."""
    model, blob = Model({}), MemoryBlob.empty(path)
    files.adopt(blob)
    offsets: dict[tuple[int, int], int] = {}
    for name, value in _flattened(mapping, "", 0):
        is_tensor = hasattr(value, "untyped_storage")
        if not (is_tensor or isinstance(value, np.ndarray | np.generic)):
            model.skipped[name] = type(value).__name__
            continue
        try:
            owner, address, dtype, shape, layout = (
                _of_tensor(value) if is_tensor else _of_array(np.asarray(value))
            )
        except _UnreadableError as cause:
            listing.refuse(model, path, name, str(cause))
            continue
        size = dtype.nbytes(reach(shape, layout.strides))
        # Tied weights get one view.
        if (address, size) not in offsets:
            region: Any = (ctypes.c_ubyte * size).from_address(address)
            region.owner = owner
            offsets[address, size] = blob.add(memoryview(region).cast("B") if size else memoryview(b""))
        listing.add(
            model, name, View(dtype, shape, blob, offsets[address, size], unless_plain(shape, layout))
        )
        model.metadata |= {"format": "pt"} if is_tensor else {}
    if not (model.tensors or model.refused or model.skipped):
        raise SourceError(f"{path} is empty")
    return model


def _flattened(mapping: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING:
        raise SourceError(f"the mapping nests more than the limit of {MAX_NESTING} levels")
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value


def _dtype(name: str) -> dtypes.DType:
    if (dtype := dtypes.BY_NAME.get(name)) is None or dtype.is_packed:
        raise _UnreadableError(f"has the dtype {name}, which streampack does not store")
    return dtype


def _of_array(array: "np.ndarray[Any, Any]") -> _Found:
    dtype = _dtype(array.dtype.name)
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()  # No layout describes a reversed array, or a field of records.
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return _Found(
        array, array.ctypes.data, dtype, array.shape, Strided(strides, array.dtype.byteorder == ">")
    )


def _of_tensor(tensor: Any) -> _Found:
    if tensor.device.type != "cpu":
        raise _UnreadableError(f"is on the device {tensor.device}; pass its .cpu()")
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
        raise _UnreadableError("is sparse, nested, quantized or distributed; pass a plain tensor")
    dtype, shape = _dtype(str(tensor.dtype).removeprefix("torch.")), tuple(tensor.shape)
    layout = Strided(tuple(tensor.stride()), False, tensor.is_conj(), tensor.is_neg())
    storage, first = tensor.untyped_storage(), tensor.storage_offset()
    end = dtype.nbytes(first + reach(shape, layout.strides))
    # FSDP frees the storage of a parameter that it has sharded.
    if 0 not in shape and (storage.device.type != "cpu" or end > storage.nbytes() or not storage.data_ptr()):
        raise _UnreadableError("has no storage for its values")
    return _Found(storage, storage.data_ptr() + dtype.nbytes(first), dtype, shape, layout)
