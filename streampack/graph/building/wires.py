"""The parts of an ONNX graph that is being built (Wire, Step, Value), and the faults found on the way."""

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

# Stands in `Wire.hint` for a number that is only known when the model runs.
UNKNOWN = -(2**31) + 7
OPSET = 18
_SMALL, _LONGEST_VECTOR = 1024, 1 << 18
# Limits in characters for an error message: the list of faults, one part of an entry, and one name.
_LONGEST_LIST, _LONGEST_PART, _LONGEST_NAME = 1000, 300, 90


class UnsupportedError(Exception):
    """Why one op cannot be translated."""


class Origin(NamedTuple):
    """The node of the source graph that a step comes from. Error messages name this node, not the step."""

    op: str = ""
    node: str = ""


class Faults(dict[tuple[str, str], list[str]]):
    """The names of the nodes that failed, grouped by (op, cause), so that one message can list them all."""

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
    """Shorten a text by cutting out its middle, since the names in a graph tend to differ at their ends."""
    half = (length - 3) // 2
    return text if len(text) <= length else f"{text[:half]}...{text[-half:]}"


def read_array(name: str, tensor: Tensor) -> Array:
    """Read a whole tensor into memory. The caller has to bound its size."""
    content = read_whole(name, tensor)
    if tensor.dtype.is_packed:  # Several elements share a byte.
        packed = TensorProto(data_type=TO_ONNX[tensor.dtype], dims=tensor.shape, raw_data=bytes(content))
        return numpy_helper.to_array(packed)
    return np.frombuffer(content, tensor.dtype.numpy()).reshape(tensor.shape)


def is_small(shape: Sizes | None) -> bool:
    """Whether a tensor of this shape may be read into memory and computed with.

    Vectors may be much longer than other tensors, so that the parameters of normalizations can be folded.
    """
    if shape is None or None in shape:
        return False
    count = prod([size or 0 for size in shape])
    return count <= _SMALL or (count <= _LONGEST_VECTOR and count in shape)


@dataclass(eq=False, slots=True)
class Wire:
    """A tensor of the ONNX graph that is being built: an input, a constant, or a result of a Step."""

    dtype: DType
    shape: Sizes | None
    label: str
    maker: "Step | None" = None
    tensor: Tensor | None = None  # set for a weight, whose bytes are read on demand
    numbers: Array | None = None  # set for a constant that is in memory
    hint: Array | None = None  # set for a partly known shape, with UNKNOWN in the gaps
    # Whether more than one op of the source reads it, so that nothing may be folded into its maker.
    is_shared: bool = False
    # The range to which a fake quantization limits its values.
    limits: tuple[float, float] | None = None

    @property
    def array(self) -> Array | None:
        if self.numbers is None and self.tensor and is_small(self.shape):
            self.numbers = read_array(self.label, self.tensor)
        return self.numbers

    def forget_numbers(self) -> None:
        """Free the numbers of a weight, which can be read again.

        Thousands of small weights add up to much memory. Shapes and scalars do not, so they are kept.
        """
        if self.tensor and self.tensor.nbytes > _SMALL:
            self.numbers = None

    @property
    def is_constant(self) -> bool:
        return self.tensor is not None or self.numbers is not None


@dataclass(eq=False, slots=True)
class Step:
    """A node of the ONNX graph that is being built. Its inputs can still change, as nothing is named yet."""

    op: str
    label: str
    inputs: list[Wire | None]
    attributes: dict[str, Any]
    outputs: list[Wire] = field(default_factory=list)
    opset: int = OPSET
    origin: Origin = field(default_factory=Origin)

    @property
    def subgraphs(self) -> "list[Subgraph]":
        return [value for value in self.attributes.values() if isinstance(value, Subgraph)]


@dataclass(eq=False, slots=True)
class Subgraph:
    """The value of an attribute of a Step, such as the body of a Loop."""

    inputs: list[Wire]
    steps: list[Step]
    outputs: list[Wire]
    captured: set[Wire]  # what it reads of the graphs around it, and its constants


class Value(NamedTuple):
    """A tensor in the source's order of axes. `wire` holds it transposed by `order`, if that is set.

    Such an order is called pending: the transpose back is only added when an op needs it.
    """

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
        """Set the rank if it is unknown, and return the value. For ops that accept only this rank."""
        if self.wire.shape is None:
            self.wire.shape = (None,) * rank
        return self

    def axis(self, axis: int) -> int:
        """The position in the wire of one of the value's axes."""
        return self.order.index(range(len(self.order))[axis]) if self.order else axis


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))
