"""The ops with which TensorFlow's layout optimizer adapts sizes and axes to another order of axes."""

from streampack.formats.tensorflow.translation.call import Call, Result, translates
from streampack.graph.building.wires import UnsupportedError


def _formats(call: Call) -> tuple[str, str]:
    old, new = call.attribute("src_format", "NHWC"), call.attribute("dst_format", "NCHW")
    if len(old) not in (4, 5) or sorted(new) != sorted(set(old)) or len(new) != len(old):
        raise UnsupportedError(f"its formats {old!r} and {new!r} are not two orders of four or five axes")
    return old, new


@translates("DataFormatVecPermute")
def permute_sizes(call: Call) -> Result:
    """Reorder a vector that has a number, or a pair, for every axis or only for the spatial ones."""
    build, x, (old, new) = call.build, call[0], _formats(call)
    whole = [old.index(letter) for letter in new]
    spatial = [letter for letter in old if letter in ("HW" if len(old) == 4 else "DHW")]
    part = [spatial.index(letter) for letter in new if letter in spatial]
    orders = {len(old): whole} | ({len(part): part} if len(part) == len(old) - 2 else {})
    if x.shape is None or x.shape[:1] == (None,):
        # The order for the spatial axes follows that for all, and the input's length selects one of them.
        length = build("Gather", build.shape(x), [0])
        start = build("Where", build("Equal", length, len(whole)), 0, len(whole))
        return build("Gather", x, build("Slice", whole + part, start, build("Add", start, length)))
    if x.rank not in (1, 2) or x.shape[0] not in orders:
        raise UnsupportedError(f"its input has no entry for each axis of {old!r}, nor for each spatial one")
    return build("Gather", x, orders[x.shape[0] or 0])


@translates("DataFormatDimMap")
def map_axes(call: Call) -> Result:
    build, (old, new) = call.build, _formats(call)
    rank = call.like(len(old))
    # TensorFlow takes the last axis for any that is still negative.
    axes = build("Max", build("Mod", build("Add", call[0], rank), rank, fmod=1), call.like(-1))
    return build("Gather", call.like([new.index(letter) for letter in old]), axes)
