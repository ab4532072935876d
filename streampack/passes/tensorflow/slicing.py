"""Taking parts of a tensor."""

from streampack.passes.building.builder import INT64, Builder, Operand
from streampack.passes.building.wires import Value, Wire, inverse
from streampack.passes.tensorflow.call import TF_INT32, Call, Result, translates
from streampack.passes.tensorflow.convolutions import keeping_other_sizes
from streampack.passes.tensorflow.reductions import without_axes

# ONNX Runtime takes the very largest number of either type for a special end.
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
    lengths = build.known(sizes) or [None] * x.rank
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
    build, x, steps = call.build, call[0], call.numbers(3, "strides")
    begin, end = build.indexes(call[1]), build.indexes(call[2])

    def marked(mask: str) -> set[int]:
        return {index for index in range(len(steps)) if call.attribute(f"{mask}_mask", 0) >> index & 1}

    ellipsis = min(marked("ellipsis"), default=len(steps))
    new = marked("new_axis") - {ellipsis}
    shrunk, open_start, open_end = marked("shrink_axis") - new - {ellipsis}, marked("begin"), marked("end")

    def axes_of(entries: list[int]) -> dict[int, int]:
        """After an ellipsis they count from the end, so that the rank need not be known."""
        return {entry: place - len(entries) * (entry > ellipsis) for place, entry in enumerate(entries)}

    entries = [index for index in range(len(steps)) if index != ellipsis]
    before = axes_of([index for index in entries if index not in new])
    after = axes_of([index for index in entries if index not in shrunk])
    cuts: list[tuple[Operand, Operand, int, int]] = []
    for index, axis in before.items():
        start, stop, step = build("Gather", begin, [index]), build("Gather", end, [index]), steps[index]
        if index in shrunk:
            cuts.append((start, _unless(build, start, -1, _PAST_THE_END, build("Add", start, 1)), axis, 1))
        elif step != 1 or index not in open_start & open_end:
            first, last = (0, _PAST_THE_END) if step > 0 else (_PAST_THE_END, _BEFORE_THE_START)
            stop = build.wire([last]) if index in open_end else stop
            stop = _unless(build, stop, _LARGEST_INT32, _PAST_THE_END, stop) if step < 0 else stop
            if step < 0 and index not in open_start:
                # Backwards from before the start is nothing, where ONNX would give the first element.
                is_outside = build("Less", build("Add", start, build("Gather", build.shape(x), axis)), 0)
                stop = build("Where", is_outside, 0, stop)
            cuts.append((first if index in open_start else start, stop, axis, step))
    if cuts:
        starts, stops, axes, strides = zip(*cuts, strict=True)
        x = _slice(build, x, build.join(*starts), build.join(*stops), list(axes), strides)
    if dropped := [before[index] for index in sorted(shrunk)]:
        x = without_axes(build("Squeeze", x.wire, [x.axis(axis) for axis in dropped]), x, dropped)
    return build("Unsqueeze", x, [after[index] for index in sorted(new)]) if new else x


@translates("ReverseV2")
def reverse(call: Call) -> Result:
    count = len(axes := call.numbers(1, "axes"))
    return (
        _slice(call.build, call[0], [-1] * count, [_BEFORE_THE_START] * count, axes, [-1] * count)
        if axes
        else call[0]
    )


@translates("Split")
def split_evenly(call: Call) -> Result:
    x, count = call[1], call.attribute("num_split")
    if count == 1:
        return x
    parts = call.build.several(
        "Split", count, x.wire, axis=x.axis(call.numbers(0, "axis")), num_outputs=count
    )
    return [x._replace(wire=part) for part in parts]


@translates("SplitV")
def split(call: Call) -> Result:
    build, x, count = call.build, call[0], call.attribute("num_split")
    axis, sizes = x.axis(call.numbers(2, "axis")), build.indexes(call[1])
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


@translates("Gather GatherV2")
def gather(call: Call) -> Result:
    build, (table, indexes, *_) = call.build, call.inputs
    batch = call.attribute("batch_dims", 0)
    axis = call.numbers(2, "axis") if call.inputs[2:] else batch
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
    return Value(call.build("NonZero", call[0]), (1, 0))


@translates("ListDiff")
def difference(call: Call) -> Result:
    """Old versions spell tensordot with it."""
    items, unwanted = call.numbers(0, "list"), set(call.numbers(1, "list"))
    places = [place for place, item in enumerate(items) if item not in unwanted]
    return call.like([items[place] for place in places]), call.build.constant(
        places, call.dtype("out_idx", TF_INT32)
    )


@translates("InvertPermutation")
def invert(call: Call) -> Result:
    return call.like(inverse(tuple(call.numbers(0, "order"))))


@translates("GatherNd")
def gather_points(call: Call) -> Result:
    return call.build("GatherND", call[0], call.build.cast(call[1], INT64))
