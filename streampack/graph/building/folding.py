"""Shape inference and constant folding for one step."""

from collections.abc import Iterable
from functools import cache
from math import prod

import numpy as np
from onnx import TensorProto, checker, defs, helper, numpy_helper, shape_inference

from streampack.core.dtypes import DType
from streampack.graph import walk
from streampack.graph.building.evaluating import FOLDED, evaluate
from streampack.graph.building.wires import (
    UNKNOWN,
    Array,
    Sizes,
    Step,
    UnsupportedError,
    Value,
    Wire,
    is_small,
)
from streampack.graph.element_types import FROM_ONNX, TO_ONNX

_RESIZING = ("Resize", "Upsample")
# These ops only move numbers, so a known size stays known beside an unknown batch size.
_MOVING = walk.op_set("Cast Concat Gather Reshape Slice Split Squeeze Unsqueeze")
_ELEMENTWISE = walk.op_set("Add Div Max Min Mod Mul Sub")
_LONGEST_SHAPE = 64
_Type = tuple[DType, Sizes | None]
_MOST_REMEMBERED = 4096
_MOST_DESCRIBED = 5


class Inferences:
    """A cache for ONNX's shape inference, which is slow. A large graph repeats a few kinds of layer."""

    def __init__(self) -> None:
        self._cache: dict[object, list[_Type]] = {}

    def result_types(self, step: Step, count: int) -> list[_Type]:
        numbers = [wire.array if wire and _may_decide_a_shape(step, wire) else None for wire in step.inputs]
        operands = tuple(
            wire
            and (TO_ONNX[wire.dtype], wire.shape, None if array is None else (array.shape, array.tobytes()))
            for wire, array in zip(step.inputs, numbers, strict=True)
        )
        key = step.op, step.opset, count, operands, _as_key(step.attributes)
        if (types := self._cache.get(key)) is None:
            if len(self._cache) == _MOST_REMEMBERED:
                self._cache.clear()
            types = self._cache[key] = _infer(step, count, numbers)
        return types


def _as_key(value: object) -> object:
    """Attributes as a cache key in which 1 and 1.0 differ, as they do for ONNX."""
    if isinstance(value, dict):
        return tuple((name, _as_key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_as_key, value))
    # A key that equals no other, for tensors and the like.
    return (type(value), value) if isinstance(value, int | float | str | bytes) else object()


def _may_decide_a_shape(step: Step, wire: Wire) -> bool:
    return wire.is_constant and (_is_shape_like(wire) or (step.op in _RESIZING and is_small(wire.shape)))


def described(operands: Iterable[Wire | Value]) -> str:
    """The operands' types and shapes, as text for an error message."""

    def spelled(operand: Wire | Value) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in operand.shape or ())
        return f"{operand.dtype.name} [{'...' if operand.shape is None else sizes}]"

    texts = list(map(spelled, operands))
    return ", ".join(texts[:_MOST_DESCRIBED]) + (" and more" if texts[_MOST_DESCRIBED:] else "") or "none"


def _misfit(step: Step) -> UnsupportedError:
    if not defs.has(step.op, step.opset):
        return UnsupportedError(f"ONNX has no {step.op} in opset {step.opset}")
    schema = defs.get_schema(step.op, step.opset)
    for formal, wire in zip(schema.inputs, step.inputs, strict=False):
        if wire and not takes(formal, wire.dtype):
            return UnsupportedError(f"ONNX's {step.op} does not take {wire.dtype.name}")
    return UnsupportedError(
        f"as ONNX's {step.op}, its inputs do not fit each other or its attributes: "
        + described(filter(None, step.inputs))
    )


def takes(formal: defs.OpSchema.FormalParameter, dtype: DType) -> bool:
    return f"tensor({TensorProto.DataType.Name(TO_ONNX[dtype]).lower()})" in formal.types


def _infer(step: Step, count: int, numbers: list[Array | None]) -> list[_Type]:
    names = [f"i{index}" if wire else "" for index, wire in enumerate(step.inputs)]
    declared = cache(helper.make_tensor_type_proto)  # a wide Concat has few different ones
    types = {
        name: declared(TO_ONNX[wire.dtype], wire.shape)
        for name, wire in zip(names, step.inputs, strict=True)
        if wire
    }
    data = {f"i{at}": numpy_helper.from_array(array) for at, array in enumerate(numbers) if array is not None}
    try:
        node = helper.make_node(step.op, names, [f"o{index}" for index in range(count)], **step.attributes)
        inferred = shape_inference.infer_node_outputs(defs.get_schema(step.op, step.opset), node, types, data)
    except (shape_inference.InferenceError, checker.ValidationError, defs.SchemaError, TypeError, ValueError):
        raise _misfit(step) from None
    results = []
    for name in node.output:
        if name not in inferred or inferred[name].tensor_type.elem_type not in FROM_ONNX:
            raise UnsupportedError("its result is no tensor of numbers")
        found = inferred[name].tensor_type
        sizes = tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in found.shape.dim)
        if any(size is not None and size < 0 for size in sizes):
            raise _misfit(step)
        results.append((FROM_ONNX[found.elem_type], sizes if found.HasField("shape") else None))
    return results


def add_results(step: Step, count: int, inferences: Inferences) -> None:
    step.outputs += [Wire(*found, step.label, step) for found in inferences.result_types(step, count)]
    inputs = list(filter(None, step.inputs))
    if not all(wire.is_constant or not wire.dtype.is_float for wire in inputs):
        return
    if step.op not in FOLDED or not all(is_small(wire.shape) for wire in (*inputs, *step.outputs)):
        return
    if all(wire.is_constant for wire in inputs):
        _fold(step, inputs)
    else:
        _pass_hints(step, inputs)


def _is_shape_like(wire: Wire) -> bool:
    return (
        (wire.dtype.name in ("int32", "int64") or wire.shape == ())
        and len(wire.shape or ()) <= 2
        and is_small(wire.shape)
        and prod(size or 0 for size in wire.shape or ()) <= 2 * _LONGEST_SHAPE
    )


def _fold(step: Step, inputs: list[Wire]) -> None:
    results = evaluate(step, [wire.array if wire else None for wire in step.inputs])
    for wire, result in zip(step.outputs, results or (), strict=False):
        wire.numbers, wire.maker = result, None
        # A weight that is only reshaped or transposed keeps its name.
        wire.label = inputs[0].label if step.op in (*_MOVING, "Transpose") else wire.label
    for wire in inputs:
        wire.forget_numbers()


def _pass_hints(step: Step, inputs: list[Wire]) -> None:
    """Compute the known part of a step's results, when its inputs are partly known shapes."""
    if step.op not in _MOVING | _ELEMENTWISE or not all(
        _is_shape_like(wire) and wire.dtype.name in ("int32", "int64") for wire in (*inputs, *step.outputs)
    ):
        return
    if step.op in _MOVING - {"Concat"} and not all(wire.is_constant for wire in inputs[1:]):
        return
    unknown = [hint_of(wire) == UNKNOWN for wire in inputs]
    if all(mask.all() for mask in unknown):
        return
    results = evaluate(step, [hint_of(wire) if wire else None for wire in step.inputs])
    for wire, result in zip(step.outputs, results or (), strict=False):
        for mask in unknown if step.op in _ELEMENTWISE else ():
            result = np.where(mask, UNKNOWN, result)
        learn(wire, result)


def hint_of(wire: Wire) -> Array:
    """The numbers of a short wire of known shape, with UNKNOWN for those that are not known."""
    known = wire.array if wire.is_constant else wire.hint
    return (
        np.full([size or 0 for size in wire.shape or ()], UNKNOWN, wire.dtype.numpy())
        if known is None
        else known
    )


def learn(wire: Wire, numbers: Array) -> None:
    """Record numbers for a wire: as a constant if all of them are known, and otherwise as its hint."""
    if (numbers == UNKNOWN).any():
        wire.hint = numbers.astype(wire.dtype.numpy())
    else:
        wire.numbers, wire.maker = numbers.astype(wire.dtype.numpy()), None
