"""An ONNX graph as steps with fixed shapes, its constants and batch norms folded. Lowerings start there."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, checker, helper, inliner, numpy_helper

from streampack.errors import ConversionError, UsageError
from streampack.model import dtypes, graph
from streampack.model.dtypes import F32
from streampack.model.files import InputFile
from streampack.model.layouts import Literal
from streampack.model.model import Model
from streampack.model.tensors import View
from streampack.passes.building import linear, weights
from streampack.passes.building.builder import Builder, weight
from streampack.passes.building.finishing import needed
from streampack.passes.building.wires import OPSET, Faults, Step, UnsupportedError, Value, Wire, is_small

# With fixed shapes, these usually leave nothing to run.
_OF_SHAPES = graph.op_set("Equal Floor Mod Range Size Where")
# The opsets from which ONNX infers what the runtimes always did: negative axes, and dropping a window that
# starts in the padding.
_INFERRED_FROM = dict.fromkeys(
    graph.op_set("ArgMax ArgMin Concat Flatten Gather Split Squeeze Unsqueeze"), 11
) | dict.fromkeys(("AveragePool", "MaxPool"), 22)


class Replayed(NamedTuple):
    build: Builder
    steps: list[Step]
    inputs: dict[str, Wire]
    outputs: dict[str, Wire]  # without those that a fault kept from being made
    faults: Faults


def replay(
    model: Model, file: InputFile, supported: Collection[str], *, keeps_limits: bool = False, batch: int = 1
) -> Replayed:
    """`supported` are the ops that the caller can lower, for judging those that come after a fault."""
    assert model.graph
    return _Replay(model, _inlined(model.graph), file, Builder(keeps_limits=keeps_limits), batch).run(
        supported
    )


def open_batches(model: ModelProto) -> dict[str, str]:
    """The inputs whose first size is left open, each with the name of that size."""
    shapes = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    return {name: sizes[0].dim_param for name, sizes in shapes.items() if sizes and sizes[0].dim_value <= 0}


def _inlined(model: ModelProto) -> ModelProto:
    try:
        return inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, IndexError, checker.ValidationError) as error:
        raise ConversionError(f"ONNX cannot inline the model's functions: {error!s:.200}") from None


class _Replay:
    def __init__(self, model: Model, proto: ModelProto, file: InputFile, build: Builder, batch: int) -> None:
        self._batch = batch
        self.model, self.body, self.file, self.build = model, proto.graph, file, build
        self._opset = graph.default_opset(proto) or OPSET
        self._wires: dict[str, Wire] = {}
        self._readers = Counter(info.name for info in self.body.output)
        self._nodes = []
        for node in reversed(self.body.node):
            if any(name in self._readers for name in node.output[:] if name):
                self._nodes.append(node)
                self._readers.update(graph.values_read(node))

    def run(self, supported: Collection[str]) -> Replayed:
        faults = Faults()
        for tensor in (tensor for tensor in self.body.initializer if tensor.name in self._readers):
            try:
                self._keep(tensor.name, self.constant(tensor, tensor.name))
            except UnsupportedError as cause:
                faults.add("an initializer", tensor.name, cause)
        given = [
            info for info in self.body.input if info.name in self._readers and info.name not in self._wires
        ]
        inputs = {info.name: self._keep(info.name, self._input(info)) for info in given}
        for node in reversed(self._nodes):
            self.build.label = next(filter(None, node.output[:]))
            is_standard = node.domain in graph.DEFAULT_DOMAINS
            try:
                if not is_standard or any(map(graph.subgraphs, node.attribute[:])):
                    raise UnsupportedError
                if all(name in self._wires for name in node.input[:] if name):
                    self._add(node)
                elif not faults:
                    raise UnsupportedError("it reads a value that is sparse, or that nothing makes")
                elif not any(node.op_type in ops for ops in (supported, _SHORTCUTS, _OF_SHAPES)):
                    raise UnsupportedError
            except UnsupportedError as cause:
                faults.add(
                    node.op_type if is_standard else f"{node.domain}.{node.op_type}", node.output[0], cause
                )
        outputs = {info.name: self._wires[info.name] for info in self.body.output if info.name in self._wires}
        if not faults and (lost := [info.name for info in self.body.output if info.name not in outputs]):
            raise ConversionError(f"nothing in the graph makes its output {lost[0]!r}")
        steps = self.build.steps if faults else needed(self.build.steps, set(outputs.values()))
        return Replayed(
            self.build, [step for step in steps if not step.outputs[0].is_constant], inputs, outputs, faults
        )

    def _keep(self, name: str, wire: Wire) -> Wire:
        wire.is_shared |= self._readers[name] > 1
        wire.limits = self.model.limits.get(name, wire.limits)
        self._wires[name] = wire
        return wire

    def constant(self, tensor: TensorProto, label: str) -> Wire:
        if name := graph.placeholder_name(tensor):
            return weight(self.model.tensors[name].source, name)
        if tensor.data_type not in dtypes.BY_ONNX:
            raise UnsupportedError("it holds no numbers")
        numbers = numpy_helper.to_array(tensor)
        return Wire(dtypes.BY_ONNX[tensor.data_type], numbers.shape, label, numbers=numbers)

    def _input(self, info: ValueInfoProto) -> Wire:
        kind = info.type.tensor_type
        sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in kind.shape.dim]
        if kind.elem_type not in dtypes.BY_ONNX:
            raise ConversionError(f"the input {info.name!r} is no tensor of numbers")
        if not kind.HasField("shape") or None in sizes[1:]:
            raise UsageError(
                f"this target needs fixed shapes; give one with --input-node '{info.name}=1,...'"
            )
        return Wire(dtypes.BY_ONNX[kind.elem_type], tuple(size or self._batch for size in sizes), info.name)

    def _add(self, node: NodeProto) -> None:
        names = node.output[:]
        while not self._readers[names[-1]] and node.op_type not in ("Split", "TopK"):
            names.pop()
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute[:]}
        inputs = [self._wires[name] if name else None for name in node.input[:]]
        opset = max(self._opset, _INFERRED_FROM.get(node.op_type, 0))
        if node.op_type == "Gemm" and any(wire and len(wire.shape or ()) != 2 for wire in inputs[:2]):
            raise UnsupportedError("an operand is no matrix")
        step = Step(node.op_type, self.build.label, inputs, attributes, opset=opset)
        try:
            shortcut = _SHORTCUTS.get(step.op) if len(names) == 1 else None
            result = shortcut and shortcut(self, step, *filter(None, inputs))
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise UnsupportedError(f"its inputs or attributes are not valid: {error!s:.80}") from error
        for name, wire in zip(names, [result] if result else self.build.add(step, len(names)), strict=True):
            if wire.shape is None or None in wire.shape:
                raise UnsupportedError("the shape of its result depends on values")
            if wire.maker is step:
                wire.label = name or step.label
            self._keep(name, wire)


def _large(wire: Wire) -> View | None:
    return None if is_small(wire.shape) else wire.view


def _same(replay: _Replay, step: Step, x: Wire, *others: Wire) -> Wire | None:
    is_training = len(others) > 1 and (others[1].array is None or others[1].array.any())
    return None if is_training else x


def _constant(replay: _Replay, step: Step) -> Wire | None:
    return replay.constant(step.attributes["value"], step.label) if "value" in step.attributes else None


def _filled(replay: _Replay, step: Step, *inputs: Wire) -> Wire | None:
    """ConstantOfShape, or Expand of one number."""
    if step.op == "Expand":
        number = inputs[0]
    else:
        given = step.attributes.get("value")
        number = replay.constant(given, step.label) if given else replay.build.constant(0, F32)
    if number.array is None or number.array.size != 1 or inputs[-1].array is None:
        return None
    shape = np.broadcast_shapes(number.array.shape if step.op == "Expand" else (), inputs[-1].array.tolist())
    return weight(View(number.dtype, shape, replay.file, 0, Literal(number.array.tobytes())), step.label)


def _shape(replay: _Replay, step: Step, x: Wire) -> Wire:
    return replay.build.constant((x.shape or ())[step.attributes.get("start") : step.attributes.get("end")])


def _moved(replay: _Replay, step: Step, x: Wire, *_: Wire) -> Wire | None:
    if not x.is_constant:
        return None
    if step.op == "Transpose":
        return replay.build.transpose(
            x, tuple(step.attributes.get("perm") or range(len(x.shape or ()))[::-1])
        )
    (result,) = replay.build.add(step, 1)
    view = _large(x)
    view = view and weights.reshaped(view, tuple(size or 0 for size in result.shape or ()))
    return (
        replace(weight(view, x.label) if view else result, limits=x.limits)
        if view or result.is_constant
        else result
    )


def _cast(replay: _Replay, step: Step, x: Wire) -> Wire | None:
    dtype = dtypes.BY_ONNX.get(step.attributes["to"])
    if dtype == F32 and (view := _large(x)) and (view := weights.scaled(view, 0, np.ones(1))):
        return weight(view, x.label)
    return x if dtype == x.dtype else None


def _quantize(replay: _Replay, step: Step, x: Wire, scale: Wire, zero: Wire | None = None) -> Wire | None:
    """With the DequantizeLinear that follows, it is a fake quantization."""
    if not replay.build.keeps_limits or x.array is not None or scale.array is None:
        return None
    if (zero and zero.array is None) or (scale.array.size > 1 and not x.is_constant):
        return None
    integers = np.iinfo(zero.dtype.numpy() if zero else np.uint8)
    middle: Any = zero.array.astype(float) if zero and zero.array is not None else 0
    low, high = ((end - middle) * scale.array for end in (integers.min, integers.max))
    return replay.build.limited(x, float(np.min(low)), float(np.max(high)))


def _dequantize(replay: _Replay, step: Step, x: Wire, scale: Wire, zero: Wire | None = None) -> Wire | None:
    if x.limits and x.dtype.is_float:
        return x
    view, middle = _large(x), zero.array if zero else 0
    if not view or x.dtype.bits < 8 or scale.array is None or middle is None or scale.array.ndim > 1:
        return None
    factors, axis = scale.array.astype(np.float32).ravel(), step.attributes.get("axis", 1) % len(view.shape)
    view = weights.scaled(view, axis, factors, -factors * np.ravel(middle).astype(np.float32))
    return weight(view, x.label) if view else None


def _arithmetic(replay: _Replay, step: Step, first: Wire, second: Wire) -> Wire | None:
    build = replay.build
    for x, other in ((first, second), (second, first))[: 2 if step.op in ("Add", "Mul") else 1]:
        numbers = linear.per_channel(Value(x), Value(other))
        if numbers is not None and step.op in ("Add", "Sub"):
            is_sum = step.op == "Add"
            return linear.fold_offset(
                build, Value(x), numbers if is_sum else -numbers, other if is_sum else None
            ).wire
        if numbers is not None and step.op == "Mul" and linear.fold_factor(build, Value(x), numbers):
            return x
        view = _large(x)
        if (
            step.op == "Mul"
            and view
            and x.dtype == F32
            and not x.limits
            and (factors := other.array) is not None
        ):
            sizes = (1,) * (len(view.shape) - factors.ndim) + factors.shape
            axis = int(np.argmax(sizes))
            is_along_axis = len(sizes) == len(view.shape) and factors.size == sizes[axis] in (
                1,
                view.shape[axis],
            )
            if is_along_axis and (view := weights.scaled(view, axis, factors.ravel())):
                return weight(view, x.label)
    return None


def _batch_norm(replay: _Replay, step: Step, x: Wire, *vectors: Wire) -> Wire | None:
    """Folded, or else left as a step of its own with a factor and an offset."""
    build, arrays = replay.build, [vector.array for vector in vectors]
    if step.attributes.get("training_mode") or any(array is None or array.ndim != 1 for array in arrays):
        raise UnsupportedError("it trains, or its statistics are not constant vectors")
    scale, offset, mean, variance = (np.asarray(array, np.float64) for array in arrays)
    with np.errstate(all="ignore"):
        factors = scale / np.sqrt(variance + step.attributes.get("epsilon", 1e-5))
        factor, shift = (build.constant(numbers, F32) for numbers in (factors, offset - mean * factors))
    numbers = [linear.per_channel(Value(x), Value(vector), 1) for vector in (factor, shift)]
    if numbers[0] is not None and numbers[1] is not None and linear.fold_factor(build, Value(x), numbers[0]):
        return linear.fold_offset(build, Value(x), numbers[1]).wire
    factor.label, shift.label = vectors[0].label, vectors[1].label
    step.inputs[1:] = factor, shift
    step.outputs.append(Wire(x.dtype, x.shape, step.label, step))
    build.steps.append(step)
    return step.outputs[0]


def _layer_norm(replay: _Replay, step: Step, x: Wire, scale: Wire, *offset: Wire) -> Wire:
    build, rank = replay.build, len(x.shape or ())
    # Only the result may have the node's name, since --ranges goes by that.
    build.label, axes = f"{step.label}/part", list(range(rank)[step.attributes.get("axis", -1) :])
    centred = build("Sub", x, build("ReduceMean", x, axes))
    epsilon = build.constant(step.attributes.get("epsilon", 1e-5), x.dtype)
    spread = build("Sqrt", build("Add", build("ReduceMean", build("Mul", centred, centred), axes), epsilon))
    result = build("Mul", build("Div", centred, spread), scale)
    result = build("Add", result, *offset) if offset else result
    result.label = step.label
    return result


def _plain_gemm(replay: _Replay, step: Step, *inputs: Wire) -> Wire | None:
    """So that what follows can be folded into it."""
    if step.op == "MatMul" and all(len(wire.shape or ()) == 2 and wire.dtype.is_float for wire in inputs):
        return replay.build("Gemm", *inputs)
    return None


_SHORTCUTS: dict[str, Callable[..., Wire | None]] = {
    **dict.fromkeys(("Identity", "Dropout"), _same),
    **dict.fromkeys(("ConstantOfShape", "Expand"), _filled),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"), _moved),
    **dict.fromkeys(("Add", "Mul", "Sub"), _arithmetic),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Constant": _constant,
    "DequantizeLinear": _dequantize,
    "LayerNormalization": _layer_norm,
    "MatMul": _plain_gemm,
    "QuantizeLinear": _quantize,
    "Shape": _shape,
}
