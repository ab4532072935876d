"""Following the values that f16 cannot hold, from where they arise to the op that bounds them.

A mask of -3.4e38 stays f32 up to its Softmax, and a variance with its epsilon up to the division.
Clamping such constants instead would change results without a word.
"""

from collections.abc import Collection
from math import prod

import numpy as np
from onnx import AttributeProto, TensorProto

from streampack.core import dtypes
from streampack.core.statistics import ValueStatistics
from streampack.graph import walk
from streampack.graph.channels import uses
from streampack.graph.constants import (
    MAX_SMALL_CONSTANT,
    Need,
    Tensors,
    is_tiny,
    need_of,
    need_of_constant,
    numbers_of,
)
from streampack.graph.dataflow import NOT_A_TENSOR, UNKNOWN, Op, Scope, Value
from streampack.graph.element_types import FROM_ONNX
from streampack.graph.half.scalars import computed_scalars
from streampack.graph.keeping import is_harmed
from streampack.graph.purposes import Purpose, Purposes
from streampack.recipes.kernels.measuring import measure

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BFLOAT16, UNKNOWN, NOT_A_TENSOR)
# f16 has every integer up to 2048.
_WIDE_INTEGERS = (
    TensorProto.INT16,
    TensorProto.UINT16,
    TensorProto.INT32,
    TensorProto.UINT32,
    TensorProto.INT64,
    TensorProto.UINT64,
)

# The results of these ops are taken to fit f16, whatever their inputs are.
_BOUNDED = walk.op_set("Cos Erf Exp HardSigmoid Hardmax Sigmoid Sign Sin Softmax Softsign Tanh")
_BOUNDED_FAMILIES = ("Attention", "Norm", "Softmax")
# These ops pass a need for precision on to their results, unless they mix in an ordinary value.
_PROPAGATING = walk.op_set("""
    Abs Add Cast CastLike Clip Concat Div Einsum Expand Flatten Gather Identity MatMul Max Min Mod Mul Neg Pad
    Pow Reciprocal ReduceMean ReduceSum Reshape Resize Slice Split Sqrt Squeeze Sub Tile Transpose Unsqueeze
    Where
""")


class Needs:
    def __init__(self, main: Scope, tensors: Tensors, kept: Collection[str], purposes: Purposes) -> None:
        self._tensors, self._scores = tensors, purposes.scores
        self._of: dict[Value, Need] = {}
        # The ops that make or read a value that f16 cannot hold, each with the greatest such need.
        self.ops: dict[Op, Need] = {}
        # Values that depend on no input.
        self.fixed: set[Value] = set()
        for value in main.all_values():
            if value.constant and value.type in _FLOATS:
                self.fixed.add(value)
                self._of[value] = _need_of_constant(value, tensors, kept)
                if _is_too_coarse(value, tensors, purposes):
                    self._raise(value, Need.PRECISION)
        scalars = computed_scalars(main, tensors)
        for op, result in scalars.items():
            self.fixed.update(filter(None, op.outputs))
            self._raise(op.outputs[0], need_of([result]))
        self._follow(main)
        self.ops = dict.fromkeys(scalars, Need.PRECISION) | self.ops

    def _need(self, value: Value | None) -> Need:
        return self._of.get(value, Need.NONE) if value else Need.NONE

    def _raise(self, value: Value | None, need: Need) -> bool:
        if value is None or value.type not in _FLOATS or need <= self._need(value):
            return False
        self._of[value] = need
        return True

    def _follow(self, scope: Scope) -> None:
        for op in scope.ops:
            if op.subgraphs:
                self._follow_into(op)
                continue
            read = [value for value in op.inputs if value and value.type in _FLOATS]
            is_derived = read and all(value in self.fixed for value in read) and op.kind in _PROPAGATING
            if (is_derived and op.kind != "Gather") or op.kind == "ConstantOfShape":
                self.fixed.update(filter(None, op.outputs))
            made = max(_own_need(op, self._tensors), self._propagated(op, read))
            for value in op.outputs:
                self._raise(value, made)
            if need := max([made, *map(self._need, read)]):
                self.ops[op] = need

    def _propagated(self, op: Op, read: list[Value]) -> Need:
        needs = [self._need(value) for value in read]
        if op.kind in _BOUNDED or (
            any(family in op.kind for family in _BOUNDED_FAMILIES) and op.kind != "LogSoftmax"
        ):
            return Need.NONE
        # A huge bound of a Clip only means "no bound". An epsilon as its lower bound does reach the result.
        is_limit = [op.kind == "Clip" and value is not op.inputs[0] for value in read]
        if any(need == Need.RANGE and not limit for need, limit in zip(needs, is_limit, strict=True)):
            return Need.RANGE
        # A softmax depends on the differences between scores, which f16 loses once a large bias is added.
        if Need.PRECISION in needs and self._scores.intersection(op.outputs) and op.kind in _PROPAGATING:
            return Need.PRECISION
        if Need.PRECISION not in needs or op.kind not in _PROPAGATING:
            return Need.NONE
        is_mixed = any(not need and value not in self.fixed for value, need in zip(read, needs, strict=True))
        adds_epsilon = op.kind in ("Add", "Clip", "Max", "Min") and any(
            need and value in self.fixed for value, need in zip(read, needs, strict=True)
        )
        return Need.PRECISION if adds_epsilon or not is_mixed else Need.NONE

    def _follow_into(self, op: Op) -> None:
        for scope in op.subgraphs:
            for outer, inner in zip(op.inputs, scope.inputs, strict=False):
                self._raise(inner, self._need(outer))
            # The outputs of one iteration are the inputs of the next, so repeat until no need grows.
            carried = scope.inputs[1:] if op.kind == "Loop" else scope.inputs
            turns = list(zip(carried, scope.outputs, strict=False))
            self._follow(scope)
            while sum(self._raise(start, self._need(end)) for start, end in turns):
                self._follow(scope)
            for inner, outer in zip(scope.outputs[::-1], op.outputs[::-1], strict=False):
                self._raise(outer, self._need(inner))
        # A loop with no iterations returns its inputs.
        for before, after in zip(op.inputs[2:] if op.kind == "Loop" else (), op.outputs, strict=False):
            self._raise(after, self._need(before))


def _need_of_constant(value: Value, tensors: Tensors, kept: Collection[str]) -> Need:
    assert value.constant
    name, sizes = walk.placeholder_name(value.constant), value.constant.dims
    is_weight = prod(sizes) > MAX_SMALL_CONSTANT and all(
        axis is not None for _, axis in uses(value, len(sizes))
    )
    if is_weight and name is not None and name not in kept:
        return Need.PRECISION if is_tiny(tensors[name].source) else Need.NONE
    return need_of_constant(value.constant, tensors)


def _is_too_coarse(value: Value, tensors: Tensors, purposes: Purposes) -> bool:
    """Whether f16 would harm a constant that is a mask or a divisor."""
    assert value.constant
    if not (found := [kind for kind in (Purpose.MASK, Purpose.DIVISOR) if value in purposes.values[kind]]):
        return False
    statistics = ValueStatistics()
    for part in numbers_of(value.constant, tensors):
        with np.errstate(over="ignore"):
            halves = part.astype(np.float16)
        statistics = statistics.plus(measure(part.view(np.uint8).data, FROM_ONNX[value.type], halves))
    return any(is_harmed(purpose, statistics, dtypes.F16) for purpose in found)


def _own_need(op: Op, tensors: Tensors) -> Need:
    first = op.inputs[0] if op.inputs else None
    if op.kind in ("Range", "CumSum", "CumProd", "ReduceSumSquare"):
        return Need.PRECISION
    if op.kind in ("Cast", "CastLike"):
        if not first or first.type not in _WIDE_INTEGERS:
            return Need.NONE
        return max(Need.PRECISION, need_of_constant(first.constant, tensors) if first.constant else Need.NONE)
    # The squares of a variance overflow f16 from 256 on.
    is_square = op.kind == "Pow" or (op.kind == "Mul" and len(set(op.inputs)) == 1)
    if is_square and any(
        reader.kind.startswith("Reduce") for made in op.outputs if made for reader, _ in made.readers
    ):
        return Need.PRECISION
    for attribute in op.node.attribute if op.kind in ("ConstantOfShape", "Pad", "Clip") else ():
        if attribute.type == AttributeProto.TENSOR:
            return need_of_constant(attribute.t, tensors)
        if attribute.name == "value" or (attribute.name == "min" and attribute.f > 0):
            return need_of([np.array([attribute.f])])
    return Need.NONE
