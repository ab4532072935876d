"""The net of a runtime's ops that a lowering builds. Transposes and reshapes wait until an op needs them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

from streampack.core.dtypes import BY_NAME, F32
from streampack.graph.building.builder import Builder
from streampack.graph.building.replay import NOT_THESE_INPUTS, UNFORESEEN, not_lowered
from streampack.graph.building.rewriting import numbers_of, rewritten
from streampack.graph.building.wires import (
    Array,
    Faults,
    Order,
    Origin,
    Step,
    UnsupportedError,
    Wire,
    inverse,
)
from streampack.recipes.affine import AffineParameters, AffineQuantized

Shape = tuple[int, ...]
Limits = tuple[float, float]

CHANNELS_LAST = (0, 2, 3, 1)
INT32 = BY_NAME["int32"]


@dataclass(eq=False, slots=True)
class Edge:
    """A tensor of the lowered net: an input, a weight, or an Op's result. Four axes are taken for NHWC."""

    name: str
    shape: Shape
    maker: "Op | None" = None
    weight: Wire | None = None
    is_integer: bool = False
    is_shared: bool = False  # it may have several readers, so nothing may be fused into its maker
    limits: Limits | None = None
    # for one group of a grouped convolution: the joined result, whose limits it shares
    whole: "Edge | None" = None
    # In a quantized net: the scale and zero point, and for a weight its quantized tensor.
    quantization: AffineParameters | None = None
    stored: AffineQuantized | None = None


@dataclass(eq=False, slots=True)
class Op:
    type: str
    inputs: list[Edge]
    output: Edge
    arguments: dict[str, Any] = field(default_factory=dict)
    # The bounds of a clipping activation that has been fused into the op.
    bounds: Limits | None = None
    is_copy: bool = False  # it only gives an output a buffer of its own
    is_fake: bool = False  # it is the clipping of a fake quantization
    is_uint8: bool = False
    origin: Origin = field(default_factory=Origin)


class Placed(NamedTuple):
    """Where an ONNX value is in the net, and in what layout.

    `edge` has the value's elements, transposed by `order`. `shape` is the shape after that transpose. The
    edge's own shape differs from it while a reshape is pending.
    """

    edge: Edge
    shape: Shape
    order: Order

    def axis(self, axis: int) -> int:
        """The position in `shape` of one of the ONNX value's axes."""
        return self.order.index(range(len(self.order))[axis])


def plain(edge: Edge, order: Order | None = None) -> Placed:
    """A value that `edge` holds with no reshape pending."""
    return Placed(edge, edge.shape, order or tuple(range(len(edge.shape))))


def shape_of(wire: Wire, order: Order | None = None) -> Shape:
    sizes = wire.shape or ()
    return tuple([sizes[axis] or 0 for axis in order] if order else [size or 0 for size in sizes])


def non_unit_axes(shape: Shape, order: Sequence[int]) -> list[int]:
    """The axes in `order` whose length is not 1. Only their order decides where the elements lie."""
    return [axis for axis in order if shape[axis] != 1]


def needed(ops: list[Op], wanted: set[Edge]) -> list[Op]:
    found = []
    for op in reversed(ops):
        if op.output in wanted:
            found.append(op)
            wanted.update(op.inputs)
    return found[::-1]


class Net(ABC):
    def __init__(self, build: Builder) -> None:
        self.build, self.label = build, ""
        self.ops: list[Op] = []
        self.values: dict[Wire, Placed] = {}
        # The nodes whose casts to a float of 16 bits were left out.
        self.unrounded: list[str] = []
        self._made: dict[object, Edge] = {}
        self._rewritten: dict[object, Wire] = {}

    @abstractmethod
    def _reshape(self, x: Edge, shape: Shape) -> Edge: ...

    @abstractmethod
    def transposed(self, edge: Edge, shape: Shape, moves: Order) -> Edge:
        """Transpose the edge by `moves`, after reshaping it to `shape`."""

    @abstractmethod
    def strided(self, x: Edge, ranges: Sequence[range]) -> Edge | None:
        """Slice x to one range for each axis. None if the runtime's op would not get that right."""

    @abstractmethod
    def picked(self, x: Edge, indexes: Edge, axis: int) -> Edge:
        """Gather the elements of x at `indexes` along an axis."""

    @abstractmethod
    def joined(self, edges: Sequence[Edge], shape: Shape, axis: int) -> Edge:
        """Concatenate the edges along an axis, to a result of `shape`."""

    def flattened(self, wire: Wire, shape: Shape) -> Edge | None:
        """Reshape a value without transposing it first. None if the runtime cannot do that."""
        return None

    def op(self, kind: str, inputs: Sequence[Edge], shape: Shape, **arguments: Any) -> Edge:
        edge = Edge(self.label, shape)
        edge.maker = Op(kind, list(inputs), edge, arguments, origin=self.build.origin)
        self.ops.append(edge.maker)
        return edge

    def release_steps(self) -> None:
        """Free the ONNX steps once the ops are made, so that writing the net has their memory."""
        self.values.clear()
        self._made.clear()
        self._rewritten.clear()
        self.build.release()

    def release_ops(self) -> None:
        for op in self.ops:
            op.output.maker = None
        self.ops.clear()

    def _once(self, key: object, make: Callable[[], Edge]) -> Edge:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def rewritten(self, wire: Wire, purpose: str, how: object, rewrite: Callable[[Array], Array]) -> Wire:
        """A constant that is changed in memory. Ops that ask for the same `how` get the same copy."""
        key = wire.tensor or wire, wire.label, purpose, how
        if key not in self._rewritten:
            self._rewritten[key] = rewritten(self.build, wire, purpose, rewrite)
            self._rewritten[key].limits = wire.limits
        return self._rewritten[key]

    def constant_transposed(self, wire: Wire, order: Order | None) -> Wire:
        if (moved := self.build.wire(wire, order)).is_constant:
            return moved
        return self.rewritten(wire, "transposed", order, lambda numbers: numbers.transpose(order))

    def constant_reshaped(self, wire: Wire, shape: Shape) -> Wire:
        if (moved := wire if shape_of(wire) == shape else self.build.reshape(wire, shape)).is_constant:
            return moved
        return self.rewritten(wire, "reshaped", shape, lambda numbers: numbers.reshape(shape))

    def constant(self, wire: Wire | None) -> Wire | None:
        """The wire if it is constant, or else the weight that it is only a cast or a move of."""
        if wire is None or wire.is_constant:
            return wire
        edge, shape, order = self.values[wire]
        if edge.weight is None:
            return None
        return self.constant_transposed(self.constant_reshaped(edge.weight, shape), inverse(order))

    def _unpacked(self, wire: Wire) -> Wire:
        if not wire.dtype.is_packed:
            return wire
        numbers = self.build.constant(numbers_of(wire, "unpacked"), F32 if wire.dtype.is_float else INT32)
        numbers.label = wire.label
        return numbers

    def weight(self, wire: Wire | None, order: Order | None = None, shape: Shape | None = None) -> Edge:
        if (moved := self.constant(wire)) is None:
            raise UnsupportedError("its weights must be constant")
        if 0 in shape_of(moved):
            raise UnsupportedError("one of its inputs is empty")
        if "complex" in moved.dtype.name:
            raise UnsupportedError(f"it works on {moved.dtype.name}")
        moved = self.constant_transposed(self._unpacked(moved), order)
        dims = shape_of(moved) if shape is None else shape
        if prod(dims) != prod(shape_of(moved)):
            raise UnsupportedError(f"the shape of {moved.label!r} does not fit")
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
        if non_unit_axes(held, moves) != non_unit_axes(held, sorted(moves)):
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
        result = self._once((edge, shape), lambda: self._reshape(edge, shape))
        result.is_integer, result.is_shared = edge.is_integer, True
        return result

    def order_of(self, wires: Sequence[Wire], rank: int) -> Order:
        """The order of axes of the first non-constant wire of this rank, or else the natural order."""
        orders = (self.values[wire].order for wire in wires if not wire.is_constant)
        return next((order for order in orders if len(order) == rank), tuple(range(rank)))


N = TypeVar("N", bound=Net)


class Node(Generic[N]):
    """One ONNX step, as its lowering function sees it."""

    def __init__(self, net: N, step: Step) -> None:
        self.net, self.step, self.op, self.result = net, step, step.op, step.outputs[0]
        self.inputs = list(filter(None, step.inputs))
        self.x = (*self.inputs, self.result)[0]
        self.rank = len(shape_of(self.x))

    def input(self, index: int) -> Wire | None:
        return self.step.inputs[index] if index < len(self.step.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.step.attributes.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """A parameter that older opsets have as the attribute `name`, and newer ones as input `index`."""
        if name in self.step.attributes or (wire := self.input(index)) is None:
            return self.attribute(name, default)
        if wire.array is None:
            raise UnsupportedError(f"its {name} must be constant")
        return wire.array.tolist()


Lowering = Callable[[Node[N]], Placed | list[Placed]]


class Table(dict[str, Lowering[N]]):
    """The lowering function for each ONNX op."""

    def lowers(self, names: str | Mapping[str, object]) -> Callable[[Lowering[N]], Lowering[N]]:
        def register(function: Lowering[N]) -> Lowering[N]:
            self.update(dict.fromkeys(names.split() if isinstance(names, str) else names, function))
            return function

        return register

    def run(
        self,
        net: N,
        steps: list[Step],
        outputs: Iterable[Wire],
        faults: Faults,
        before: Callable[[Step], None],
        after: Callable[[Wire], None] = lambda wire: None,
    ) -> None:
        """Lower the steps into `net`, and collect what fails in `faults`.

        `before` may change or refuse each step, and `after` sees each result.
        """
        readers = Counter([*(wire for step in steps for wire in step.inputs), *outputs])
        for wire, value in net.values.items():
            value.edge.is_shared |= readers[wire] > 1
        for step in steps:
            net.label = net.build.label = step.outputs[0].label
            net.build.origin = step.origin
            try:
                for wire, value in zip(step.outputs, self._lower(net, step, before), strict=False):
                    net.values[wire] = value
                    value.edge.is_shared |= readers[wire] > 1
                    after(wire)
            except UnsupportedError as cause:
                faults.add(*step.origin, cause)
                # The results get placeholder edges, so that the faults of later ops are found too.
                known = [wire for wire in step.inputs if wire and wire in net.values]
                for wire in step.outputs:
                    order = net.order_of(known, len(shape_of(wire)))
                    net.values[wire] = plain(
                        Edge("", shape_of(wire, order), is_integer=not wire.dtype.is_float), order
                    )

    def _lower(self, net: N, step: Step, before: Callable[[Step], None]) -> list[Placed]:
        if step.op not in self:
            raise not_lowered(step.op)
        if any(wire and not wire.is_constant and wire not in net.values for wire in step.inputs):
            return []
        if all(0 in shape_of(wire) for wire in step.outputs):
            return []  # Its readers have an empty constant instead.
        before(step)
        try:
            result = self[step.op](Node(net, step))
        except UNFORESEEN as error:
            raise UnsupportedError(NOT_THESE_INPUTS) from error
        results = result if isinstance(result, list) else [result]
        if len(results) < len(step.outputs):
            raise UnsupportedError("more than its first result is used")
        return results
