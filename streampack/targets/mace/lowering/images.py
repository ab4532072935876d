"""Resizing, and moving pixels between space and depth."""

import numpy as np

from streampack.passes.building.wires import Array, UnsupportedError, inverse
from streampack.targets.mace.lowering.arrays import INT32, picked
from streampack.targets.mace.lowering.net import CHANNELS_LAST, Node, Placed, lowers, plain, shape_of

_LINEAR_MODES = {"asymmetric": 0, "align_corners": 0, "half_pixel": 1, "pytorch_half_pixel": 2}


@lowers("DepthToSpace SpaceToDepth")
def shuffle_depth(node: Node) -> Placed:
    net, mode, size = node.net, node.attribute("mode", "DCR"), node.attribute("blocksize")
    x, shape, spreads = (
        net.edge(node.x, CHANNELS_LAST),
        shape_of(node.result, CHANNELS_LAST),
        node.op == "DepthToSpace",
    )
    batch, height, width, _ = x.shape if spreads else shape
    few = min(x.shape[3], shape[3])
    has_kernel = mode == "DCR" or (spreads and not net.quantizes)
    if net.runtime == "gpu":
        has_kernel &= (few < 4 or few % 4 == 0) and (mode == "DCR" or size == 2)
    if has_kernel:
        arguments = {"block_size": size, **({} if mode == "DCR" else {"mode": mode})}
        return plain(net.image_op(node.op, [x], shape, **arguments), CHANNELS_LAST)
    # The small image's axes, and where they stand in the large one.
    parts, moves = (
        ((size, size, few), (0, 1, 3, 2, 4, 5)) if mode == "DCR" else ((few, size, size), (0, 1, 4, 2, 5, 3))
    )
    sizes = (batch, height, width, *parts)
    moved = (
        net.transposed(x, sizes, moves)
        if spreads
        else net.transposed(x, tuple(sizes[axis] for axis in moves), inverse(moves))
    )
    return Placed(moved, shape, CHANNELS_LAST)


def _nearest(old: int, new: int, mode: str, rounding: str) -> Array:
    pixels, scale = np.arange(new, dtype=np.float32), np.float32(new / old)
    positions = {
        "asymmetric": pixels / scale,
        "align_corners": pixels * (old - 1) / max(new - 1, 1),
        "half_pixel": (pixels + 0.5) / scale - 0.5,
        "pytorch_half_pixel": ((pixels + 0.5) / scale - 0.5) * (new > 1),
    }[mode]
    rounded = {
        "floor": np.floor(positions),
        "ceil": np.ceil(positions),
        "round_prefer_floor": np.ceil(positions - 0.5),
        "round_prefer_ceil": np.floor(positions + 0.5),
    }[rounding]
    return np.asarray(rounded.clip(0, old - 1), np.int32)


@lowers("Resize Upsample")
def resize(node: Node) -> Placed:
    net, is_old = node.net, node.op == "Upsample" or node.step.opset < 11
    old, new, method = shape_of(node.x), shape_of(node.result), node.attribute("mode", "nearest")
    mode = "asymmetric" if is_old else node.attribute("coordinate_transformation_mode", "half_pixel")
    scales, axes = node.setting("scales", 1 if is_old else 2), node.attribute("axes", range(node.rank))
    changed = {axis for axis in range(node.rank) if old[axis] != new[axis]}
    order = CHANNELS_LAST if changed <= {2, 3} else (0, 1, 2, 3)
    # Otherwise the coordinates follow the scale, and not the sizes.
    is_exact = all(
        np.isclose(old[axis] * scale, new[axis], 1e-6)
        for axis, scale in zip(axes, scales or (), strict=False)
    )
    if node.rank != 4 or not changed <= set(order[1:3]) or not is_exact:
        raise UnsupportedError("MACE only resizes an image's height and width, and to whole sizes")
    if (
        method == "cubic"
        or mode not in _LINEAR_MODES
        or node.attribute("antialias")
        or node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        raise UnsupportedError("MACE lacks its mode")
    x, shape = net.edge(node.x, order), shape_of(node.result, order)
    if method != "nearest":
        arguments = {
            "align_corners": mode == "align_corners",
            "coordinate_transformation_mode": _LINEAR_MODES[mode],
        }
        if mode == "align_corners" and 1 in shape[1:3]:
            arguments["align_corners"] = max(shape[1:3]) > 1
        return plain(net.image_op("ResizeBilinear", [x], shape, size=shape[1:3], **arguments), order)
    if is_old and any(map(int.__gt__, old, new)):
        raise UnsupportedError("before opset 11, runtimes disagree on how it shrinks")
    rounding = "floor" if is_old else node.attribute("nearest_mode", "round_prefer_floor")
    picks = [_nearest(x.shape[axis], shape[axis], mode, rounding) for axis in (1, 2)]
    own = [
        (np.arange(shape[axis], dtype=np.float32) * np.float32(x.shape[axis] / shape[axis])).astype(int)
        for axis in (1, 2)
    ]
    if all(map(np.array_equal, picks, own)) and not (net.quantizes and net.runtime == "cpu"):
        return plain(
            net.image_op("ResizeNearestNeighbor", [x], shape, size=shape[1:3], align_corners=0), order
        )
    for axis, numbers in enumerate(picks, 1):
        x = picked(net, x, net.numbers("pixels", numbers, INT32), axis)
    return plain(x, order)
