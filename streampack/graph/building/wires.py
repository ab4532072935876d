"""The values of a graph that is being built."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from streampack.core.dtypes import DType
from streampack.core.errors import name_some
from streampack.core.tensors import Tensor
from streampack.engine.evaluation import read_whole
from streampack.graph.element_types import TO_ONNX

Array = NDArray[Any]
Sizes = tuple[int | None, ...]
Order = tuple[int, ...]

# In a hint, a number that is only known when the model runs.
UNKNOWN = -(2**31) + 7
OPSET = 18
_SMALL, _LONGEST_VECTOR = 1024, 1 << 18
# In characters, of a list of faults and its parts.
_LONGEST_LIST, _LONGEST_PART, _LONGEST_NAME = 1000, 300, 90


class UnsupportedError(Exception):
    """Why one op cannot be translated."""


class Origin(NamedTuple):
    """The node of the source's graph that a step is part of. Refusals name it, and not the step."""

    op: str = ""
    node: str = ""


class Faults(dict[tuple[str, str], list[str]]):
    """The nodes that failed, by op and cause, so that one message has them all."""

    def __init__(self, known: Iterable[tuple[tuple[str, str], list[str]]] = ()) -> None:
        super().__init__(known)
        self._failed: set[tuple[str, str]] = set()

    def add(self, op: str, node: str, cause: object = "") -> None:
        """Only a node's first fault counts, since its later ones often follow from that."""
        if (op, node) not in self._failed:
            self._failed.add((op, node))
            self.setdefault((op, str(cause)), []).append(node)

    def listed(self) -> list[str]:
        """The first faults in full, and then only the ops of the others."""
        entries: list[str] = []
        faults, room = sorted(self.items()), _LONGEST_LIST
        for index, ((op, cause), names) in enumerate(faults):
            entry = f"{_clipped(op)} at {_clipped(name_some(list(map(_clipped, names))), _LONGEST_PART)}"
            entry += f" ({_clipped(cause, _LONGEST_PART)})" if cause else ""
            if (room := room - len(entry) - 2) < 0:
                count = sum(len(names) for _, names in faults[index:])
                ops = ", ".join(dict.fromkeys(op for (op, _), _ in faults[index:]))
                return [*entries, f"and {count:,} more, of {_clipped(ops, _LONGEST_PART)}"]
            entries.append(entry)
        return entries


def _clipped(text: str, length: int = _LONGEST_NAME) -> str:
    """Without its middle, since the names in a graph tend to differ at their ends."""
    half = (length - 3) // 2
    return text if len(text) <= length else f"{text[:half]}...{text[-half:]}"


def read_array(name: str, view: Tensor) -> Array:
    """The whole tensor, so the caller has to bound its size."""
    content = read_whole(name, view)
    if view.dtype.is_packed:  # Several of these share a byte.
        packed = TensorProto(data_type=TO_ONNX[view.dtype], dims=view.shape, raw_data=bytes(content))
        return numpy_helper.to_array(packed)
    return np.frombuffer(content, view.dtype.numpy()).reshape(view.shape)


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
    view: Tensor | None = None  # if it is a weight
    numbers: Array | None = None  # if it is a constant in memory
    hint: Array | None = None  # if it is part of a shape, and some of its numbers are known
    # Whether more than one op of the source reads it, so that nothing may be folded into its maker.
    is_shared: bool = False
    # The least and the largest value that a fake quantization leaves it.
    limits: tuple[float, float] | None = None

    @property
    def array(self) -> Array | None:
        if self.numbers is None and self.view and is_small(self.shape):
            self.numbers = read_array(self.label, self.view)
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
    origin: Origin = field(default_factory=Origin)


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
