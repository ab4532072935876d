"""The values of a graph that is being built."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streampack.errors import name_some
from streampack.model.dtypes import DType
from streampack.model.tensors import View
from streampack.stream.workers import read_whole

Array = NDArray[Any]
Sizes = tuple[int | None, ...]
Order = tuple[int, ...]

# In a hint, a number that is only known when the model runs.
UNKNOWN = -(2**31) + 7
OPSET = 18
_SMALL, _LONGEST_VECTOR = 1024, 1 << 18


class UnsupportedError(Exception):
    """Why one op cannot be translated."""


class Faults(dict[tuple[str, str], list[str]]):
    """The nodes that failed, by op and cause, so that one message has them all."""

    def add(self, op: str, node: str, cause: object = "") -> None:
        self.setdefault((op, str(cause)), []).append(node)

    def listed(self) -> list[str]:
        return [
            f"{op} at {name_some(names)}" + (f" ({cause})" if cause else "")
            for (op, cause), names in sorted(self.items())
        ]


def is_small(shape: Sizes | None) -> bool:
    """Small enough to be read and computed with. Vectors are, since normalizations are made of them."""
    if shape is None or None in shape:
        return False
    count = prod([size or 0 for size in shape])
    return count <= _SMALL or (count <= _LONGEST_VECTOR and count in shape)


@dataclass(eq=False, slots=True)
class Wire:
    """A value as the ONNX graph has it."""

    dtype: DType
    shape: Sizes | None
    label: str
    maker: "Step | None" = None
    view: View | None = None  # if it is a weight
    numbers: Array | None = None  # if it is a constant in memory
    hint: Array | None = None  # if it is part of a shape, and some of its numbers are known
    # Whether more than one op of the source reads it, so that nothing may be folded into its maker.
    is_shared: bool = False
    # The least and the largest value that a fake quantization leaves it.
    limits: tuple[float, float] | None = None

    @property
    def array(self) -> Array | None:
        if self.numbers is None and self.view and is_small(self.shape):
            self.numbers = np.frombuffer(read_whole(self.label, self.view), self.dtype.numpy()).reshape(
                self.view.shape
            )
        return self.numbers

    def forget_numbers(self) -> None:
        """If they can be read again. Thousands of small weights add up; shapes and scalars do not."""
        if self.view and self.view.nbytes > _SMALL:
            self.numbers = None

    @property
    def is_constant(self) -> bool:
        return self.view is not None or self.numbers is not None


@dataclass(eq=False, slots=True)
class Step:
    """An ONNX node. Its inputs can still change, since nothing has a name yet."""

    op: str
    label: str
    inputs: list[Wire | None]
    attributes: dict[str, Any]
    outputs: list[Wire] = field(default_factory=list)
    opset: int = OPSET


class Value(NamedTuple):
    """A value as the source has it: the wire holds it transposed by `order`."""

    wire: Wire
    order: Order | None = None

    @property
    def dtype(self) -> DType:
        return self.wire.dtype

    @property
    def shape(self) -> Sizes | None:
        if self.order is None or self.wire.shape is None:
            return self.wire.shape
        return tuple(self.wire.shape[axis] for axis in inverse(self.order))

    @property
    def sizes(self) -> Sizes:
        if self.shape is None:
            raise UnsupportedError(
                "its input's rank is unknown; give the model's inputs a shape with --input-node"
            )
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def of_rank(self, rank: int) -> "Value":
        """For an op that takes no other rank, and so tells it where it was unknown."""
        if self.wire.shape is None:
            self.wire.shape = (None,) * rank
        return self

    def axis(self, axis: int) -> int:
        """Where one of its axes is in the wire."""
        return self.order.index(range(len(self.order))[axis]) if self.order else axis


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))
