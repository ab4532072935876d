"""What is known about a step's results: their shapes from ONNX's inference, and small values."""

from contextlib import suppress
from functools import cache
from math import prod

import numpy as np
from onnx import NodeProto, ValueInfoProto, checker, defs, helper, numpy_helper, shape_inference

from streampack.model import dtypes, graph
from streampack.model.dtypes import DType
from streampack.passes.building.wires import UNKNOWN, Array, Sizes, Step, UnsupportedError, Wire, is_small

_RANDOM = graph.op_set("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
_RESIZING = ("Resize", "Upsample")
# These keep unknown numbers apart from known ones, so a size survives beside an unknown batch.
_MOVING = graph.op_set("Cast Concat Gather Reshape Slice Split Squeeze Unsqueeze")
_ELEMENTWISE = graph.op_set("Add Div Max Min Mod Mul Sub")
_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze")
_LONGEST_SHAPE = 64
_Type = tuple[DType, Sizes | None]
_MOST_REMEMBERED = 4096


class Inferences:
    """A large graph repeats a few layers, and ONNX takes long for each question."""

    def __init__(self) -> None:
        self._answers: dict[object, list[_Type]] = {}

    def result_types(self, step: Step, count: int) -> list[_Type]:
        numbers = [wire.array if wire and _may_decide_a_shape(step, wire) else None for wire in step.inputs]
        operands = tuple(
            wire and (wire.dtype.onnx, wire.shape, None if array is None else (array.shape, array.tobytes()))
            for wire, array in zip(step.inputs, numbers, strict=True)
        )
        question = step.op, step.opset, count, operands, _spelled(step.attributes)
        if (answer := self._answers.get(question)) is None:
            if len(self._answers) == _MOST_REMEMBERED:
                self._answers.clear()
            answer = self._answers[question] = _infer(step, count, numbers)
        return answer


def _spelled(value: object) -> object:
    """As a key in which 1 and 1.0 differ, as they do for ONNX."""
    if isinstance(value, dict):
        return tuple((name, _spelled(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_spelled, value))
    # A key that equals no other, for tensors and the like.
    return (type(value), value) if isinstance(value, int | float | str | bytes) else object()


def _may_decide_a_shape(step: Step, wire: Wire) -> bool:
    return wire.is_constant and (_is_shape_like(wire) or (step.op in _RESIZING and is_small(wire.shape)))


def _named_inputs(step: Step) -> dict[str, Wire]:
    return {f"i{index}": wire for index, wire in enumerate(step.inputs) if wire}


def _node(step: Step, count: int) -> NodeProto:
    names = [f"i{index}" if wire else "" for index, wire in enumerate(step.inputs)]
    return helper.make_node(step.op, names, [f"o{index}" for index in range(count)], **step.attributes)


def _infer(step: Step, count: int, numbers: list[Array | None]) -> list[_Type]:
    node = _node(step, count)
    declared = cache(helper.make_tensor_type_proto)  # a wide Concat has few different ones
    types = {name: declared(wire.dtype.onnx, wire.shape) for name, wire in _named_inputs(step).items()}
    data = {f"i{at}": numpy_helper.from_array(array) for at, array in enumerate(numbers) if array is not None}
    try:
        inferred = shape_inference.infer_node_outputs(defs.get_schema(step.op, step.opset), node, types, data)
    except (shape_inference.InferenceError, checker.ValidationError, defs.SchemaError) as error:
        said = str(error).partition("\n")[0].rpartition("] ")[2]
        raise UnsupportedError(f"ONNX's {step.op} does not take its inputs ({said})") from None
    results = []
    for name in node.output:
        if name not in inferred or inferred[name].tensor_type.elem_type not in dtypes.BY_ONNX:
            raise UnsupportedError("its result is no tensor of numbers")
        found = inferred[name].tensor_type
        sizes = tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in found.shape.dim)
        results.append((dtypes.BY_ONNX[found.elem_type], sizes if found.HasField("shape") else None))
    return results


def add_results(step: Step, count: int, inferences: Inferences) -> None:
    step.outputs += [Wire(*found, step.label, step) for found in inferences.result_types(step, count)]
    inputs = list(filter(None, step.inputs))
    if not all(wire.is_constant or not wire.dtype.is_float for wire in inputs):
        return
    # The evaluator lacks the flattening that these did before opset 13.
    is_old_softmax = step.op in ("Hardmax", "LogSoftmax", "Softmax") and step.opset < 13
    if (
        step.op not in _RANDOM
        and not is_old_softmax
        and all(is_small(wire.shape) for wire in (*inputs, *step.outputs))
    ):
        _evaluate(step, _named_inputs(step))


def _is_shape_like(wire: Wire) -> bool:
    return (
        (wire.dtype.name in ("int32", "int64") or wire.shape == ())
        and len(wire.shape or ()) <= 2
        and is_small(wire.shape)
        and prod(size or 0 for size in wire.shape or ()) <= 2 * _LONGEST_SHAPE
    )


def _evaluate(step: Step, inputs: dict[str, Wire]) -> None:
    if all(wire.is_constant for wire in inputs.values()):
        for wire, result in zip(
            step.outputs, _run(step, {name: wire.array for name, wire in inputs.items()}), strict=True
        ):
            wire.numbers, wire.maker = result.astype(wire.dtype.numpy()), None
            # A weight that is only reshaped or transposed keeps its name.
            wire.label = (
                next(iter(inputs.values())).label if step.op in (*_MOVING, "Transpose") else wire.label
            )
        for wire in inputs.values():
            wire.forget_numbers()
        return
    wires = [*inputs.values(), *step.outputs]
    if step.op not in _MOVING | _ELEMENTWISE or not all(
        _is_shape_like(wire) and not wire.dtype.is_float for wire in wires
    ):
        return
    if step.op in _MOVING - {"Concat"} and not all(wire.is_constant for wire in list(inputs.values())[1:]):
        return
    if any(wire.dtype.name not in ("int32", "int64") for wire in wires):
        return
    hints = {name: hint_of(wire) for name, wire in inputs.items()}
    if all((hint == UNKNOWN).all() for hint in hints.values()):
        return
    for wire, result in zip(step.outputs, _run(step, hints), strict=True):
        for hint in hints.values() if step.op in _ELEMENTWISE else ():
            result = np.where(hint == UNKNOWN, UNKNOWN, result)
        learn(wire, result)


def hint_of(wire: Wire) -> Array:
    """For a short wire of known shape."""
    known = wire.array if wire.is_constant else wire.hint
    return (
        np.full([size or 0 for size in wire.shape or ()], UNKNOWN, wire.dtype.numpy())
        if known is None
        else known
    )


def learn(wire: Wire, numbers: Array) -> None:
    if (numbers == UNKNOWN).any():
        wire.hint = numbers.astype(wire.dtype.numpy())
    else:
        wire.numbers, wire.maker = numbers.astype(wire.dtype.numpy()), None


def _run(step: Step, feeds: dict[str, Array] | dict[str, Array | None]) -> list[Array]:
    # Most small weights take only these, and the evaluator is slow to import and to set up.
    first, shape = feeds.get("i0"), step.outputs[0].shape
    if first is not None and step.op == "Transpose" and (order := step.attributes.get("perm")):
        with suppress(ValueError):
            return [first.transpose(order)]
    if first is not None and step.op in _RESHAPING and shape is not None:
        with suppress(ValueError):
            return [first.reshape([size or 0 for size in shape])]

    from onnx.reference import ReferenceEvaluator

    node = _node(step, len(step.outputs))
    # For a lone node, the evaluator would ignore the opset.
    inputs, outputs = ([ValueInfoProto(name=name) for name in names] for names in (feeds, node.output))
    body = helper.make_graph([node], "folded", inputs, outputs)
    try:
        with np.errstate(all="ignore"):
            return list(map(np.asarray, ReferenceEvaluator(body, opsets={"": step.opset}).run(None, feeds)))
    except Exception as error:  # each op fails in its own way
        raise UnsupportedError(f"its constant inputs are not valid ({error!s:.100})") from None
