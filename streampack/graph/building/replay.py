"""Rebuilding an ONNX graph as steps with fixed shapes, and with its constants and batch norms folded.

Every lowering starts from these steps.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, checker, helper, inliner

from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, UsageError
from streampack.core.model import Model
from streampack.graph import walk
from streampack.graph.building.builder import Builder
from streampack.graph.building.context import Context
from streampack.graph.building.expansions import EXPANSIONS
from streampack.graph.building.finishing import needed
from streampack.graph.building.shortcuts import SHORTCUTS
from streampack.graph.building.wires import OPSET, Faults, Origin, Step, UnsupportedError, Wire
from streampack.graph.element_types import FROM_ONNX, TO_ONNX
from streampack.graph.onnx_graph import onnx_graph

NO_LOWERING = "streampack has no lowering of it for this runtime"
# A lowering can raise these errors for inputs that ONNX's checks let pass. Their texts would mean nothing to
# a user, so NOT_THESE_INPUTS is shown instead.
UNFORESEEN = IndexError, KeyError, TypeError, ValueError, ArithmeticError
NOT_THESE_INPUTS = "streampack cannot lower it with these inputs and attributes"

_REPLACEMENTS = SHORTCUTS | EXPANSIONS
# With fixed shapes, these ops usually fold into constants.
_OF_SHAPES = walk.op_set("Equal Floor Mod Range Where")
# These ops are usually folded away. For one that is left and is not lowered, the text tells the user why.
_LEFT_OVER = {
    "ConstantOfShape": "its shape is not constant",
    "DequantizeLinear": "it is only lowered for weights without blocks or packing, and for a net in uint8",
    "QuantizeLinear": "it is only lowered as a range for a net in uint8",
    "Range": "it counts through numbers that are no small constant",
}
# The opsets from which ONNX infers what the runtimes always did: negative axes, and dropping a window that
# starts in the padding.
_INFERRED_FROM = dict.fromkeys(
    walk.op_set("ArgMax ArgMin Concat Flatten Gather Split Squeeze Unsqueeze"), 11
) | dict.fromkeys(("AveragePool", "MaxPool"), 22)


class Replayed(NamedTuple):
    build: Builder
    steps: list[Step]
    inputs: dict[str, Wire]
    outputs: dict[str, Wire]  # without those that a fault kept from being made
    origins: dict[str, Origin]  # of the outputs
    faults: Faults


def replay(
    model: Model, file: Blob, supported: Collection[str], *, keeps_limits: bool = False, batch: int = 1
) -> Replayed:
    """`supported` are the ops that the caller can lower."""
    context = Context(model, file, Builder(keeps_limits=keeps_limits), supported)
    return _Replay(context, _inlined(onnx_graph(model).proto), batch).run()


def open_batches(model: ModelProto) -> dict[str, str]:
    """The inputs whose first size is left open, each with the name of that size."""
    shapes = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    return {name: sizes[0].dim_param for name, sizes in shapes.items() if sizes and sizes[0].dim_value <= 0}


def not_lowered(op: str) -> UnsupportedError:
    return UnsupportedError(_LEFT_OVER.get(op, NO_LOWERING))


def _inlined(model: ModelProto) -> ModelProto:
    try:
        return inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, IndexError, checker.ValidationError) as error:
        raise ConversionError(f"ONNX cannot inline the model's functions: {error!s:.200}") from None


class _Replay:
    def __init__(self, context: Context, proto: ModelProto, batch: int) -> None:
        self._context, self._build, self._body, self._batch = context, context.build, proto.graph, batch
        self._opset = walk.default_opset(proto) or OPSET
        self._known = {*context.supported, *_REPLACEMENTS, "CastLike"}
        self._wires: dict[str, Wire] = {}
        # The graph's inputs and initializers that cannot be used, each with the reason.
        self._unusable = {tensor.values.name: "it is sparse" for tensor in self._body.sparse_initializer}
        self._readers = Counter(info.name for info in self._body.output)
        self._nodes = []
        for node in reversed(self._body.node):
            if any(name in self._readers for name in node.output[:] if name):
                self._nodes.append(node)
                self._readers.update(walk.values_read(node))

    def run(self) -> Replayed:
        build, faults, inputs = self._build, Faults(), self._start()
        origins = {info.name: Origin("the output", info.name) for info in self._body.output}
        for node in reversed(self._nodes):
            build.label = next(filter(None, node.output[:]))
            is_standard = node.domain in walk.DEFAULT_DOMAINS
            op = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
            build.origin = Origin(op, build.label)
            origins.update((name, build.origin) for name in node.output[:] if name in origins)
            try:
                self._visit(node, op, after_fault=bool(faults))
            except UnsupportedError as cause:
                faults.add(*build.origin, cause)
        outputs = {}
        for name, origin in origins.items():
            if name in self._unusable:
                faults.add(*origin, self._unusable[name])
            elif name in self._wires and 0 in (self._wires[name].shape or ()):
                faults.add(*origin, "its result is empty, and an output")
            elif name in self._wires:
                outputs[name] = self._wires[name]
            elif not faults:
                raise ConversionError(f"nothing in the graph makes its output {name!r}")
        steps = build.steps if faults else needed(build.steps, set(outputs.values()))
        return Replayed(
            build,
            [step for step in steps if not step.outputs[0].is_constant],
            inputs,
            outputs,
            origins,
            faults,
        )

    def _start(self) -> dict[str, Wire]:
        """Make the wires of the initializers and the inputs, and return those of the inputs."""
        for tensor in (tensor for tensor in self._body.initializer if tensor.name in self._readers):
            try:
                self._keep(tensor.name, self._context.constant(tensor, tensor.name))
            except UnsupportedError as cause:
                self._unusable[tensor.name] = str(cause)
        inputs = {}
        for info in self._body.input:
            if (
                info.name in self._readers
                and info.name not in self._wires
                and info.name not in self._unusable
            ):
                try:
                    inputs[info.name] = self._keep(info.name, self._input(info))
                except UnsupportedError as cause:
                    self._unusable[info.name] = str(cause)
        return inputs

    def _keep(self, name: str, wire: Wire) -> Wire:
        wire.is_shared |= self._readers[name] > 1
        wire.limits = onnx_graph(self._context.model).limits.get(name, wire.limits)
        self._wires[name] = wire
        return wire

    def _input(self, info: ValueInfoProto) -> Wire:
        kind = info.type.tensor_type
        dtype = FROM_ONNX.get(kind.elem_type)
        if dtype is None or "complex" in dtype.name:
            raise UnsupportedError("it is no tensor of real numbers")
        if any(axis.HasField("dim_value") and axis.dim_value == 0 for axis in kind.shape.dim):
            raise UnsupportedError("it has a size of 0, unless --input-node sets another")
        sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in kind.shape.dim]
        if not kind.HasField("shape") or None in sizes[1:]:
            raise UsageError(
                f"this target needs fixed shapes; give one with --input-node '{info.name}=1,...'"
            )
        return Wire(dtype, tuple(size or self._batch for size in sizes), info.name)

    def _visit(self, node: NodeProto, op: str, *, after_fault: bool) -> None:
        if op != node.op_type or any(map(walk.subgraphs, node.attribute[:])):
            raise not_lowered(op)
        missing = [name for name in node.input[:] if name and name not in self._wires]
        if not missing:
            try:
                self._add(node)
            except (UnsupportedError, *UNFORESEEN) as cause:
                # An op that the target lacks was only tried because it might give a constant.
                if op not in self._known:
                    raise not_lowered(op) from cause
                if isinstance(cause, UnsupportedError):
                    raise
                raise UnsupportedError(NOT_THESE_INPUTS) from cause
        elif op not in self._known and (op not in _OF_SHAPES or not after_fault):
            raise not_lowered(op)
        elif unusable := [name for name in missing if name in self._unusable]:
            raise UnsupportedError(f"it cannot read {unusable[0]!r}: {self._unusable[unusable[0]]}")
        elif not after_fault:
            raise UnsupportedError(f"it reads {missing[0]!r}, which nothing before it makes")

    def _step(self, node: NodeProto) -> Step:
        op, inputs = node.op_type, [self._wires[name] if name else None for name in node.input[:]]
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute[:]}
        if op == "CastLike" and not all(wire and wire.array is not None for wire in inputs):
            x, like = filter(None, inputs)
            op, inputs, attributes = "Cast", [x], attributes | {"to": TO_ONNX[like.dtype]}
        if op == "BatchNormalization" and self._opset < 14 and any(node.output[1:]):
            attributes["training_mode"] = 1  # Before opset 14, extra outputs meant training.
        return Step(
            op, self._build.label, inputs, attributes, opset=max(self._opset, _INFERRED_FROM.get(op, 0))
        )

    def _add(self, node: NodeProto) -> None:
        names, step = node.output[:], self._step(node)
        while not self._readers[names[-1]] and node.op_type not in ("Split", "TopK"):
            names.pop()
        replacement = _REPLACEMENTS.get(step.op)
        made = replacement and replacement(self._context, step, *filter(None, step.inputs))
        results = [made] if isinstance(made, Wire) else made or self._build.add(step, len(names))
        if len(results) < len(names):
            raise UnsupportedError(f"its result {names[-1]!r} is used, which is not lowered")
        for index, (name, wire) in enumerate(zip(names, results, strict=False)):
            if wire.shape is None or None in wire.shape:
                raise self._unknown_shape(step)
            if wire.maker is step or (index and wire.maker):
                wire.label = name or step.label
            # No runtime has empty tensors, but an op such as Concat can do without one.
            if 0 in wire.shape and not wire.is_constant and step.op in self._known:
                wire = self._build.constant(np.empty([size or 0 for size in wire.shape]), wire.dtype)
            self._keep(name, wire)

    def _unknown_shape(self, step: Step) -> UnsupportedError:
        if step.op not in self._context.supported:
            return not_lowered(step.op)
        if all(wire.is_constant for wire in step.inputs[1:] if wire):
            return UnsupportedError("ONNX does not infer the shape of its result")
        return UnsupportedError("the shape of its result depends on an input that is not constant")
