"""Recipes for large weights: each gives another view, or None if the graph has to do the work."""

from dataclasses import replace
from math import prod

import numpy as np

from streampack.model.dtypes import F32
from streampack.model.layouts import Derived, Literal, Strided, c_strides, unless_plain
from streampack.model.tensors import View
from streampack.passes.building.wires import Array, Order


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
    if (
        isinstance(recipe.inner.layout, Strided)
        or len(recipe.factors) > F32.nbytes(1)
        or prod(shape) != view.count
    ):
        return None
    return replace(
        view, shape=shape, layout=replace(recipe, inner=replace(recipe.inner, shape=shape), axis=0)
    )


def scaled(view: View, axis: int, factors: Array, offsets: Array | None = None) -> View | None:
    """As f32. There is one factor, or one for each index of the axis."""
    recipe = _recipe(view)
    if recipe.factors:
        earlier = np.frombuffer(recipe.factors, np.float32)
        if offsets is not None or (len(earlier) > 1 and recipe.axis != axis):
            return None
        offsets = np.frombuffer(recipe.offsets, np.float32) * factors if recipe.offsets else None
        factors = earlier * factors
    if offsets is not None:
        factors, offsets = np.broadcast_arrays(factors, offsets)
    numbers = [b"" if part is None else part.astype(np.float32).tobytes() for part in (factors, offsets)]
    return replace(view, dtype=F32, layout=replace(recipe, axis=axis, factors=numbers[0], offsets=numbers[1]))
