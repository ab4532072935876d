"""Taking parts of a tensor."""

import numpy as np

from streampack.formats.tensorflow.translation.call import (
    TF_INT32,
    Call,
    Result,
    distinct_axes,
    filled,
    keeping_other_sizes,
    translates,
)
from streampack.formats.tensorflow.translation.reductions import without_axes
from streampack.formats.tensorflow.translation.widening import BOOL, INT32
from streampack.graph.building.builder import INT64, Builder, Operand
from streampack.graph.building.wires import Sizes, UnsupportedError, Value, Wire

# ONNX Runtime gives the largest int32 and int64 a special meaning as a Slice's end, so 2**62 is used instead.
_LARGEST_INT32 = 2**31 - 1
_PAST_THE_END, _BEFORE_THE_START = 2**62, -(2**62)


def _slice(
    build: Builder, x: Value, starts: Operand, ends: Operand, axes: list[int], steps: Operand = None
) -> Value:
    axes = [x.axis(axis) for axis in axes]
    return x._replace(
        wire=keeping_other_sizes(build("Slice", x.wire, starts, ends, axes, steps), x.wire, axes)
    )


def _unless(build: Builder, number: Wire, special: int, instead: int, otherwise: Wire) -> Wire:
    return build("Where", build("Equal", number, special), instead, otherwise)


@translates("Slice")
def plain_slice(call: Call) -> Result:
    build, x = call.build, call[0]
    starts, sizes = build.indexes(call[1]), build.indexes(call[2])
    if (lengths := build.known(sizes)) is None:
        lengths = [None] * x.rank
    for start, length, size in zip(build.known(starts) or (), lengths, x.shape or (), strict=False):
        end = (start or 0) + max(length or 0, 0)
        if (start or 0) < 0 or (length or 0) < -1 or (size is not None and end > size):
            raise UnsupportedError(f"it takes elements outside its input of {list(x.sizes)}")
    whole = [
        start == 0 and size == -1 for start, size in zip(build.known(starts) or lengths, lengths, strict=True)
    ]
    if not (axes := [axis for axis, is_whole in enumerate(whole) if not is_whole]):
        return x
    starts, sizes = build("Gather", starts, axes), build("Gather", sizes, axes)
    result = _slice(
        build, x, starts, _unless(build, sizes, -1, _PAST_THE_END, build("Add", starts, sizes)), axes
    )
    if result.wire.shape is not None and not result.wire.is_constant:
        known = {x.axis(axis): length for axis, length in enumerate(lengths) if length not in (None, -1)}
        result.wire.shape = tuple(known.get(axis, size) for axis, size in enumerate(result.wire.shape))
    return result


@translates("StridedSlice")
def strided_slice(call: Call) -> Result:
    build, x = call.build, call[0]
    begin, end, strides = map(build.indexes, call.inputs[1:])
    if (steps := build.known(strides)) is None:
        raise UnsupportedError("the count of its strides is unknown; fix it with --input-node")
    if 0 in steps:
        raise UnsupportedError("one of its strides is 0")

    def marked(mask: str) -> set[int]:
        return {index for index in range(len(steps)) if call.attribute(f"{mask}_mask", 0) >> index & 1}

    ellipsis = min(marked("ellipsis"), default=len(steps))
    new = marked("new_axis") - {ellipsis}
    shrunk, open_start, open_end = marked("shrink_axis") - new - {ellipsis}, marked("begin"), marked("end")

    def axes_of(entries: list[int]) -> dict[int, int]:
        """Each entry's axis.

        After an ellipsis, axes count from the end so that the rank need not be known.
        """
        return {entry: place - len(entries) * (entry > ellipsis) for place, entry in enumerate(entries)}

    entries = [index for index in range(len(steps)) if index != ellipsis]
    before = axes_of([index for index in entries if index not in new])
    after = axes_of([index for index in entries if index not in shrunk])
    cuts: list[tuple[Operand, Operand, int, Operand]] = []
    for index, axis in before.items():
        start, stop, step = build("Gather", begin, [index]), build("Gather", end, [index]), steps[index]
        if index in shrunk:
            cuts.append((start, _unless(build, start, -1, _PAST_THE_END, build("Add", start, 1)), axis, 1))
        elif step != 1 or index not in open_start & open_end:
            given = None if index in open_start else start, None if index in open_end else stop
            forward = given[0] or 0, given[1] or _PAST_THE_END
            if step is None:
                stride = build("Gather", strides, [index])
                pairs = zip(forward, _backward(build, x, axis, *given), strict=True)
                start, stop = (build("Where", build("Greater", stride, 0), *pair) for pair in pairs)
                cuts.append((start, stop, axis, stride))
            else:
                cuts.append((*(forward if step > 0 else _backward(build, x, axis, *given)), axis, step))
    if cuts:
        starts, stops, axes, paces = zip(*cuts, strict=True)
        x = _slice(build, x, build.join(*starts), build.join(*stops), list(axes), build.join(*paces))
    if dropped := [before[index] for index in sorted(shrunk)]:
        x = without_axes(build("Squeeze", x.wire, [x.axis(axis) for axis in dropped]), x, dropped)
    return build("Unsqueeze", x, [after[index] for index in sorted(new)]) if new else x


def _backward(
    build: Builder, x: Value, axis: int, start: Wire | None, stop: Wire | None
) -> tuple[Operand, Operand]:
    """ONNX's start and end for a negative stride. None stands for an open one."""
    end: Operand = _BEFORE_THE_START
    if stop:
        end = _unless(build, stop, _LARGEST_INT32, _PAST_THE_END, build("Min", stop, _PAST_THE_END))
    if not start:
        return _PAST_THE_END, end
    # A backward slice that begins before the start is empty, but ONNX would give the first element.
    is_outside = build("Less", start, build("Neg", build("Gather", build.shape(x), axis)))
    return start, build("Where", is_outside, 0, end)


@translates("ReverseV2")
def reverse(call: Call) -> Result:
    build, given = call.build, call.build.indexes(call[1])
    if given.shape == (0,) or call[0].shape == ():
        return call[0]
    if given.array is None:
        x, steps = build.wire(call[0]), filled(build, build.constant(-1), build.shape(Value(given)))
        result = build("Slice", x, steps, build("Mul", steps, -_BEFORE_THE_START), given, steps)
        result.shape = x.shape
        return result
    count = len(axes := distinct_axes(given.array.tolist(), call[0]))
    if count < len(given.array):
        raise UnsupportedError("it names an axis twice")
    return _slice(build, call[0], [-1] * count, [_BEFORE_THE_START] * count, axes, [-1] * count)


@translates("Split")
def split_evenly(call: Call) -> Result:
    x, count = call[1], call.attribute("num_split")
    if count == 1:
        return x
    axis = call.axis(0, x)
    if x.shape and (x.shape[axis] or 0) % count:
        raise UnsupportedError(f"its axis of {x.shape[axis]} does not split into {count} equal parts")
    parts = call.build.several("Split", count, x.wire, axis=x.axis(axis), num_outputs=count)
    return [x._replace(wire=part) for part in parts]


@translates("SplitV")
def split(call: Call) -> Result:
    build, x, count = call.build, call[0], call.attribute("num_split")
    axis, sizes = x.axis(call.axis(2, x)), build.indexes(call[1])
    if sizes.array is None or -1 in sizes.array:
        rest = build("Sub", build("Gather", build.shape(Value(x.wire)), axis), build("ReduceSum", sizes))
        sizes = build("Where", build("Equal", sizes, -1), build("Sub", rest, 1), sizes)
    parts = build.several("Split", count, x.wire, sizes, axis=axis)
    return [x._replace(wire=keeping_other_sizes(part, x.wire, [axis])) for part in parts]


@translates("Unpack")
def unstack(call: Call) -> Result:
    build, x, count, axis = call.build, call[0], call.attribute("num"), call.attribute("axis", 0)
    parts = (
        build.several("Split", count, x.wire, axis=x.axis(axis), num_outputs=count) if count > 1 else [x.wire]
    )
    return [without_axes(build("Squeeze", part, [x.axis(axis)]), x, [axis]) for part in parts]


def _check_indexes(indexes: Value, sizes: Sizes) -> None:
    """Refuse constant indexes that are out of range. ONNX would count a negative one from the end."""
    if (known := indexes.wire.array) is not None:
        limits = np.array([np.inf if size is None else size for size in sizes])
        if ((known < 0) | (known >= limits)).any():
            raise UnsupportedError("one of its indexes is negative, or past the end of its input")


@translates("Gather GatherV2 ResourceGather")
def gather(call: Call) -> Result:
    build, (table, indexes, *_) = call.build, call.inputs
    batch = call.attribute("batch_dims", 0)
    if batch < 0 and not call.inputs[2:]:
        batch += indexes.rank
    axis = call.axis(2, table) if call.inputs[2:] else batch
    if 0 not in (table.shape or ()):
        _check_indexes(indexes, (table.shape[axis] if table.shape else None,))
    if not batch:
        return build("Gather", table, build.cast(indexes, INT64), axis=axis)
    batch, axis = batch % indexes.rank if batch < 0 else batch, range(table.rank)[axis]
    # GatherND indexes the axis that follows the batch, so the ones between wait behind it.
    skipped, picked = range(batch, axis), indexes.rank - batch
    moved = build.wire(table, (*range(batch), axis, *skipped, *range(axis + 1, table.rank)))
    result = build("GatherND", moved, build("Unsqueeze", build.cast(indexes, INT64), [-1]), batch_dims=batch)
    rest = range(axis + picked, table.rank - 1 + picked)
    return build.wire(
        result, (*range(batch), *(picked + old for old in skipped), *range(batch, batch + picked), *rest)
    )


@translates("Where")
def true_places(call: Call) -> Result:
    build, x = call.build, call[0]
    # ONNX Runtime's NonZero takes only these types.
    is_taken = x.dtype.name in ("float32", "uint8", "int32", "int64")
    return Value(build("NonZero", x if is_taken else build.cast(x, BOOL)), (1, 0))


@translates("ListDiff")
def difference(call: Call) -> Result:
    """Old versions of TensorFlow use ListDiff in tensordot."""
    build, (items, unwanted), dtype = call.build, call.inputs, call.dtype("out_idx", TF_INT32)
    if items.wire.array is not None and unwanted.wire.array is not None:
        places = build.constant(np.flatnonzero(~np.isin(items.wire.array, unwanted.wire.array)))
        return call.like(items.wire.array[places.array]), build.cast(places, dtype)
    matches = build.cast(build("Equal", build("Unsqueeze", items.of_rank(1), [1]), unwanted), INT32)
    is_kept = build("Less", build("ReduceSum", matches, [1], keepdims=0), build.constant(1, INT32))
    places = build("Squeeze", build("NonZero", is_kept), [0])
    return build("Gather", items, places), build.cast(places, dtype)


@translates("InvertPermutation")
def invert(call: Call) -> Result:
    build, order = call.build, call[0].of_rank(1)
    if (known := order.wire.array) is not None:
        if sorted(known.tolist()) != list(range(len(known))):
            raise UnsupportedError("its input is no permutation")
        return call.like(np.argsort(known))
    places = build("Range", 0, build("Gather", build.shape(order), 0), 1)
    return build("ScatterElements", order, order, build.cast(places, order.dtype))


@translates("GatherNd ResourceGatherNd")
def gather_points(call: Call) -> Result:
    build, (table, indexes) = call.build, call.inputs
    if indexes.shape and indexes.shape[-1] == 0:
        # An index without numbers takes the whole table, which ONNX does not allow.
        counts = build("Slice", build.shape(indexes), [0], [-1])
        return filled(build, table, build.join(counts, build.shape(table)))
    if indexes.wire.array is not None:
        depth = indexes.wire.array.shape[-1]
        _check_indexes(indexes, (table.shape or (None,) * depth)[:depth])
    return build("GatherND", table, build.cast(indexes, INT64))
