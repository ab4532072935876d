"""Tensor lists, which tf.TensorArray and Keras's recurrent layers use, as tensors with one more axis.

So all elements of a list must have one shape. Others are refused, or fail when the model runs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from streampack.core.dtypes import DType
from streampack.formats.tensorflow.translation.call import Call, filled
from streampack.formats.tensorflow.translation.widening import INT32
from streampack.graph.building.builder import INT64, Builder, Operand
from streampack.graph.building.folding import described
from streampack.graph.building.wires import Sizes, UnsupportedError, Value, Wire

_PAST_THE_END = 2**62


@dataclass(frozen=True, eq=False)
class TensorList:
    dtype: DType
    length: Wire  # an int64 scalar
    # A vector with -1 for each unknown size, or None if even the rank is unknown.
    element_shape: Wire | None
    # Its first elements. The others have not been set, and read as zeros. If it has no row, its other sizes
    # may be wrong: they often cannot be known before an element is.
    rows: Wire | None = None
    # It has a row for each element, and the right sizes.
    is_full: bool = False
    # The element that the op which made this list has set.
    last_written: Wire | None = None


Item = Value | TensorList
# By their position among the inputs or the outputs of an If or a While.
Items = dict[int, Item]
# These take the call of an op, whose list input is passed apart from the others.
_Maker = Callable[[Call], TensorList]
_User = Callable[[Call, TensorList], Wire | TensorList]


def _element_shape(build: Builder, given: Value) -> Wire | None:
    """The scalar -1 stands for an unknown rank."""
    return build.cast(given, INT64) if given.shape else None


def _count(build: Builder, given: Value) -> Wire:
    wire = build.cast(given, INT64)
    return wire if wire.shape == () else build.reshape(wire, build.constant([]))


def _empty(call: Call) -> TensorList:
    build, is_reserved = call.build, call.node.op == "TensorListReserve"
    length = _count(build, call[1]) if is_reserved else build.constant(0)
    return TensorList(call.dtype("element_dtype"), length, _element_shape(build, call[0]))


def _from_tensor(call: Call) -> TensorList:
    build, rows = call.build, call.build.wire(call[0])
    if (element_shape := _element_shape(build, call[1])) and element_shape.shape and element_shape.shape[0]:
        Value(rows).of_rank(1 + element_shape.shape[0])
    if not Value(rows).rank:
        raise UnsupportedError("its input is a scalar")
    length = build("Gather", build.shape(Value(rows)), 0)
    return TensorList(rows.dtype, length, element_shape, rows, is_full=True)


def _all_rows(build: Builder, items: TensorList, sizes: Wire | None) -> Wire:
    """A row for each element. `sizes` are those of an element, for a list in which none has been set."""
    rows, zero = items.rows, build.constant(0, items.dtype)
    if rows and items.is_full:
        return rows
    if rows is None:
        if sizes is None or -1 in (build.known(sizes) or ()):
            raise UnsupportedError("it reads a list before any element is set, and their shape is unknown")
        return filled(build, zero, build.join(items.length, sizes))
    known, count = Value(rows).sizes[1:], build("Gather", build.shape(Value(rows)), [0])
    own = _row_sizes(build, rows, sizes)
    if None in known:
        if sizes and sizes.shape == (len(known),):
            known = _agreed(known, tuple(None if size == -1 else size for size in build.known(sizes) or ()))
        rows = build("Reshape", rows, build.join(count, own), allowzero=1)
    missing = filled(build, zero, build.join(build("Sub", items.length, count), own))
    result = build("Concat", rows, missing, axis=0)
    if not result.is_constant:
        result.shape = (*(build.known(items.length) or [None]), *known)
    return result


def _own_sizes(build: Builder, rows: Wire) -> Wire:
    return build("Gather", build.shape(Value(rows)), list(range(1, Value(rows).rank)))


def _row_sizes(build: Builder, rows: Wire, otherwise: Wire | None) -> Wire:
    """The sizes of a row, or the others if there is no row when the model runs."""
    known, own = Value(rows).sizes[1:], _own_sizes(build, rows)
    if None not in known:
        return own
    if otherwise is None or otherwise.shape != (len(known),):
        otherwise = build.constant([-1] * len(known))  # An empty list then fails, as in TensorFlow.
    return build("Where", build("Equal", build("Gather", build.shape(Value(rows)), [0]), 0), otherwise, own)


def _agreed(first: Sizes, second: Sizes) -> Sizes:
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(len({*pair} - {None}) > 1 for pair in pairs):
        raise UnsupportedError(
            f"the elements of its list have different shapes, {list(first)} and {list(second)}"
        )
    return tuple(other if size is None else size for size, other in pairs)


def _written(build: Builder, items: TensorList, index: Wire, value: Value) -> TensorList:
    element, sizes = build.wire(value), value.sizes
    if element.dtype != items.dtype:
        raise UnsupportedError(f"it puts {described([value])} into a list of {items.dtype.name}")
    if items.rows:
        sizes = _agreed(Value(items.rows).sizes[1:], sizes)
    rows = _all_rows(build, items, build.shape(Value(element)))
    rows = build("ScatterND", rows, build("Unsqueeze", index, [0, 1]), build("Unsqueeze", element, [0]))
    if not rows.is_constant:
        rows.shape = (*(build.known(items.length) or [None]), *sizes)
    return replace(items, rows=rows, is_full=True, last_written=element)


def placed(build: Builder, items: TensorList, indexes: Wire, elements: Wire) -> TensorList:
    """Set the elements at distinct indexes, in a list that is full or has no rows. There may be none."""
    count, sizes = build("Gather", build.shape(Value(elements)), [0]), Value(elements).sizes[1:]
    if rows := items.rows:
        sizes = _agreed(Value(rows).sizes[1:], sizes)
        own = _row_sizes(build, elements, _own_sizes(build, rows))
        elements = build("Reshape", elements, build.join(count, own), allowzero=1)
    else:
        # Without an element the sizes may be wrong, so then the list gets no row.
        length = build("Where", build("Equal", count, 0), 0, items.length)
        own = _own_sizes(build, elements)
        rows = filled(build, build.constant(0, items.dtype), build.join(length, own))
    rows = build("ScatterND", rows, build("Unsqueeze", build.cast(indexes, INT64), [1]), elements)
    rows.shape = (None, *sizes)
    return replace(items, rows=rows)


def _set_item(call: Call, items: TensorList) -> TensorList:
    build, index = call.build, _count(call.build, call[0])
    if call.attribute("resize_if_index_out_of_bounds", False):
        items = replace(items, length=build("Max", items.length, build("Add", index, 1)), is_full=False)
    return _written(build, items, index, call[1])


def _push_back(call: Call, items: TensorList) -> TensorList:
    longer = replace(items, length=call.build("Add", items.length, 1), is_full=False)
    return _written(call.build, longer, items.length, call[0])


def _rows(build: Builder, items: TensorList, start: Operand, stop: Operand) -> Wire | None:
    """Those between the two indexes that the list has."""
    if items.rows is None:
        return None
    rows = build("Slice", items.rows, build.indexes(start), build.indexes(stop), [0])
    if not rows.is_constant:
        rows.shape = (None, *Value(items.rows).sizes[1:])
    return rows


def _resize(call: Call, items: TensorList) -> TensorList:
    length = _count(call.build, call[0])
    return replace(items, length=length, rows=_rows(call.build, items, 0, length), is_full=False)


def _sizes(call: Call, items: TensorList, asked: Value) -> Wire | None:
    """What the list and the op that reads it know together of an element's shape."""
    build, dtype = call.build, call.dtype("element_dtype")
    if dtype != items.dtype:
        raise UnsupportedError(f"it reads {dtype.name} from a list of {items.dtype.name}")
    first, second = items.element_shape, _element_shape(build, asked)
    return build("Max", first, second) if first and second and first.shape != (0,) else first or second


def _stack(call: Call, items: TensorList) -> Wire:
    return _all_rows(call.build, items, _sizes(call, items, call[-1]))


def _gather(call: Call, items: TensorList) -> Wire:
    return call.build("Gather", _stack(call, items), call.build.cast(call[0], INT64), axis=0)


def _get_item(call: Call, items: TensorList) -> Wire:
    """Only this element is filled in, or a loop that reads a list would copy all of it in each turn."""
    if items.is_full:
        return _gather(call, items)
    build, index = call.build, _count(call.build, call[0])
    one = replace(items, length=build.constant(1), rows=_rows(build, items, index, build("Add", index, 1)))
    sizes = _sizes(call, items, call[-1])
    sizes = _row_sizes(build, items.rows, sizes) if items.rows else sizes
    # An index outside the list makes the Gather fail, as TensorFlow does.
    is_outside = build("Or", build("Less", index, 0), build("GreaterOrEqual", index, items.length))
    return build("Gather", _all_rows(build, one, sizes), build.cast(is_outside, INT64), axis=0)


def _concatenate(call: Call, items: TensorList) -> Wire:
    build, sizes = call.build, _sizes(call, items, call[0])
    if sizes:  # An empty list needs no first size of its elements.
        first, others = build("Slice", sizes, [0], [1]), build("Slice", sizes, [1], [_PAST_THE_END])
        sizes = build.join(build("Where", build("Equal", items.length, 0), 0, first), others)
    rows = Value(_all_rows(build, items, sizes))
    if rows.rank < 2:
        raise UnsupportedError("the elements of its list are scalars")
    shape = build.shape(rows)
    count = build("Mul", build("Gather", shape, 0), build("Gather", shape, 1))
    return build.reshape(rows, build.join(count, build("Slice", shape, [2], [_PAST_THE_END])))


MAKERS: dict[str, _Maker] = {
    "EmptyTensorList": _empty,
    "TensorListFromTensor": _from_tensor,
    "TensorListReserve": _empty,
}
USERS: dict[str, _User] = {
    "TensorListConcatV2": _concatenate,
    "TensorListGather": _gather,
    "TensorListGetItem": _get_item,
    "TensorListLength": lambda call, items: call.build.cast(items.length, INT32),
    "TensorListPushBack": _push_back,
    "TensorListResize": _resize,
    "TensorListSetItem": _set_item,
    "TensorListStack": _stack,
}
