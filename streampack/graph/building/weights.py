"""Recipes for large weights: each gives another view, or None if the graph has to do the work."""

from dataclasses import replace
from math import prod

import numpy as np

from streampack.core.dtypes import F32
from streampack.core.layouts import Derived, Literal, Strided, c_strides, unless_plain
from streampack.core.tensors import View
from streampack.graph.building.wires import Array, Order


def _recipe(view: View) -> Derived:
    return view.layout if isinstance(view.layout, Derived) else Derived(view, view)


def transposed(view: View, order: Order) -> View | None:
    recipe, shape = _recipe(view), tuple(view.shape[axis] for axis in order)
    inner = recipe.inner
    if isinstance(inner.layout, Literal) and len(inner.layout.content) == inner.nbytes:
        values = (
            np.frombuffer(inner.layout.content, inner.dtype.numpy()).reshape(inner.shape).transpose(order)
        )
        moved = replace(inner, shape=shape, layout=Literal(values.tobytes()))
        recipe = replace(recipe, origin=moved)
    elif isinstance(inner.layout, Literal) and len(inner.layout.content) == inner.dtype.nbytes(1):
        moved = replace(inner, shape=shape)
    elif inner.layout is None or isinstance(inner.layout, Strided):
        strides = inner.layout.strides if inner.layout else c_strides(inner.shape)
        moved = replace(
            inner, shape=shape, layout=unless_plain(shape, Strided(tuple(strides[axis] for axis in order)))
        )
    else:
        return None
    return replace(view, shape=shape, layout=replace(recipe, inner=moved, axis=order.index(recipe.axis)))


def reshaped(view: View, shape: tuple[int, ...]) -> View | None:
    recipe = _recipe(view)
    inner, has_channels = recipe.inner, len(recipe.factors) > F32.nbytes(1)
    if prod(shape) != view.count:
        return None
    if not isinstance(inner.layout, Strided) and not has_channels:
        return replace(view, shape=shape, layout=replace(recipe, inner=replace(inner, shape=shape), axis=0))
    # Otherwise only axes of length 1 can come and go.
    old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (view.shape, shape))
    if [view.shape[axis] for axis in old] != [shape[axis] for axis in new]:
        return None
    layout = inner.layout
    if isinstance(layout, Strided):
        strides = dict(zip(new, (layout.strides[axis] for axis in old), strict=True))
        layout = replace(layout, strides=tuple(strides.get(axis, 0) for axis in range(len(shape))))
    axis = new[old.index(recipe.axis)] if has_channels else 0
    inner = replace(inner, shape=shape, layout=layout)
    return replace(view, shape=shape, layout=replace(recipe, inner=inner, axis=axis))


def rows(view: View, start: int, stop: int) -> View | None:
    """Part of its first axis."""
    recipe, shape = _recipe(view), (stop - start, *view.shape[1:])
    inner = recipe.inner
    if inner.layout is not None and not isinstance(inner.layout, Strided):
        return None
    stride = inner.layout.strides[0] if inner.layout else prod(shape[1:])
    inner = replace(inner, shape=shape, offset=inner.offset + inner.dtype.nbytes(start * stride))
    if recipe.axis == 0 and len(recipe.factors) > F32.nbytes(1):
        part = slice(F32.nbytes(start), F32.nbytes(stop))
        recipe = replace(recipe, factors=recipe.factors[part], offsets=recipe.offsets[part])
    return replace(view, shape=shape, layout=replace(recipe, inner=inner))


def scaled(view: View, axis: int, factors: Array, offsets: Array | None = None) -> View | None:
    """As f32. There is one factor, or one for each index of the axis."""
    recipe = _recipe(view)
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
    return replace(view, dtype=F32, layout=replace(recipe, axis=axis, factors=numbers[0], offsets=numbers[1]))
