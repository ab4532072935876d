"""A MACE net while it is being made. Transposes and reshapes wait until an op needs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from streampack.model.dtypes import F32
from streampack.model.tensors import Stepped
from streampack.passes.building.builder import Builder
from streampack.passes.building.wires import Order, Step, UnsupportedError, Wire, inverse
from streampack.targets.mace.grids import Grid

Shape = tuple[int, ...]
Limits = tuple[float, float]

CHANNELS_LAST = (0, 2, 3, 1)
# Values of the argument data_format. An op with the first sees its inputs as they are declared. One with
# the last gets them in the runtime's own layout.
LITERAL, CHANNELS_FIRST, AUTOMATIC = 1, 2, 1000
TENSORFLOW, ONNX = 0, 2


@dataclass(eq=False, slots=True)
class Edge:
    """A tensor of the net. With four axes, the runtime takes it for NHWC."""

    name: str
    shape: Shape
    maker: "Op | None" = None
    weight: Wire | None = None
    is_integer: bool = False
    is_shared: bool = False  # then nothing may be fused into its maker
    limits: Limits | None = None
    whole: "Edge | None" = None  # the one that it is a group of, and whose limits it shares
    # In a quantized net: its grid in uint8, and a weight's integers.
    grid: Grid | None = None
    stored: Stepped | None = None


@dataclass(eq=False, slots=True)
class Op:
    type: str
    inputs: list[Edge]
    output: Edge
    arguments: dict[str, Any] = field(default_factory=dict)
    # Of a clipping activation that it has taken in.
    bounds: Limits | None = None
    is_copy: bool = False  # it only gives an output a buffer of its own
    is_fake: bool = False  # it is the clipping of a fake quantization
    is_uint8: bool = False


class Placed(NamedTuple):
    """An ONNX value: the edge has its elements, transposed by `order` and so in `shape`."""

    edge: Edge
    shape: Shape
    order: Order

    def axis(self, axis: int) -> int:
        return self.order.index(range(len(self.order))[axis])


def plain(edge: Edge, order: Order | None = None) -> Placed:
    return Placed(edge, edge.shape, order or tuple(range(len(edge.shape))))


def shape_of(wire: Wire, order: Order | None = None) -> Shape:
    sizes = [size or 0 for size in wire.shape or ()]
    return tuple(sizes[axis] for axis in order or range(len(sizes)))


def long_axes(shape: Shape, order: Sequence[int]) -> list[int]:
    return [axis for axis in order if shape[axis] != 1]


class Net:
    def __init__(
        self, build: Builder, runtime: str, *, is_tensorflow: bool, quantizes: bool, in_bf16: bool
    ) -> None:
        self.in_bf16 = in_bf16
        self.build, self.runtime, self.is_tensorflow, self.quantizes = (
            build,
            runtime,
            is_tensorflow,
            quantizes,
        )
        self.ops: list[Op] = []
        self.values: dict[Wire, Placed] = {}
        self.label = ""
        self._made: dict[object, Edge] = {}

    def op(self, kind: str, inputs: Sequence[Edge], shape: Shape, **arguments: Any) -> Edge:
        edge = Edge(self.label, shape)
        edge.maker = Op(kind, list(inputs), edge, {"data_format": LITERAL} | arguments)
        self.ops.append(edge.maker)
        return edge

    def image_op(self, kind: str, inputs: Sequence[Edge], shape: Shape, **arguments: Any) -> Edge:
        return self.op(kind, inputs, shape, data_format=AUTOMATIC, **arguments)

    def neutral_op(self, kind: str, inputs: Sequence[Edge], shape: Shape, **arguments: Any) -> Edge:
        """One that works in any layout, and so need not make the runtime transpose an image."""
        if len(inputs[0].shape) != 4:
            return self.op(kind, inputs, shape, **arguments)
        return self.image_op(kind, inputs, shape, **arguments, has_data_format=1)

    def _once(self, key: object, make: Callable[[], Edge]) -> Edge:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def weight(self, wire: Wire | None, order: Order | None = None, shape: Shape | None = None) -> Edge:
        moved = wire and self.build.wire(wire, order)
        if not moved or not moved.is_constant:
            raise UnsupportedError("its weights must be constant")
        dims = shape_of(moved) if shape is None else shape
        edge = Edge(moved.label, dims, weight=moved, is_integer=not moved.dtype.is_float, limits=moved.limits)
        return self._once((moved, dims), lambda: edge)

    def numbers(self, what: str, numbers: Any, dtype: Any = F32) -> Edge:
        wire = self.build.constant(numbers, dtype)
        wire.label = f"{self.label}/{what}"
        return self.weight(wire)

    def placed(self, wire: Wire) -> Placed:
        return plain(self.weight(wire)) if wire.is_constant else self.values[wire]

    def edge(self, wire: Wire, order: Order | None = None, shape: Shape | None = None) -> Edge:
        """The value, transposed by `order` and then given `shape`."""
        if wire.is_constant:
            return self.weight(wire, order, shape)
        edge, held, current = self.values[wire]
        back = inverse(current)
        moves = tuple(back[axis] for axis in order or range(len(back)))
        if long_axes(held, moves) != long_axes(held, sorted(moves)):
            source = edge
            edge = self._once((edge, held, moves), lambda: self.transposed(source, held, moves))
        return self.reshaped(edge, shape_of(wire, order) if shape is None else shape)

    def reshaped(self, edge: Edge, shape: Shape) -> Edge:
        if edge.shape == shape:
            return edge
        if edge.weight:
            return self.weight(edge.weight, None, shape)
        if not shape:
            shape = (1,)
        result = self._once((edge, shape), lambda: self.op("Reshape", [edge], shape, dim=[-1, *shape[1:]]))
        result.is_integer, result.is_shared = edge.is_integer, True
        return result

    def transposed(self, edge: Edge, shape: Shape, moves: Order) -> Edge:
        if edge.is_integer:
            raise UnsupportedError("it transposes integers")
        if len(shape) <= 4:
            result = self.op(
                "Transpose", [self.reshaped(edge, shape)], tuple(shape[axis] for axis in moves), dims=moves
            )
            result.is_shared = True
            return result
        # The runtime stops at four axes, so one axis at a time goes to its place.
        axes = long_axes(shape, range(len(shape)))
        for place, axis in enumerate(long_axes(shape, moves)):
            if (found := axes.index(axis)) != place:
                parts = axes[:place], axes[place:found], [axis], axes[found + 1 :]
                edge = self.transposed(
                    edge, tuple(prod(shape[at] for at in part) for part in parts), (0, 2, 1, 3)
                )
                axes.insert(place, axes.pop(found))
        return edge

    def order_of(self, wires: Sequence[Wire], rank: int) -> Order:
        """The one that the first of them with that rank is in already."""
        orders = (self.values[wire].order for wire in wires if not wire.is_constant)
        return next((order for order in orders if len(order) == rank), tuple(range(rank)))


class Node:
    """One ONNX step, as its lowering function sees it."""

    def __init__(self, net: Net, step: Step) -> None:
        self.net, self.step, self.op, self.result = net, step, step.op, step.outputs[0]
        self.inputs = list(filter(None, step.inputs))
        self.x = self.inputs[0]
        self.rank = len(shape_of(self.x))

    def input(self, index: int) -> Wire | None:
        return self.step.inputs[index] if index < len(self.step.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.step.attributes.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """What older opsets have as an attribute, and newer ones as an input."""
        if name in self.step.attributes or (wire := self.input(index)) is None:
            return self.attribute(name, default)
        if wire.array is None:
            raise UnsupportedError(f"its {name} must be constant")
        return wire.array.tolist()


Lowering = Callable[[Node], Placed | list[Placed]]
TABLE: dict[str, Lowering] = {}


def lowers(names: str | Mapping[str, object]) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        TABLE.update(dict.fromkeys(names.split() if isinstance(names, str) else names, function))
        return function

    return register
