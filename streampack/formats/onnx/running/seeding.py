"""Inputs for a graph that is given none. They depend on the graph alone, so that builds can be compared."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, ValueInfoProto

from streampack.core.errors import UsageError, shortened
from streampack.formats.onnx.running.feeds import Feeds, dtype_of
from streampack.graph import dataflow, walk
from streampack.graph.onnx_graph import required_inputs

ADVICE = "give your own with --run INPUTS.npz"


class _Sizes(NamedTuple):
    """For the axes that a graph leaves open."""

    batch: int
    length: int
    # The axis and the number of an image's channels.
    channels: tuple[int, int] | None = None


# Each is tried until the source runs.
_SIZES = (
    _Sizes(4, 32),
    _Sizes(1, 32),
    *(_Sizes(1, 32, (axis, count)) for axis in (1, 3) for count in (3, 1)),
    _Sizes(1, 224),
    _Sizes(1, 1),
)
_MOST_ELEMENTS = 1 << 27
_KEEPING_VALUES = walk.op_set(
    "Identity Cast Reshape Flatten Squeeze Unsqueeze Slice Transpose Expand DequantizeLinear"
)


def candidates(model: ModelProto) -> Iterator[Feeds]:
    inputs, rows = required_inputs(model), _table_rows(model)
    tried = []
    for sizes in _SIZES:
        symbols: dict[str, int] = {}
        shapes = [_shape(info, sizes, symbols) for info in inputs]
        if shapes not in tried and sum(map(prod, shapes)) <= _MOST_ELEMENTS:
            tried.append(shapes)
            random = np.random.default_rng(0)
            yield {
                info.name: np.asarray(
                    _values(info, shape, sizes.length, rows.get(info.name), random), dtype_of(info)
                )
                for info, shape in zip(inputs, shapes, strict=True)
            }
    if not tried:
        raise UsageError(f"the graph's inputs are too large to be seeded; {ADVICE}")


def described(feeds: Feeds) -> str:
    return shortened(", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items()), 300)


def _shape(info: ValueInfoProto, sizes: _Sizes, symbols: dict[str, int]) -> tuple[int, ...]:
    """Axes of one name get one size, which `symbols` keeps. An input of unknown rank gets a scalar."""
    if dtype_of(info).kind == "O":
        raise UsageError(f"the input {info.name!r} is text, which cannot be seeded; {ADVICE}")
    (batch, length, channels), axes = sizes, info.type.tensor_type.shape.dim
    shape = []
    for number, axis in enumerate(axes):
        symbol = str(axis.dim_param)
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            shape.append(axis.dim_value)
        elif channels and len(axes) == 4 and number == channels[0]:
            shape.append(channels[1])
        elif "past" in symbol.lower() and "+" not in symbol:
            shape.append(0)  # With an empty cache, a decoder's mask is as long as its tokens.
        else:
            size = (
                batch
                if "batch" in symbol.lower() or (number == 0 and "seq" not in symbol.lower())
                else length
            )
            shape.append(symbols.setdefault(symbol, size) if symbol.isidentifier() else size)
    return tuple(shape)


def _values(
    info: ValueInfoProto, shape: tuple[int, ...], length: int, rows: int | None, random: np.random.Generator
) -> NDArray[Any]:
    name, dtype = str(info.name).lower(), dtype_of(info)
    if dtype.kind == "b":
        # A mask of padding marks what to skip, and other flags tend to switch on a cache or training.
        return np.full(shape, "mask" in name and "pad" not in name)
    if "mask" in name:
        return np.ones(shape)
    if dtype.kind not in "iu":
        # A lone number is a rate or a scale too, and those must not be negative.
        return (
            np.ones(shape)
            if prod(shape) == 1 or re.search("(^|_)scales?$", name)
            else random.standard_normal(shape, np.float32)
        )
    if re.search("token_type|segment", name):
        return np.zeros(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape).copy()
    if rows is None and re.search("length|(^|_)lens?($|_)", name):
        return np.full(shape, min(length, np.iinfo(dtype).max))
    if rows is None and dtype.itemsize == 1:  # Bytes are pixels or quantized values.
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    return random.integers(min(rows or 2, np.iinfo(dtype).max), size=shape)


def _table_rows(model: ModelProto) -> dict[str, int]:
    """For each input that is looked up in tables, as token ids are, the rows of the smallest table."""
    main, found = dataflow.resolve(model), dict[str, int]()
    for op in (op for op in main.all_ops() if op.kind == "Gather" and len(op.inputs) == 2):
        table, indexes = map(_origin, op.inputs)
        if table and table.constant and indexes in main.inputs and indexes:
            axis, sizes = op.attribute("axis", 0), table.constant.dims
            if isinstance(axis, int) and -len(sizes) <= axis < len(sizes) and sizes[axis]:
                found[indexes.name] = min(sizes[axis], found.get(indexes.name, sizes[axis]))
    main.release()
    return found


def _origin(value: dataflow.Value | None) -> dataflow.Value | None:
    seen = set()  # A damaged graph can have a cycle.
    while (
        value
        and value not in seen
        and value.maker
        and value.maker.kind in _KEEPING_VALUES
        and value.maker.inputs
    ):
        seen.add(value)
        value = value.maker.inputs[0]
    return value
