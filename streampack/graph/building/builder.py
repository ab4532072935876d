"""Adding steps to an ONNX graph. A value's transpose is put off until an op needs it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from streampack.core import dtypes
from streampack.core.dtypes import DType
from streampack.core.tensors import Tensor
from streampack.graph.building import folding, weights
from streampack.graph.building.wires import UNKNOWN, Order, Origin, Step, Value, Wire, inverse, is_small
from streampack.graph.element_types import TO_ONNX

INT64 = dtypes.BY_NAME["int64"]
# Python's integers, and lists of them, become int64 constants.
Operand = Wire | Value | int | Sequence[int] | None


def weight(tensor: Tensor, label: str) -> Wire:
    return Wire(tensor.dtype, tensor.shape, label, tensor=tensor)


class Builder:
    def __init__(self, *, keeps_limits: bool = False) -> None:
        # Set for a target that quantizes. A fake quantization then does not round, but sets `Wire.limits`.
        self.keeps_limits = keeps_limits
        self.steps: list[Step] = []
        # The name and the origin of the source node that is being translated.
        self.label, self.origin = "", Origin()
        self._transposed: dict[tuple[Wire, Order], Wire] = {}
        self._inferences = folding.Inferences()

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> Wire:
        return self.several(op, 1, *inputs, **attributes)[0]

    def several(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[Wire]:
        """Add an op that has `count` results."""
        step = Step(
            op, self.label, [None if given is None else self.wire(given) for given in inputs], attributes
        )
        return self.add(step, count)

    def add(self, step: Step, count: int) -> list[Wire]:
        step.origin = self.origin
        folding.add_results(step, count, self._inferences)
        self.steps.append(step)
        return step.outputs

    @contextmanager
    def adding_to(self, steps: list[Step]) -> Iterator[None]:
        """Within the block, new steps go into this list, which is that of a subgraph."""
        outer, self.steps, count = self.steps, steps, len(self._transposed)
        try:
            yield
        finally:
            self.steps = outer
            # Nothing outside the subgraph can read its results.
            newer = [self._transposed.popitem() for _ in range(len(self._transposed) - count)]
            self._transposed.update((key, wire) for key, wire in newer if wire.is_constant)

    def release(self) -> None:
        """Break the reference cycles between steps and wires, to free their memory before the next pass."""
        for step in self.steps:
            step.inputs.clear()
            step.outputs.clear()
        self.steps.clear()
        self._transposed.clear()

    def limited(self, wire: Wire, low: float, high: float) -> Wire:
        """Apply a fake quantization: clip an activation, but only record the limits of a weight."""
        bounds = (self.constant(bound, wire.dtype) for bound in (low, high))
        result = replace(wire) if wire.is_constant else self("Clip", wire, *bounds)
        result.limits = low, high
        return result

    def constant(self, numbers: Any, dtype: DType = INT64) -> Wire:
        with np.errstate(all="ignore"):
            array = np.asarray(numbers).astype(dtype.numpy())
        return Wire(dtype, array.shape, self.label, numbers=array)

    def wire(self, given: Operand, order: Order | None = None) -> Wire:
        """The value, transposed by `order`."""
        if isinstance(given, Wire):
            given = Value(given)
        elif not isinstance(given, Value):
            given = Value(self.constant(given))
        if given.order is None:
            return given.wire if order is None else self.transpose(given.wire, order)
        back = inverse(given.order)
        return self.transpose(given.wire, back if order is None else tuple(back[axis] for axis in order))

    def transpose(self, wire: Wire, order: Order) -> Wire:
        if order == tuple(range(len(order))):
            return wire
        if wire.shape is None:
            wire.shape = (None,) * len(order)
        if (wire, order) not in self._transposed:
            moved = self._transposed[wire, order] = self._transpose(wire, order)
            moved.is_shared, moved.limits = True, wire.limits
        return self._transposed[wire, order]

    def _transpose(self, wire: Wire, order: Order) -> Wire:
        sizes = [(wire.shape or ())[axis] for axis in order]
        if wire.tensor and not is_small(wire.shape) and (tensor := weights.transposed(wire.tensor, order)):
            return weight(tensor, wire.label)
        non_unit_axes = [axis for axis, size in zip(order, sizes, strict=True) if size != 1]
        if non_unit_axes == sorted(non_unit_axes) and sizes.count(None) <= 1 and 0 not in sizes:
            return self.reshape(wire, [-1 if size is None else size for size in sizes])
        return self("Transpose", wire, perm=order)

    def reshape(self, given: Operand, target: Operand) -> Wire:
        wire, sizes = self.wire(given), self.indexes(target)
        numbers = self.known(sizes)
        if numbers is not None and numbers.count(None) == 1 and -1 not in numbers and 0 not in numbers:
            sizes = self.constant([-1 if size is None else size for size in numbers])
        if wire.tensor and not is_small(wire.shape) and sizes.array is not None:
            rest = wire.tensor.count // max(1, abs(prod(sizes.array.tolist())))
            if tensor := weights.reshaped(
                wire.tensor, tuple(rest if size < 0 else size for size in sizes.array.tolist())
            ):
                return replace(weight(tensor, wire.label), limits=wire.limits)
        # Not every runtime has allowzero, so it is only set where a size may really be 0.
        may_be_zero = sizes.array is None or 0 in sizes.array
        result = self("Reshape", wire, sizes, **({"allowzero": 1} if may_be_zero else {}))
        return self.shaped(result, sizes)

    def shaped(self, wire: Wire, sizes: Wire) -> Wire:
        """Fill the gaps in the shape of `wire` with the numbers that are known of the vector `sizes`."""
        if (numbers := self.known(sizes)) is not None and not wire.is_constant:
            inferred = (
                wire.shape if wire.shape and len(wire.shape) == len(numbers) else (None,) * len(numbers)
            )
            wire.shape = tuple(
                found if found is not None or given == -1 else given
                for found, given in zip(inferred, numbers, strict=True)
            )
        return wire

    def known(self, vector: Wire) -> list[int | None] | None:
        """The numbers of a vector, with None for each unknown one. None if its length is unknown or large."""
        if not is_small(vector.shape):
            return None
        return [None if number == UNKNOWN else number for number in folding.hint_of(vector).ravel().tolist()]

    def shape(self, value: Value) -> Wire:
        result = self("Shape", value.wire)
        if value.wire.shape is not None:
            folding.learn(
                result, np.array([UNKNOWN if size is None else size for size in value.wire.shape], np.int64)
            )
        return self("Gather", result, inverse(value.order)) if value.order else result

    def cast(self, given: Operand, dtype: DType) -> Wire:
        wire = self.wire(given)
        return wire if wire.dtype == dtype else self("Cast", wire, to=TO_ONNX[dtype])

    def indexes(self, given: Operand) -> Wire:
        """The operand as the int64 vector that ONNX wants for shapes and axes."""
        wire = self.cast(given, INT64)
        return wire if wire.shape and len(wire.shape) == 1 else self("Reshape", wire, [-1])

    def join(self, *parts: Operand) -> Wire:
        return self("Concat", *map(self.indexes, parts), axis=0)

    def aligned(self, values: Sequence[Value]) -> tuple[list[Wire], Order | None]:
        """The values as wires that broadcast against each other, and the order of axes that they are in.

        Where the ranks allow, that is the pending order of the first non-constant value that has one.
        """
        order = next((value.order for value in values if value.order and not value.wire.is_constant), None)
        if order is None or any(value.shape is None or value.rank > len(order) for value in values):
            return [self.wire(value) for value in values], None
        wires = []
        for value in values:
            if 0 < value.rank < len(order):
                value = Value(self("Unsqueeze", value, list(range(len(order) - value.rank))))
            wires.append(self.wire(value, order) if value.rank else value.wire)
        return wires, order
