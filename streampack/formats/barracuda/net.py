"""The net of Barracuda layers that the lowering builds.

Every Barracuda shape has eight slots. An edge's rank decides which of them its axes take (`schema.SLOTS`).
"""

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

# These layers hold their constant operands as datasets. Any other reads a constant from a Load layer.
WITH_DATASETS = ("Conv2D", "Conv2DTrans", "Dense", "DepthwiseConv2D", "LSTM", "Normalization", "ScaleBias")
_FUSING = ("Conv2D", "Conv2DTrans", "Dense", "DepthwiseConv2D", "Normalization")
_FUSABLE = ("Relu", "Relu6", "Sigmoid", "Tanh")
# The type of a reshape that changes the rank but no slot, and so needs no layer.
ALIAS = "alias"
LARGEST_EXACT_INTEGER = 1 << 24  # f32 holds every integer up to this one
LARGEST = float(np.finfo(np.float32).max)


def slot(edge: Edge, axis: int) -> int:
    return SLOTS[len(edge.shape)][axis]


class Net(shared.Net):
    def __init__(self, build: Builder, batch: int | None) -> None:
        """`batch` is the prime that stands for a batch of any size."""
        super().__init__(build)
        self._batch = batch
        # Whether the graph tests for infinity. Only then are layers added to tell it from the largest float.
        self.tests_for_infinity = False
        # For each state of each LSTM: the memory that the LSTM sets, and the layer that reads that memory.
        self.memories: list[tuple[Edge, Edge]] = []

    def recurrent(self) -> set[Edge]:
        """The edges that keep the LSTMs in the net: they set their memories even if no result is read."""
        return {
            edge for memory, last in self.memories if memory.maker for edge in (memory.maker.output, last)
        }

    def is_free(self, size: int) -> bool:
        """Whether a size is a multiple of the batch size that is left open."""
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
        if numbers is not None and (abs(numbers.astype(float)) > LARGEST_EXACT_INTEGER).any():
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
        """Add an elementwise layer on edges of one rank, which broadcast.

        A scalar counts as a vector of one.
        """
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
        """Add `size` to the negative indexes, which in ONNX count from the end."""
        is_negative = self.pointwise("Less", indexes, self.number(0, indexes))
        # A Clip holds its bounds in f32, even in a file of f16 weights.
        lengths = self.activation("Clip", indexes, alpha=size, beta=size)
        return self.pointwise("Add", indexes, self.pointwise("Mul", is_negative, lengths))

    def joined(self, edges: Sequence[Edge], shape: Shape, axis: int) -> Edge:
        return self.op("Concat", edges, shape, axis=slot(edges[0], axis))

    def zeros(self, x: Edge, count: int) -> Edge:
        """A column of `count` zeros, computed from the first rows of x whatever their values are."""
        first = self.strided(x, [range(count), *[range(1)] * (len(x.shape) - 1)])
        assert first
        return self.pointwise("Less", first, first)

    def filled(self, number: float, shape: Shape, model_input: Edge) -> Edge:
        """A tensor full of `number`, with a batch axis whose size comes from `model_input` at run time."""
        axis = shape.index(model_input.shape[0])
        column = self.activation(
            "Clip", self.zeros(model_input, model_input.shape[0]), alpha=number, beta=number
        )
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
