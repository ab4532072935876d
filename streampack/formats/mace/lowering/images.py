"""Resizing, and moving pixels between space and depth."""

import numpy as np

from streampack.formats.mace.lowering.net import Node, lowers
from streampack.graph.building.wires import inverse
from streampack.graph.lowering.moving import gathered
from streampack.graph.lowering.net import CHANNELS_LAST, Placed, plain, shape_of
from streampack.graph.lowering.resizing import resizing_of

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
    # `parts` splits the channels of the smaller image, and `moves` takes its six axes to the larger one's.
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


@lowers("Resize Upsample")
def resize(node: Node) -> Placed:
    net, resizing = node.net, resizing_of(node)
    order, mode, rounding = resizing
    x, shape = net.edge(node.x, order), shape_of(node.result, order)
    if not rounding:
        arguments = {
            "align_corners": mode == "align_corners" and max(shape[1:3]) > 1,
            "coordinate_transformation_mode": _LINEAR_MODES[mode],
        }
        return plain(net.image_op("ResizeBilinear", [x], shape, size=shape[1:3], **arguments), order)
    picks = [resizing.positions(x.shape[axis], shape[axis]) for axis in (1, 2)]
    own = [
        (np.arange(shape[axis], dtype=np.float32) * np.float32(x.shape[axis] / shape[axis])).astype(int)
        for axis in (1, 2)
    ]
    if all(map(np.array_equal, picks, own)) and not (net.quantizes and net.runtime == "cpu"):
        return plain(
            net.image_op("ResizeNearestNeighbor", [x], shape, size=shape[1:3], align_corners=0), order
        )
    return plain(gathered(net, x, [range(shape[0]), *(numbers.tolist() for numbers in picks)]), order)
