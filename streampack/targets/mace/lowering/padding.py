"""Padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streampack.passes.building.wires import UnsupportedError
from streampack.targets.lowering.net import Edge, Placed, shape_of
from streampack.targets.mace.lowering.net import Net, Node, lowers

_PAD_TYPES = {"constant": 0, "reflect": 1}


def padded(net: Net, x: Edge, pairs: Sequence[tuple[int, int]], **arguments: Any) -> Edge:
    if net.runtime == "gpu" and any((*pairs[0], *pairs[3])):
        raise UnsupportedError("the gpu only pads the height and the width")
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    return net.neutral_op("Pad", [x], shape, paddings=[pad for pair in pairs for pad in pair], **arguments)


@lowers("Pad")
def pad(node: Node) -> Placed:
    net, x, mode, pads = (
        node.net,
        node.net.placed(node.x),
        node.attribute("mode", "constant"),
        node.setting("pads", 1),
    )
    if mode not in _PAD_TYPES or node.rank > 4 or min(pads) < 0:
        raise UnsupportedError("MACE only adds a constant or a reflection, to up to four axes")
    axes = enumerate(node.setting("axes", 3, range(node.rank)))
    margins = {x.axis(axis): (pads[index], pads[len(pads) // 2 + index]) for index, axis in axes}
    # The gpu only pads the two middle axes, so fewer than four are put there.
    start = {1: 1, 2: 1, 3: 0 if any(margins.get(2, ())) else 1, 4: 0}[node.rank]
    pairs = [margins.get(axis - start, (0, 0)) for axis in range(4)]
    edge, value = (
        net.edge(node.x, x.order, ((1,) * start + x.shape + (1, 1))[:4]),
        float(np.ravel(node.setting("value", 2, 0))[0]),
    )
    edge = padded(net, edge, pairs, pad_type=_PAD_TYPES[mode], constant_value=value) if any(pads) else edge
    return Placed(edge, shape_of(node.result, x.order), x.order)
