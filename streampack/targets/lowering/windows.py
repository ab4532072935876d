"""Reading the attributes and filters of convolutions and pooling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streampack.passes.building import weights
from streampack.passes.building.builder import weight
from streampack.passes.building.wires import Array, Order, UnsupportedError, Wire
from streampack.stream.workers import read_whole
from streampack.targets.lowering.net import Edge, Net, Node, Shape, shape_of

_LARGEST_REWRITTEN = 1 << 20  # elements


class Window(NamedTuple):
    """Always in two dimensions: one alone is the width."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        return tuple(
            (length - 1) * dilation + 1 for length, dilation in zip(self.kernel, self.dilations, strict=True)
        )


def _image(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def image_of(node: Node[Any]) -> tuple[Edge, Shape, Order]:
    """The input and the result's shape, as images, and the order of the result."""
    if node.rank not in (3, 4):
        raise UnsupportedError("it is neither 1-D nor 2-D")
    order = (0, *range(2, node.rank), 1)
    return (
        node.net.edge(node.x, order, _image(shape_of(node.x, order))),
        _image(shape_of(node.result, order)),
        order,
    )


def window_of(node: Node[Any], kernel: Shape, large: Shape, small: Shape) -> Window:
    def both(numbers: Any, missing: int) -> Shape:
        return (missing, missing, *numbers)[-2:]

    pads = node.attribute("pads", [])
    parts = (kernel, 1), (node.attribute("strides", []), 1), (node.attribute("dilations", []), 1)
    window = Window(
        *(both(*part) for part in (*parts, (pads[: len(pads) // 2], 0), (pads[len(pads) // 2 :], 0)))
    )
    if (mode := node.attribute("auto_pad", "")).startswith("SAME"):
        halves = same_padding(window, large, small)
        window = window._replace(before=halves[mode != "SAME_UPPER"], after=halves[mode == "SAME_UPPER"])
    return window


def same_padding(window: Window, large: Shape, small: Shape) -> tuple[Shape, Shape]:
    """The smaller and the larger halves of the padding that gives these sizes."""
    totals = np.maximum((np.array(small[1:3]) - 1) * window.strides + window.spans - large[1:3], 0)
    return tuple((totals // 2).tolist()), tuple((totals - totals // 2).tolist())


def filter_of(node: Node[Any]) -> Wire:
    given = node.inputs[1]
    if not given.is_constant:
        raise UnsupportedError("its filter must be constant, and not fake-quantized in a float net")
    sizes = shape_of(given)
    return given if len(sizes) == 4 else node.net.build.reshape(given, [*sizes[:2], 1, *sizes[2:]])


def rows_of(net: Net, wire: Wire, start: int, stop: int) -> Wire:
    if wire.array is not None:
        part = net.build.constant(wire.array[start:stop], wire.dtype)
    elif view := wire.view and weights.rows(wire.view, start, stop):
        part = weight(view, "")
    else:
        raise UnsupportedError("its weights are stored in a way that cannot be cut")
    part.label, part.limits = f"{wire.label}/{start}", wire.limits
    return part


def rewritten(net: Net, filters: Wire, rewrite: Callable[[Array], Array], growth: float = 1) -> Wire:
    """For the changes that the engine cannot make as it streams."""
    numbers = filters.array
    if numbers is None and filters.view and filters.view.count <= _LARGEST_REWRITTEN:
        numbers = np.frombuffer(read_whole(filters.label, filters.view), filters.dtype.numpy())
    if numbers is None or numbers.size * growth > 16 * _LARGEST_REWRITTEN:
        raise UnsupportedError("its filter would have to be rearranged, and is too large for that")
    result = net.build.constant(rewrite(numbers.reshape(shape_of(filters))), filters.dtype)
    result.label = filters.label
    return result


def whole_size(node: Node[Any], window: Window, x: Shape) -> Shape:
    """Of a transposed convolution, before its padding is cut off."""
    is_same = node.attribute("auto_pad", "").startswith("SAME")
    if node.attribute("output_shape") or (is_same and any(node.attribute("output_padding", []))):
        raise UnsupportedError("its padding follows from an output shape")
    if node.attribute("group", 1) != 1:
        raise UnsupportedError("it has groups")
    return tuple(((np.array(x[1:3]) - 1) * window.strides + window.spans).tolist())
