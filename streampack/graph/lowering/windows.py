"""Reading the attributes and filters of convolutions and pooling."""

from typing import Any, NamedTuple

import numpy as np

from streampack.graph.building import weights
from streampack.graph.building.builder import weight
from streampack.graph.building.rewriting import numbers_of
from streampack.graph.building.wires import Order, UnsupportedError, Wire
from streampack.graph.lowering.net import Edge, Net, Node, Shape, shape_of


class Window(NamedTuple):
    """The window of a convolution or pooling, as (height, width) pairs. A 1-D window has a height of 1."""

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
        raise UnsupportedError(f"it is {node.rank - 2}-D, and only 1-D and 2-D are lowered")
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
    """A convolution's constant filter, with four axes. A 1-D filter gets a height of 1."""
    net: Net = node.net
    if (given := net.constant(node.inputs[1])) is None:
        raise UnsupportedError("its filter is computed as the model runs, and must be constant")
    sizes = shape_of(given)
    return given if len(sizes) == 4 else net.constant_reshaped(given, (*sizes[:2], 1, *sizes[2:]))


def rows_of(net: Net, given: Wire, start: int, stop: int) -> Wire:
    if (wire := net.constant(given)) is None:
        raise UnsupportedError("its weights must be constant")
    if wire.array is None and (tensor := wire.tensor and weights.rows(wire.tensor, start, stop)):
        part = weight(tensor, "")
    else:
        whole = wire if wire.array is not None else net.rewritten(wire, "cut", None, np.asarray)
        part = net.build.constant(numbers_of(whole, "cut")[start:stop], wire.dtype)
    part.label, part.limits = f"{wire.label}/{start}", wire.limits
    return part


def whole_size(node: Node[Any], window: Window, x: Shape) -> Shape:
    """The height and width of a transposed convolution's result, before its padding is cut off."""
    is_same = node.attribute("auto_pad", "").startswith("SAME")
    if node.attribute("output_shape") or (is_same and any(node.attribute("output_padding", []))):
        raise UnsupportedError("its padding follows from an output shape, and must be given instead")
    if node.attribute("group", 1) != 1:
        raise UnsupportedError("a transposed convolution with groups is not lowered")
    return tuple(((np.array(x[1:3]) - 1) * window.strides + window.spans).tolist())
