"""What stays known of a value that comes from either of two branches, or from any turn of a loop."""

from typing import NamedTuple

from streampack.core.dtypes import DType
from streampack.formats.tensorflow.translation.lists import Item, TensorList
from streampack.graph.building.builder import INT64, Builder
from streampack.graph.building.wires import Sizes, UnsupportedError, Value, Wire


class Form(NamedTuple):
    """It decides which wires cross the border of a subgraph."""

    dtype: DType
    shape: Sizes | None  # for a list, that of its rows
    is_list: bool = False
    has_rows: bool = False
    is_full: bool = False
    # Whether these are the same wires as in the list that it is compared with, and so need not cross.
    keeps_length: bool = True
    keeps_element_shape: bool = True


def form_of(item: Item, other: Item) -> Form:
    if isinstance(item, Value):
        return Form(item.dtype, item.shape)
    return Form(
        item.dtype,
        item.rows.shape if item.rows else None,
        is_list=True,
        has_rows=item.rows is not None,
        is_full=item.is_full,
        keeps_length=isinstance(other, TensorList) and item.length is other.length,
        keeps_element_shape=isinstance(other, TensorList) and item.element_shape is other.element_shape,
    )


def joined(first: Form, second: Form) -> Form:
    """What holds for both."""
    if (first.dtype, first.is_list) != (second.dtype, second.is_list):
        raise UnsupportedError("one of its values has two different types")
    if first.has_rows != second.has_rows:
        shape: Sizes | None = (None, *(first.shape or second.shape or ())[1:])
    elif first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
        shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    elif first.has_rows:
        raise UnsupportedError("the elements of one of its lists have different ranks")
    else:
        shape = None
    return first._replace(
        shape=shape,
        has_rows=first.has_rows or second.has_rows,
        is_full=first.is_full and second.is_full,
        keeps_length=first.keeps_length and second.keeps_length,
        keeps_element_shape=first.keeps_element_shape and second.keeps_element_shape,
    )


def stand_in(form: Form, other: Item, label: str) -> Item:
    """An item with new wires, for the far side of the border. It takes from `other` what does not cross."""
    wire = Wire(form.dtype, form.shape, label, is_shared=True)
    if not isinstance(other, TensorList):
        return Value(wire)
    return TensorList(
        form.dtype,
        other.length if form.keeps_length else Wire(INT64, (), f"{label}/length"),
        other.element_shape if form.keeps_element_shape else None,
        wire if form.has_rows else None,
        form.is_full,
    )


def crossing(build: Builder, item: Item, form: Form) -> list[Wire]:
    if isinstance(item, Value):
        return [build.wire(item)]
    wires = [] if form.keeps_length else [item.length]
    if form.has_rows:
        sizes = [0, *(size or 0 for size in (form.shape or ())[1:])]
        wires.append(item.rows or _no_rows(build, form.dtype, sizes))
    return wires


def _no_rows(build: Builder, dtype: DType, sizes: list[int]) -> Wire:
    return build("Expand", build.constant(0, dtype), sizes)
