"""The inputs that a user gives, fitted to those of the graph."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, ValueInfoProto, helper

from streampack.core.errors import SourceError, UsageError, name_some, os_errors_as
from streampack.core.option import path_text
from streampack.core.spelling import suggestion
from streampack.formats.numpy import NPY_MAGIC
from streampack.graph.onnx_graph import required_inputs

Feeds = dict[str, NDArray[Any]]
# What np.savez calls an array that was given no name.
_UNNAMED = "arr_0"


def dtype_of(info: ValueInfoProto) -> np.dtype[Any]:
    if not (number := info.type.tensor_type.elem_type):
        raise UsageError(f"--run can only feed tensors, and the input {info.name!r} is none")
    return np.dtype(helper.tensor_dtype_to_np_dtype(number))


def fitted(given: object, model: ModelProto) -> Feeds:
    """`given` is a mapping of names to arrays, or the path of an npz or npy file."""
    if isinstance(given, Mapping):
        where, arrays = "run", dict(given)
    else:
        arrays = _load(where := path_text("--run", given))
    required = [info.name for info in required_inputs(model)]
    declared = {info.name: info for info in model.graph.input}
    if list(arrays) == [_UNNAMED] and len(required) == 1:
        arrays = {required[0]: arrays[_UNNAMED]}
    for name in (name for name in arrays if name not in declared):
        hint = suggestion(str(name), declared) or f"; its inputs are {name_some(required, 10)}"
        raise UsageError(f"{where} has {name!r}, which is no input of the graph{hint}")
    if missing := [name for name in required if name not in arrays]:
        raise UsageError(f"{where} lacks the graph's input {name_some(missing, 10)}")
    return {name: _fitted(f"{where}: {name!r}", array, declared[name]) for name, array in arrays.items()}


def _load(path: str) -> Feeds:
    with os_errors_as(SourceError, f"cannot read {path}"), open(os.fspath(path), "rb") as file:
        if not file.read(len(NPY_MAGIC)).startswith((NPY_MAGIC, b"PK")):
            raise SourceError(f"{path} is no npz file; save the inputs with np.savez(FILE, NAME=array)")
        file.seek(0)
        try:
            found = np.load(file, allow_pickle=False)
            return {_UNNAMED: found} if isinstance(found, np.ndarray) else dict(found)
        except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            if "allow_pickle" in str(error):
                raise SourceError(
                    f"{path} has an object array, which is a pickle and is never run; save plain arrays"
                ) from None
            raise SourceError(f"{path} is damaged: {error}") from None


def _fitted(what: str, given: object, info: ValueInfoProto) -> NDArray[Any]:
    """numpy's default types are float64 and int64, so an array may change its type if its values fit."""
    try:
        array, dtype = np.asarray(given), dtype_of(info)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{what} is no array: {error}") from None
    kind = info.type.tensor_type
    sizes = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else "?"
        for axis in kind.shape.dim
    ]
    if kind.HasField("shape") and (
        len(sizes) != array.ndim
        or any(size not in ("?", found) for size, found in zip(sizes, array.shape, strict=True))
    ):
        wanted = ", ".join(map(str, sizes))
        raise UsageError(f"{what} has the shape {list(array.shape)}, and the graph takes [{wanted}]")
    if array.dtype == dtype or (dtype.kind == "O" and array.dtype.kind == "U"):
        return array.astype(dtype, order="C")
    if array.dtype.kind in "biuf" and dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype, order="C")
        if (
            np.array_equal(np.isfinite(cast), np.isfinite(array))
            if dtype.kind == "f"
            else np.array_equal(cast, array)
        ):
            return cast
    raise UsageError(f"{what} is {array.dtype.name}, and its values do not fit the graph's {dtype.name}")
