"""The net of MACE ops that the lowering builds."""

from collections.abc import Sequence
from math import prod
from typing import Any

from streampack.core.options import Options
from streampack.formats.mace import RUNTIME, quantizes
from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import Order, UnsupportedError, Wire
from streampack.graph.lowering import net as shared
from streampack.graph.lowering.moving import MOVING
from streampack.graph.lowering.net import CHANNELS_LAST, INT32, Edge, Shape, non_unit_axes

# Values of the argument data_format. An op with LITERAL sees its inputs as they are declared. One with
# AUTOMATIC gets them in the runtime's own layout.
LITERAL, CHANNELS_FIRST, AUTOMATIC = 1, 2, 1000
TENSORFLOW, ONNX = 0, 2
# Values of Eltwise's argument type.
SUM, SUB, PROD, DIV, MIN, MAX, NEG, ABS, POW, FLOOR_DIV, CLIP = 0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 12
_LARGEST_EXACT_INTEGER = 1 << 24  # a float argument holds every integer up to this one


class Net(shared.Net):
    def __init__(self, build: Builder, options: Options, *, is_tensorflow: bool) -> None:
        super().__init__(build)
        self.runtime, self.quantizes, self.in_bf16 = (
            options[RUNTIME] or "cpu",
            quantizes(options),
            options.dtype == "bf16",
        )
        self.is_tensorflow = is_tensorflow
        self.notes: list[str] = []

    def op(self, kind: str, inputs: Sequence[Edge], shape: Shape, **arguments: Any) -> Edge:
        return super().op(kind, inputs, shape, **{"data_format": LITERAL} | arguments)

    def image_op(self, kind: str, inputs: Sequence[Edge], shape: Shape, **arguments: Any) -> Edge:
        return self.op(kind, inputs, shape, data_format=AUTOMATIC, **arguments)

    def neutral_op(self, kind: str, inputs: Sequence[Edge], shape: Shape, **arguments: Any) -> Edge:
        """Add an op that works in any layout, so that the runtime need not transpose an image for it."""
        if len(inputs[0].shape) != 4:
            return self.op(kind, inputs, shape, **arguments)
        return self.image_op(kind, inputs, shape, **arguments, has_data_format=1)

    def transposed(self, edge: Edge, shape: Shape, moves: Order) -> Edge:
        if edge.is_integer:
            raise UnsupportedError("it needs its integers transposed, which MACE cannot do")
        if len(shape) <= 4:
            result = self.op(
                "Transpose", [self.reshaped(edge, shape)], tuple(shape[axis] for axis in moves), dims=moves
            )
            result.is_shared = True
            return result
        # MACE transposes at most four axes, so the axes are moved to their places one at a time.
        axes = non_unit_axes(shape, range(len(shape)))
        for place, axis in enumerate(non_unit_axes(shape, moves)):
            if (found := axes.index(axis)) != place:
                parts = axes[:place], axes[place:found], [axis], axes[found + 1 :]
                edge = self.transposed(
                    edge, tuple(prod(shape[at] for at in part) for part in parts), (0, 2, 1, 3)
                )
                axes.insert(place, axes.pop(found))
        return edge

    def _reshape(self, x: Edge, shape: Shape) -> Edge:
        return self.op("Reshape", [x], shape, dim=[-1, *shape[1:]])

    def flattened(self, wire: Wire, shape: Shape) -> Edge | None:
        if self.values[wire].order != CHANNELS_LAST or len(shape) != 2 or self.quantizes:
            return None
        arguments = {"data_format": CHANNELS_FIRST, "framework_type": ONNX, "dim": [-1, shape[1]]}
        return self.op("Reshape", [self.edge(wire, CHANNELS_LAST)], shape, **arguments)

    def strided(self, x: Edge, ranges: Sequence[range]) -> Edge | None:
        if len(ranges) > 4:
            return None
        # A stop of -1 would count from the end.
        stops = [
            part.stop if part.stop >= 0 else -size - 1 for part, size in zip(ranges, x.shape, strict=True)
        ]
        numbers = {
            "begin": [part.start for part in ranges],
            "end": stops,
            "strides": [part.step for part in ranges],
        }
        inputs = [x, *(self.numbers(*item, INT32) for item in numbers.items())]
        return self.neutral_op("StridedSlice", inputs, tuple(map(len, ranges)))

    def _wrapped(self, indexes: Edge, size: int) -> Edge:
        """In ONNX a negative index counts from the end. MACE would read before the start of the table."""
        if self.runtime != "cpu" or size > _LARGEST_EXACT_INTEGER:
            # The gpu would do this integer arithmetic in floats, and a float argument may round a larger
            # size.
            self.notes.append(f"warning: the indexes of {self.build.origin.node!r} must not be negative")
            return indexes

        def integers(*inputs: Edge, **arguments: Any) -> Edge:
            edge = self.op("Eltwise", inputs, indexes.shape, **arguments)
            edge.name, edge.is_integer = f"{self.label}/wrapped", True
            return edge

        signs = integers(indexes, type=CLIP, coeff=[-1.0, 0.0])
        return integers(indexes, integers(signs, type=PROD, scalar_input=float(size)), type=SUB)

    def picked(self, x: Edge, indexes: Edge, axis: int) -> Edge:
        if not (indexes.weight or self.is_tensorflow):
            indexes = self._wrapped(indexes, x.shape[axis])
        return self.op(
            "Gather", [x, indexes], (*x.shape[:axis], *indexes.shape, *x.shape[axis + 1 :]), axis=axis
        )

    def joined(self, edges: Sequence[Edge], shape: Shape, axis: int) -> Edge:
        if self.runtime == "gpu" and len(shape) == 4 and any(edge.weight for edge in edges):
            raise UnsupportedError("the gpu crashes on a constant input")
        return self.neutral_op("Concat", edges, shape, axis=axis)


Node = shared.Node[Net]
TABLE: shared.Table[Net] = shared.Table(MOVING)
lowers = TABLE.lowers
