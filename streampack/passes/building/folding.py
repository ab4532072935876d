"""What is known about a step's results: their shapes from ONNX's inference, and small values."""

from math import prod

import numpy as np
from onnx import NodeProto, ValueInfoProto, checker, defs, helper, numpy_helper, shape_inference

from streampack.model import dtypes, graph
from streampack.passes.building.wires import UNKNOWN, Array, Step, UnsupportedError, Wire, is_small

_RANDOM = graph.op_set("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
_RESIZING = ("Resize", "Upsample")
# These keep unknown numbers apart from known ones, so a size survives beside an unknown batch.
_MOVING = graph.op_set("Cast Concat Gather Reshape Slice Split Squeeze Unsqueeze")
_ELEMENTWISE = graph.op_set("Add Div Max Min Mod Mul Sub")
_LONGEST_SHAPE = 64


def add_results(step: Step, count: int) -> None:
    inputs = {f"i{index}": wire for index, wire in enumerate(step.inputs) if wire}
    names = [f"i{index}" if wire else "" for index, wire in enumerate(step.inputs)]
    node = helper.make_node(step.op, names, [f"o{index}" for index in range(count)], **step.attributes)
    types = {
        name: helper.make_tensor_type_proto(wire.dtype.onnx, wire.shape) for name, wire in inputs.items()
    }
    data = {
        name: numpy_helper.from_array(wire.array)
        for name, wire in inputs.items()
        if (_is_shape_like(wire) or (step.op in _RESIZING and is_small(wire.shape)))
        and wire.array is not None
    }
    try:
        inferred = shape_inference.infer_node_outputs(defs.get_schema(step.op, step.opset), node, types, data)
    except (shape_inference.InferenceError, checker.ValidationError, defs.SchemaError) as error:
        said = str(error).partition("\n")[0].rpartition("] ")[2]
        raise UnsupportedError(f"ONNX's {step.op} does not take its inputs ({said})") from None
    for name in node.output:
        if name not in inferred or inferred[name].tensor_type.elem_type not in dtypes.BY_ONNX:
            raise UnsupportedError("its result is no tensor of numbers")
        found = inferred[name].tensor_type
        sizes = tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in found.shape.dim)
        shape = sizes if found.HasField("shape") else None
        step.outputs.append(Wire(dtypes.BY_ONNX[found.elem_type], shape, step.label, step))
    # The evaluator lacks the flattening that these did before opset 13.
    is_old_softmax = step.op in ("Hardmax", "LogSoftmax", "Softmax") and step.opset < 13
    if (
        step.op not in _RANDOM
        and not is_old_softmax
        and all(is_small(wire.shape) for wire in (*inputs.values(), *step.outputs))
    ):
        _evaluate(step, node, inputs)


def _is_shape_like(wire: Wire) -> bool:
    is_short = is_small(wire.shape) and prod(size or 0 for size in wire.shape or ()) <= 2 * _LONGEST_SHAPE
    return (
        is_short
        and len(wire.shape or ()) <= 2
        and (wire.dtype.name in ("int32", "int64") or wire.shape == ())
    )


def _evaluate(step: Step, node: NodeProto, inputs: dict[str, Wire]) -> None:
    if all(wire.is_constant for wire in inputs.values()):
        for wire, result in zip(
            step.outputs, _run(step, node, {name: wire.array for name, wire in inputs.items()}), strict=True
        ):
            wire.numbers, wire.maker = result.astype(wire.dtype.numpy()), None
            # A weight that is only reshaped or transposed keeps its name.
            wire.label = (
                next(iter(inputs.values())).label if step.op in (*_MOVING, "Transpose") else wire.label
            )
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
    for wire, result in zip(step.outputs, _run(step, node, hints), strict=True):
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


def _run(step: Step, node: NodeProto, feeds: dict[str, Array] | dict[str, Array | None]) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

    # For a lone node, the evaluator would ignore the opset.
    inputs, outputs = ([ValueInfoProto(name=name) for name in names] for names in (feeds, node.output))
    body = helper.make_graph([node], "folded", inputs, outputs)
    try:
        with np.errstate(all="ignore"):
            return list(map(np.asarray, ReferenceEvaluator(body, opsets={"": step.opset}).run(None, feeds)))
    except Exception as error:  # each op fails in its own way
        raise UnsupportedError(f"its constant inputs are not valid ({error!s:.100})") from None
