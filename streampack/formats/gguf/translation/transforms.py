"""The few ways in which llama.cpp's tensors differ from those of transformers."""

import struct
from dataclasses import replace

from streampack.core.dtypes import F32
from streampack.core.errors import ConversionError
from streampack.core.layouts import Strided, Zipped, c_strides, unless_plain
from streampack.core.recipes import Part
from streampack.core.tensors import Tensor, View
from streampack.recipes.derived import Derived
from streampack.recipes.rearranging import Joined

_ONE = struct.pack("<f", 1)


def plus_one(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, View)
    return Derived(F32, tensor, tensor, 0, _ONE, _ONE)


def transposed(matrix: Tensor) -> Tensor:
    assert isinstance(matrix, View)
    outer, shape = matrix.layout, matrix.shape[::-1]
    inner = outer.inner if isinstance(outer, Zipped) else outer
    if not isinstance(inner, Strided | None):
        raise ConversionError(
            f"{matrix.file.path}: its tensors cannot be transposed; save them as safetensors"
        )
    strided = inner or Strided(c_strides(matrix.shape))
    turned = unless_plain(shape, replace(strided, strides=strided.strides[::-1]))
    layout = replace(outer, inner=turned) if isinstance(outer, Zipped) else turned
    return Derived(matrix.dtype, matrix, replace(matrix, shape=shape, layout=layout))


def stacked(experts: list[Tensor]) -> Tensor:
    stretches = tuple(Part(index, 0, expert.count) for index, expert in enumerate(experts))
    return Joined(tuple(experts), stretches, (len(experts), *experts[0].shape))


def half_of_each(half: int, fused: list[Tensor]) -> Tensor:
    """The first or the second half of each expert's rows."""
    experts, rows, columns = fused[0].shape
    size = rows // 2 * columns
    stretches = tuple(
        Part(0, (2 * index + half) * size, (2 * index + half + 1) * size) for index in range(experts)
    )
    return Joined((fused[0],), stretches, (experts, rows // 2, columns))
