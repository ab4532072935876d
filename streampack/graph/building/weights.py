"""Recipes that change a large weight as it streams.

Each function returns the derived tensor, or None if no recipe can make the change.
"""

from dataclasses import replace
from math import prod

import numpy as np

from streampack.core.dtypes import F32
from streampack.core.layouts import Literal, Strided, c_strides, unless_plain
from streampack.core.tensors import Tensor, View
from streampack.graph.building.wires import Array, Order
from streampack.recipes.derived import Derived


def _as_derived(tensor: Tensor) -> Derived | None:
    if isinstance(tensor, View):
        return Derived(tensor.dtype, tensor, tensor)
    return tensor if isinstance(tensor, Derived) else None


def transposed(tensor: Tensor, order: Order) -> Derived | None:
    if not (recipe := _as_derived(tensor)):
        return None
    view, shape = recipe.rearranged, tuple(tensor.shape[axis] for axis in order)
    if isinstance(view.layout, Literal) and len(view.layout.content) == view.nbytes:
        values = np.frombuffer(view.layout.content, view.dtype.numpy()).reshape(view.shape).transpose(order)
        moved = replace(view, shape=shape, layout=Literal(values.tobytes()))
        recipe = replace(recipe, origin=moved)
    elif isinstance(view.layout, Literal) and len(view.layout.content) == view.dtype.nbytes(1):
        moved = replace(view, shape=shape)
    elif view.layout is None or isinstance(view.layout, Strided):
        layout = view.layout or Strided(c_strides(view.shape))
        layout = replace(layout, strides=tuple(layout.strides[axis] for axis in order))
        moved = replace(view, shape=shape, layout=unless_plain(shape, layout))
    else:
        return None
    return replace(recipe, rearranged=moved, axis=order.index(recipe.axis))


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Derived | None:
    if not (recipe := _as_derived(tensor)) or prod(shape) != tensor.count:
        return None
    view, has_channels = recipe.rearranged, len(recipe.factors) > F32.nbytes(1)
    if not isinstance(view.layout, Strided) and not has_channels:
        return replace(recipe, rearranged=replace(view, shape=shape), axis=0)
    # Otherwise only axes of length 1 can come and go.
    old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (view.shape, shape))
    if [view.shape[axis] for axis in old] != [shape[axis] for axis in new]:
        return None
    layout = view.layout
    if isinstance(layout, Strided):
        strides = dict(zip(new, (layout.strides[axis] for axis in old), strict=True))
        layout = replace(layout, strides=tuple(strides.get(axis, 0) for axis in range(len(shape))))
    axis = new[old.index(recipe.axis)] if has_channels else 0
    return replace(recipe, rearranged=replace(view, shape=shape, layout=layout), axis=axis)


def rows(tensor: Tensor, start: int, stop: int) -> Derived | None:
    """The part of the tensor from `start` to `stop` along its first axis."""
    if not (recipe := _as_derived(tensor)):
        return None
    view, shape = recipe.rearranged, (stop - start, *tensor.shape[1:])
    if view.layout is not None and not isinstance(view.layout, Strided):
        return None
    stride = view.layout.strides[0] if view.layout else prod(shape[1:])
    view = replace(view, shape=shape, offset=view.offset + view.dtype.nbytes(start * stride))
    if recipe.axis == 0 and len(recipe.factors) > F32.nbytes(1):
        part = slice(F32.nbytes(start), F32.nbytes(stop))
        recipe = replace(recipe, factors=recipe.factors[part], offsets=recipe.offsets[part])
    return replace(recipe, rearranged=view)


def scaled(tensor: Tensor, axis: int, factors: Array, offsets: Array | None = None) -> Derived | None:
    """The tensor times `factors` plus `offsets`, as f32. There is one factor, or one per index of `axis`."""
    if not (recipe := _as_derived(tensor)):
        return None
    if recipe.factors:
        earlier = np.frombuffer(recipe.factors, np.float32)
        if offsets is not None or (min(len(earlier), len(factors)) > 1 and recipe.axis != axis):
            return None
        offsets = np.frombuffer(recipe.offsets, np.float32) * factors if recipe.offsets else None
        axis = axis if len(factors) > 1 else recipe.axis
        factors = earlier * factors
    if offsets is not None:
        factors, offsets = np.broadcast_arrays(factors, offsets)
    numbers = [b"" if part is None else part.astype(np.float32).tobytes() for part in (factors, offsets)]
    return replace(recipe, dtype=F32, axis=axis, factors=numbers[0], offsets=numbers[1])
