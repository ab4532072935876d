"""The few ways in which llama.cpp's tensors differ from those of transformers."""

import struct

from streampack.core.dtypes import F32
from streampack.core.layouts import Literal
from streampack.core.recipes import Part
from streampack.core.tensors import Tensor, View
from streampack.recipes import transposing
from streampack.recipes.derived import Derived
from streampack.recipes.rearranging import Joined
from streampack.recipes.sums import WeightedSum

_ONE = struct.pack("<f", 1)


def plus_one(tensor: Tensor) -> Tensor:
    if isinstance(tensor, View):
        return Derived(F32, tensor, tensor, 0, _ONE, _ONE)
    ones = View(F32, tensor.shape, tensor.leaves[0].file, 0, Literal(_ONE))
    return WeightedSum((tensor, ones), (1.0, 1.0))


def transposed(matrix: Tensor) -> Tensor:
    turned = transposing.transposed(matrix)
    # The key of a derived tensor comes from the bytes as they lie, which are quicker to hash.
    return (
        Derived(matrix.dtype, matrix, turned)
        if isinstance(matrix, View) and isinstance(turned, View)
        else turned
    )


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
