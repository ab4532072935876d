"""One TensorFlow node as its translating function sees it, what those functions share, and their table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampack.core.dtypes import DType
from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.nodes import FlatNode
from streampack.graph.building.builder import Builder, Operand
from streampack.graph.building.wires import Order, UnsupportedError, Value, Wire

_REQUIRED = object()
TF_INT32, TF_INT64 = 3, 9


@dataclass
class Call:
    build: Builder
    node: FlatNode
    inputs: list[Value]
    # Finds the call that made the input with a given index, for the few patterns that span several nodes.
    maker: "Callable[[int], Call | None]"

    def __getitem__(self, index: int) -> Value:
        return self.inputs[index]

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self.node.attributes.get(name)
        if value is None and default is _REQUIRED:
            raise UnsupportedError(f"it lacks the attribute {name!r}")
        return default if value is None else value

    def dtype(self, name: str, default: Any = _REQUIRED) -> DType:
        number = self.attribute(name, default)
        if (dtype := graphdef.dtype_of(number)) is None:
            raise UnsupportedError(f"it works on {graphdef.type_name(number)}")
        return dtype

    def numbers(self, index: int, what: str) -> Any:
        """A constant input, as Python numbers."""
        if (array := self.build.wire(self.inputs[index]).array) is None:
            raise UnsupportedError(
                f"its {what} must be constant; a fixed shape in --input-node may make it so"
            )
        return array.tolist()

    def axis(self, index: int, x: Value) -> int:
        """A constant input that names an axis of x. Some ops also take it as a vector of one."""
        axes = np.ravel(self.numbers(index, "axis")).tolist()
        if len(axes) != 1:
            raise UnsupportedError(f"it takes one axis, and has {len(axes)}")
        return distinct_axes(axes, x)[0]

    def like(self, number: Any) -> Wire:
        """A constant of the first input's type."""
        return self.build.constant(number, self.inputs[0].dtype)

    def channels_first(self, rank: int) -> Order:
        """The order that gives ONNX's layout from that of the attribute data_format."""
        is_first = self.attribute("data_format", "").startswith("NC")
        if self.attribute("data_format", "").endswith("VECT_C"):
            raise UnsupportedError("its channels are packed in vectors")
        return tuple(range(rank)) if is_first else (0, rank - 1, *range(1, rank - 1))


Result = Value | Wire | Sequence[Value | Wire]
Translator = Callable[[Call], Result]
TABLE: dict[str, Translator] = {}


def translates(names: str) -> Callable[[Translator], Translator]:
    def register(function: Translator) -> Translator:
        TABLE.update(dict.fromkeys(names.split(), function))
        return function

    return register


def distinct_axes(axes: Sequence[int], x: Value) -> list[int]:
    """Check that x has these axes, and drop those that repeat an earlier one."""
    distinct: dict[int, int] = {}
    for axis in axes:
        if x.shape is not None and not -x.rank <= axis < x.rank:
            raise UnsupportedError(f"its input has rank {x.rank}, and so no axis {axis}")
        distinct.setdefault(axis if x.shape is None else axis % x.rank, axis)
    return list(distinct.values())


def pending(wire: Wire, order: Order) -> Value:
    """The value that `wire` holds transposed by `order`. The transpose back waits until an op needs it."""
    return Value(wire, None if order == tuple(range(len(order))) else order)


def keeping_other_sizes(result: Wire, x: Wire, axes: Sequence[int]) -> Wire:
    """Give `result` the sizes of x outside `axes`. ONNX's inference loses all if one is not constant."""
    if x.shape is not None and (result.shape is None or not any(result.shape)):
        changed = {axis % len(x.shape) for axis in axes}
        result.shape = tuple(None if axis in changed else size for axis, size in enumerate(x.shape))
    return result


def padded(
    build: Builder, x: Wire, pads: Operand, start: int, count: int, number: Wire | None = None
) -> Wire:
    """Pad `count` axes from `start` on. `pads` has all the leading margins, and then the trailing ones."""
    axes = list(range(start, start + count))
    if x.shape is None:
        return build("Pad", x, pads, number, axes)
    # ONNX Runtime ignores a Pad's list of axes when it moves a Transpose past it.
    halves = build.several("Split", 2, pads, num_outputs=2)
    zeros = [0] * start, [0] * (len(x.shape) - start - count)
    whole = build.join(*(part for half in halves for part in (zeros[0], half, zeros[1])))
    return keeping_other_sizes(build("Pad", x, whole, *filter(None, [number])), x, axes)


def filled(build: Builder, number: Wire | Value, sizes: Wire) -> Wire:
    if sizes.array is not None and (sizes.array < 0).any():
        raise UnsupportedError(f"its shape {sizes.array.tolist()} has a negative size")
    return build.shaped(build("Expand", number, sizes), sizes)
