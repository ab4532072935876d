"""Barracuda's layers while they are being made. An edge's axes stand in the slots that its rank has."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from streampack.formats.barracuda.schema import ACTIVATIONS, SLOTS, slotted
from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import Order, UnsupportedError, Wire
from streampack.graph.lowering import net as shared
from streampack.graph.lowering.moving import MOVING
from streampack.graph.lowering.net import Edge, Shape

# Their constant operands are datasets. Any other layer reads a constant from a Load layer.
WITH_DATASETS = ("Conv2D", "Conv2DTrans", "Dense", "DepthwiseConv2D", "LSTM", "Normalization", "ScaleBias")
_FUSING = ("Conv2D", "Conv2DTrans", "Dense", "DepthwiseConv2D", "Normalization")
_FUSABLE = ("Relu", "Relu6", "Sigmoid", "Tanh")
# No layer: the same slots under another rank.
ALIAS = "alias"
LARGEST_WHOLE = 1 << 24  # up to which a float has every integer
LARGEST = float(np.finfo(np.float32).max)


def slot(edge: Edge, axis: int) -> int:
    return SLOTS[len(edge.shape)][axis]


class Net(shared.Net):
    def __init__(self, build: Builder, batch: int | None) -> None:
        """`batch` is the prime that stands for a batch of any size."""
        super().__init__(build)
        self._batch = batch
        # Only then is it worth more layers to tell an infinity from the last finite float.
        self.tests_for_infinity = False
        # Of each LSTM: the state as it leaves it, and the layer that reads that.
        self.memories: list[tuple[Edge, Edge]] = []

    def recurrent(self) -> set[Edge]:
        """An LSTM sets its memories even where nothing reads its result."""
        return {
            edge for memory, last in self.memories if memory.maker for edge in (memory.maker.output, last)
        }

    def is_free(self, size: int) -> bool:
        return self._batch is not None and size % self._batch == 0

    def op(self, kind: str, inputs: Sequence[Edge], shape: Shape, **arguments: Any) -> Edge:
        if len(shape) >= len(SLOTS):
            raise UnsupportedError("it has more than eight axes")
        return super().op(kind, inputs, shape, **arguments)

    def weight(self, wire: Wire | None, order: Order | None = None, shape: Shape | None = None) -> Edge:
        edge = super().weight(wire, order, shape)
        if len(edge.shape) >= len(SLOTS):
            raise UnsupportedError("it has more than eight axes")
        numbers = edge.weight.array if edge.weight and edge.is_integer else None
        if numbers is not None and (abs(numbers.astype(float)) > LARGEST_WHOLE).any():
            raise UnsupportedError(
                f"Barracuda has integers as floats, which cannot hold those in {edge.name!r}"
            )
        return edge

    def activation(self, name: str, x: Edge, **arguments: Any) -> Edge:
        maker = None if x.is_shared or name not in _FUSABLE else x.maker
        if maker and maker.type in _FUSING and "activation" not in maker.arguments:
            maker.arguments["activation"], x.name = ACTIVATIONS[name], self.label
            return x
        return self.op("Activation", [x], x.shape, activation=ACTIVATIONS[name], **arguments)

    def pointwise(self, kind: str, *edges: Edge) -> Edge:
        """On edges of one rank, which broadcast. A scalar has the same slots as a vector of one."""
        shapes = (edge.shape or (1,) for edge in edges)
        return self.op(kind, edges, tuple(map(max, zip(*shapes, strict=True))))

    def number(self, number: float, like: Edge) -> Edge:
        return self.reshaped(self.numbers("number", [number]), (1,) * len(like.shape))

    def _reshape(self, x: Edge, shape: Shape) -> Edge:
        if max(len(shape), len(x.shape)) < len(SLOTS) and slotted(shape) == slotted(x.shape):
            return self.op(ALIAS, [x], shape)
        result = self.op("Reshape", [x], shape)
        sizes = [-1 if self.is_free(size) else size for size in slotted(shape)]
        self.ops[-1].arguments["pool"] = sizes if sizes.count(-1) < 2 else slotted(shape)
        return result

    def transposed(self, edge: Edge, shape: Shape, moves: Order) -> Edge:
        x = self.reshaped(edge, shape)
        sources = {slot(x, axis): slot(x, old) for axis, old in enumerate(moves)}
        order = [sources.get(place, place) for place in range(8)]
        result = self.op("Transpose", [x], tuple(shape[axis] for axis in moves), pool=order)
        result.is_shared = True
        return result

    def strided(self, x: Edge, ranges: Sequence[range]) -> Edge | None:
        """With another step than 1, Barracuda can lose the last element."""
        if any(part.step != 1 for part in ranges):
            return None
        stops = [0 if len(part) == size else part.stop for part, size in zip(ranges, x.shape, strict=True)]
        fields = {
            "pad": slotted([part.start for part in ranges], 0),
            "pool": slotted(stops, 0),
            "stride": [1] * 8,
        }
        return self.op("StridedSlice", [x], tuple(map(len, ranges)), **fields)

    def picked(self, x: Edge, indexes: Edge, axis: int) -> Edge:
        indexes = self.reshaped(indexes, (count := prod(indexes.shape),))
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return self.op(
            "Gather",
            [x, indexes if indexes.weight else self.wrapped(indexes, x.shape[axis])],
            shape,
            axis=slot(x, axis),
        )

    def wrapped(self, indexes: Edge, size: int) -> Edge:
        """In ONNX a negative index counts from the end."""
        is_negative = self.pointwise("Less", indexes, self.number(0, indexes))
        # A clip has its numbers in f32, also in a file of halves.
        lengths = self.activation("Clip", indexes, alpha=size, beta=size)
        return self.pointwise("Add", indexes, self.pointwise("Mul", is_negative, lengths))

    def joined(self, edges: Sequence[Edge], shape: Shape, axis: int) -> Edge:
        return self.op("Concat", edges, shape, axis=slot(edges[0], axis))

    def zeros(self, x: Edge, count: int) -> Edge:
        """Floats, one for each of the first rows of x, whatever its values."""
        first = self.strided(x, [range(count), *[range(1)] * (len(x.shape) - 1)])
        assert first
        return self.pointwise("Less", first, first)

    def filled(self, number: float, shape: Shape, carrier: Edge) -> Edge:
        """A constant with the batch as one of its sizes, which it takes from the first axis of `carrier`."""
        axis = shape.index(carrier.shape[0])
        column = self.activation("Clip", self.zeros(carrier, carrier.shape[0]), alpha=number, beta=number)
        column = self.reshaped(
            column, tuple(size if place == axis else 1 for place, size in enumerate(shape))
        )
        return self.op(
            "Tile",
            [column],
            shape,
            pool=slotted([1 if place == axis else size for place, size in enumerate(shape)]),
        )


Node = shared.Node[Net]
TABLE: shared.Table[Net] = shared.Table(MOVING)
lowers = TABLE.lowers
