"""Casts, in nets that compute in one type of float."""

from typing import Any

from streampack.graph.building.shortcuts import keeps_values
from streampack.graph.building.wires import UnsupportedError
from streampack.graph.lowering.net import Node


def check_rounding(node: Node[Any]) -> None:
    """Check a Cast to a narrower float, which the lowered net leaves out.

    A cast to 16 bits is recorded for a warning. One to fewer bits is refused, as it changes values too much.
    """
    old, new = node.x.dtype, node.result.dtype
    if not new.is_float or new.bits > 16 or keeps_values(old, new):
        return
    if new.bits < 16:
        raise UnsupportedError(f"the runtime cannot round to {new.name}")
    node.net.unrounded.append(node.step.origin.node)
