"""Resizing, and moving pixels between space, depth and the batch."""

import numpy as np

from streampack.core.dtypes import F32
from streampack.formats.tensorflow.translation.call import Call, Result, padded, pending, translates
from streampack.formats.tensorflow.translation.convolutions import cropped, dilated_convolution
from streampack.formats.tensorflow.translation.widening import is_for_onnxruntime, is_integer
from streampack.formats.tensorflow.translation.windows import to_channels_first
from streampack.graph.building.builder import INT64, Builder
from streampack.graph.building.wires import Array, UnsupportedError, Value, Wire

# TensorFlow's cubic weights come from a table of this many steps.
_CUBIC_STEPS = 1024


def _mode(call: Call) -> str:
    if call.attribute("align_corners", False):
        return "align_corners"
    return "half_pixel" if call.attribute("half_pixel_centers", False) else "asymmetric"


def _new_sizes(call: Call) -> Wire:
    sizes = call.build.indexes(call[1])
    if sizes.array is not None and (sizes.shape != (2,) or sizes.array.min() < 1):
        raise UnsupportedError(f"its size {sizes.array.tolist()} is not a positive height and width")
    return sizes


def _resize(build: Builder, x: Wire, sizes: Wire, **attributes: str) -> Wire:
    result = build(
        "Resize",
        x,
        None,
        None,
        build.join(build("Gather", build.shape(Value(x)), [0, 1]), build("Gather", sizes, [0, 1])),
        **attributes,
    )
    if not result.is_constant:
        result.shape = (*Value(x).sizes[:2], *(build.known(sizes) or (None, None)))
    return result


@translates("ResizeBilinear")
def resize_linear(call: Call) -> Result:
    build, (x, order, _) = call.build, to_channels_first(call, call[0], 4)
    resized = _resize(
        build,
        build.cast(x, F32),
        _new_sizes(call),
        mode="linear",
        coordinate_transformation_mode=_mode(call),
    )
    return pending(resized, order)


def _positions(build: Builder, mode: str, old: Wire, new: Wire) -> Wire:
    """Where each new pixel lies among the old ones, with TensorFlow's own rounding."""
    one = build.constant(mode == "align_corners")
    spans = [
        build.cast(span, F32) for span in (build("Sub", old, one), build("Max", build("Sub", new, one), 1))
    ]
    pixels = build.cast(build("Range", 0, new, 1), F32)
    if mode == "half_pixel":
        pixels = build("Add", pixels, build.constant(0.5, F32))
    return build("Mul", pixels, build("Div", *spans))


@translates("ResizeNearestNeighbor")
def resize_nearest(call: Call) -> Result:
    build, (x, order, _), mode, sizes = (
        call.build,
        to_channels_first(call, call[0], 4),
        _mode(call),
        _new_sizes(call),
    )
    picks, repeats_pixels = [], x.dtype == F32
    for axis in (2, 3):
        old, new = build("Gather", build.shape(Value(x)), axis), build("Gather", sizes, axis - 2)
        positions = _positions(build, mode, old, new)
        if mode == "align_corners":
            positions = build("Add", positions, build.constant(0.5, F32))
        picks.append(build("Min", build.cast(build("Floor", positions), INT64), build("Sub", old, 1)))
        found = picks[-1].array
        repeats_pixels &= (
            old.array is not None
            and found is not None
            and np.array_equal(found, np.arange(int(old.array)).repeat(len(found) // old.array))
        )
    if repeats_pixels:
        return pending(
            _resize(build, x, sizes, coordinate_transformation_mode="asymmetric", nearest_mode="floor"), order
        )
    # A runtime's Resize rounds differently, and so would now and then take a neighbour.
    return pending(build("Gather", build("Gather", x, picks[0], axis=2), picks[1], axis=3), order)


@translates("ResizeBicubic")
def resize_cubic(call: Call) -> Result:
    build, (x, order, _), mode = call.build, to_channels_first(call, call[0], 4), _mode(call)
    x, sizes, is_centred = build.cast(x, F32), _new_sizes(call), mode == "half_pixel"
    for axis in (2, 3):
        old, new = build("Gather", build.shape(Value(x)), axis), build("Gather", sizes, axis - 2)
        positions = _positions(build, mode, old, new)
        if old.array is not None and positions.array is not None:
            places, weights = _cubic_taps(positions.array, int(old.array), is_centred=is_centred)
            pixels, factors = (
                build.constant(places),
                build.constant(weights[..., None] if axis == 2 else weights, F32),
            )
        else:
            pixels, factors = _computed_taps(build, positions, old, is_centred=is_centred)
            factors = build("Unsqueeze", factors, [2]) if axis == 2 else factors
        taps = build("Gather", x, pixels, axis=axis)
        x = build("ReduceSum", build("Mul", taps, factors), [axis + 1], keepdims=0)
    return pending(x, order)


def _cubic_weights(steps: Array, *, is_centred: bool) -> Array:
    """The weights of the four pixels around each position, which is `steps` table steps past the second."""
    distances = np.abs(steps[:, None] / _CUBIC_STEPS - np.arange(-1, 3))
    slope = -0.5 if is_centred else -0.75
    near = ((slope + 2) * distances - slope - 3) * distances**2 + 1
    return np.asarray(np.where(distances <= 1, near, slope * (distances - 1) * (distances - 2) ** 2))


def _cubic_taps(positions: Array, old: int, *, is_centred: bool) -> tuple[Array, Array]:
    """For each new pixel, four old ones and their weights."""
    positions = positions - np.float32(0.5 * is_centred)
    below = np.floor(positions)
    pixels = below.astype(int)[:, None] + np.arange(-1, 3)
    weights = _cubic_weights(np.rint((positions - below) * _CUBIC_STEPS), is_centred=is_centred)
    if is_centred:
        weights = weights * ((pixels >= 0) & (pixels < old))
        weights /= weights.sum(axis=1, keepdims=True)
    return pixels.clip(0, old - 1), weights


def _computed_taps(build: Builder, positions: Wire, old: Wire, *, is_centred: bool) -> tuple[Wire, Wire]:
    """`_cubic_taps` as ONNX ops, for sizes that are only known when the model runs."""
    if is_centred:
        positions = build("Sub", positions, build.constant(0.5, F32))
    below = build("Floor", positions)
    steps = build("Round", build("Mul", build("Sub", positions, below), build.constant(_CUBIC_STEPS, F32)))
    table = build.constant(_cubic_weights(np.arange(_CUBIC_STEPS + 1), is_centred=is_centred), F32)
    weights = build("Gather", table, build.cast(steps, INT64))
    pixels = build("Add", build("Unsqueeze", build.cast(below, INT64), [1]), [-1, 0, 1, 2])
    inside = build("Min", build("Max", pixels, 0), build("Sub", old, 1))
    if is_centred:
        weights = build("Mul", weights, build.cast(build("Equal", inside, pixels), F32))
        weights = build("Div", weights, build("ReduceSum", weights, [1]))
    return inside, weights


@translates("DepthToSpace SpaceToDepth")
def shuffle_depth(call: Call) -> Result:
    build, (x, order, known), block = (
        call.build,
        to_channels_first(call, call[0], 4),
        call.attribute("block_size"),
    )
    is_to_space = call.node.op == "DepthToSpace"
    divisors = (block * block, 1, 1) if is_to_space else (1, block, block)
    if any((size or 0) % divisor for size, divisor in zip(known[1:], divisors, strict=True)):
        raise UnsupportedError(f"its input does not divide into blocks of {block}")
    lacks_kernel = x.dtype.name == "bool" or (is_integer(x.dtype) and x.dtype.bits > 8)
    if not (lacks_kernel and is_for_onnxruntime(build)):
        return pending(build(call.node.op, x, blocksize=block), order)
    batch, *sizes = _sizes(build, x)
    depth, height, width = (
        build("Div", size, divisor) for size, divisor in zip(sizes, divisors, strict=True)
    )
    if is_to_space:
        moved = build.wire(
            build.reshape(x, build.join(batch, block, block, depth, height, width)), (0, 3, 4, 1, 5, 2)
        )
        sizes = [depth, build("Mul", height, block), build("Mul", width, block)]
    else:
        moved = build.wire(
            build.reshape(x, build.join(batch, depth, height, block, width, block)), (0, 3, 5, 1, 2, 4)
        )
        sizes = [build("Mul", depth, block * block), height, width]
    return pending(build.reshape(moved, build.join(batch, *sizes)), order)


def _blocks(call: Call) -> tuple[list[int], Wire, list[int]]:
    """The block's sizes, the paddings or crops in ONNX's order, and the axes that they apply to."""
    blocks = (
        call.numbers(1, "block shape") if call.node.op.endswith("ND") else [call.attribute("block_size")] * 2
    )
    margins = call.build.indexes(call.build.wire(call[-1], (1, 0)))
    if min(blocks, default=1) < 1 or (margins.array is not None and (margins.array < 0).any()):
        raise UnsupportedError("a size of its block is not positive, or a margin is negative")
    return blocks, margins, list(range(1, len(blocks) + 1))


def _sizes(build: Builder, x: Wire) -> list[Wire]:
    shape = build.shape(Value(x))
    return [build("Gather", shape, [axis]) for axis in range(Value(x).rank)]


@translates("SpaceToBatch SpaceToBatchND")
def space_to_batch(call: Call) -> Result:
    build, (blocks, pads, axes) = call.build, _blocks(call)
    x = build.wire(call[0].of_rank(4) if len(blocks) == 2 else call[0])
    x = padded(build, x, pads, 1, len(axes))
    batch, *sizes = _sizes(build, x)
    coarse, rest = (
        [build("Div", size, block) for size, block in zip(sizes, blocks, strict=False)],
        sizes[len(blocks) :],
    )
    split = build.reshape(
        x, build.join(batch, *(part for pair in zip(coarse, blocks, strict=True) for part in pair), *rest)
    )
    order = (*(2 * axis for axis in axes), 0, *(2 * axis - 1 for axis in axes))
    moved = build.wire(split, (*order, *range(len(order), len(order) + len(rest))))
    return build.reshape(moved, build.join(build("Mul", batch, int(np.prod(blocks))), *coarse, *rest))


@translates("BatchToSpace BatchToSpaceND")
def batch_to_space(call: Call) -> Result:
    if call.node.op.endswith("ND") and (dilated := dilated_convolution(call)):
        return dilated
    build, (blocks, crops, axes), x = call.build, _blocks(call), call.build.wire(call[0])
    batch, *sizes = _sizes(build, x)
    batch, count = build("Div", batch, int(np.prod(blocks))), len(blocks)
    split = build.reshape(x, build.join(blocks, batch, *sizes))
    order = (count, *(old for axis in axes for old in (count + axis, axis - 1)))
    moved = build.wire(split, (*order, *range(len(order), count + 1 + len(sizes))))
    fine = [build("Mul", size, block) for size, block in zip(sizes, blocks, strict=False)]
    return cropped(build, build.reshape(moved, build.join(batch, *fine, *sizes[count:])), crops, axes)
