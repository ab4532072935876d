"""Padding."""

from collections.abc import Sequence
from typing import Any

from streampack.formats.mace.lowering.net import Net, Node, lowers
from streampack.graph.building.wires import UnsupportedError
from streampack.graph.lowering.moving import padding_of
from streampack.graph.lowering.net import Edge, Placed, shape_of

_PAD_TYPES = {"constant": 0, "reflect": 1}


def padded(net: Net, x: Edge, pairs: Sequence[tuple[int, int]], **arguments: Any) -> Edge:
    if net.runtime == "gpu" and any((*pairs[0], *pairs[3])):
        raise UnsupportedError("the gpu only pads the height and the width")
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    return net.neutral_op("Pad", [x], shape, paddings=[pad for pair in pairs for pad in pair], **arguments)


@lowers("Pad")
def pad(node: Node) -> Placed:
    net, x, mode = node.net, node.net.placed(node.x), node.attribute("mode", "constant")
    if mode not in _PAD_TYPES:
        raise UnsupportedError(f"MACE has no padding of mode {mode}")
    if node.rank > 4:
        raise UnsupportedError("MACE only pads tensors of up to four axes")
    margins, value = padding_of(node, x)
    # The gpu only pads the two middle axes, so fewer than four are put there.
    start = {1: 1, 2: 1, 3: 0 if 2 in margins else 1, 4: 0}[node.rank]
    pairs = [margins.get(axis - start, (0, 0)) for axis in range(4)]
    edge = net.edge(node.x, x.order, ((1,) * start + x.shape + (1, 1))[:4])
    edge = padded(net, edge, pairs, pad_type=_PAD_TYPES[mode], constant_value=value) if margins else edge
    return Placed(edge, shape_of(node.result, x.order), x.order)
