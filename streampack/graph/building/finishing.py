"""From steps to a model: dropping those that no output needs, naming the wires, and listing the weights."""

from collections.abc import Iterator, Mapping

import numpy as np
from onnx import AttributeProto, GraphProto, ValueInfoProto, helper, numpy_helper

from streampack.core.blobs import Blob
from streampack.core.layouts import Literal
from streampack.core.model import Model
from streampack.core.names import Names
from streampack.core.tensors import Tensor, View
from streampack.graph import walk
from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import OPSET, Step, Subgraph, Wire
from streampack.graph.element_types import TO_ONNX
from streampack.graph.onnx_graph import OnnxGraph

_IR_VERSION = 8
_LONGEST_INLINE = 128  # integers


def tensor_of(wire: Wire, file: Blob) -> Tensor:
    """The Tensor of a constant wire. A constant in memory becomes a literal that counts as part of `file`."""
    if wire.tensor:
        return wire.tensor
    assert wire.numbers is not None
    content = wire.numbers.tobytes()
    # The array now shares `content`, so that the bytes are in memory only once.
    wire.numbers = np.ndarray(wire.numbers.shape, wire.numbers.dtype, content)
    return View(wire.dtype, wire.numbers.shape, file, 0, Literal(content))


class _Namer(Names):
    def __init__(self, body: GraphProto, names: dict[Wire, str], file: Blob) -> None:
        super().__init__(names.values())
        self._body, self._names, self._file = body, names, file
        self._inline: dict[object, str] = {}
        self.tensors: dict[str, Tensor] = {}

    def __call__(self, wire: Wire | None) -> str:
        if wire and wire not in self._names:
            self._names[wire] = self._constant(wire) if wire.is_constant else self.fresh(wire.label)
        return self._names[wire] if wire else ""

    def _constant(self, wire: Wire) -> str:
        array = None if wire.shape and wire.dtype.is_float else wire.array
        if array is not None and array.size <= _LONGEST_INLINE:
            key = wire.dtype, array.shape, array.tobytes()
            if key not in self._inline:
                self._inline[key] = self.fresh(f"constant_{len(self._inline)}")
                self._body.initializer.append(numpy_helper.from_array(array, self._inline[key]))
            return self._inline[key]
        tensor = tensor_of(wire, self._file)
        self.tensors[name := self.fresh(wire.label)] = tensor
        placeholder = self._body.initializer.add(
            name=name, data_type=TO_ONNX[tensor.dtype], dims=tensor.shape
        )
        walk.set_external(placeholder, location=name)
        return name


def finish(build: Builder, inputs: Mapping[str, Wire], outputs: Mapping[str, Wire], file: Blob) -> Model:
    names = {wire: name for name, wire in inputs.items()}
    for name, wire in outputs.items():
        if names.get(wire) != name:
            if wire in names or wire.is_constant:
                copy = Wire(wire.dtype, wire.shape, name)
                copy.maker = Step("Identity", name, [wire], {}, [copy])
                build.steps.append(copy.maker)
                wire = copy
            names[wire] = name
    steps = needed(build.steps, set(names))
    model = helper.make_model(
        GraphProto(name="main"),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="streampack",
    )
    body = model.graph
    name_of = _Namer(body, names, file)
    # The source's own weights are named first, so that they keep their names.
    for wire in sorted(
        (wire for step in _with_inner(steps) for wire in step.inputs if wire and wire.is_constant),
        key=lambda wire: not wire.tensor,
    ):
        name_of(wire)
    origins: dict[str, str] = {}
    _add_nodes(body, steps, name_of, origins)
    body.input.extend(_declared(name, wire) for name, wire in inputs.items())
    body.output.extend(_declared(name, wire) for name, wire in outputs.items())
    limits = {name: wire.limits for wire, name in names.items() if wire.limits}
    return Model(name_of.tensors, OnnxGraph(model, limits=limits, origins=origins))


def _with_inner(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for inner in step.subgraphs:
            yield from _with_inner(inner.steps)


def _add_nodes(body: GraphProto, steps: list[Step], name_of: _Namer, origins: dict[str, str]) -> None:
    for step in steps:
        results = [name_of.fresh(wire.label) if wire.is_constant else name_of(wire) for wire in step.outputs]
        if results[0] != step.label:
            origins[results[0]] = step.label
        node = body.node.add(
            op_type=step.op, input=list(map(name_of, step.inputs)), output=results, name=results[0]
        )
        for name, value in sorted(step.attributes.items()):
            if isinstance(value, Subgraph):
                inner = node.attribute.add(name=name, type=AttributeProto.GRAPH).g
                inner.name = f"{results[0]}/{name}"
                inner.input.extend(_declared(name_of(wire), wire) for wire in value.inputs)
                _add_nodes(inner, value.steps, name_of, origins)
                inner.output.extend(_declared(name_of(wire), wire) for wire in value.outputs)
            elif value is not None:
                node.attribute.append(helper.make_attribute(name, value))


def needed(steps: list[Step], wanted: set[Wire]) -> list[Step]:
    found = []
    for step in reversed(steps):
        if any(wire in wanted and not wire.is_constant for wire in step.outputs):
            found.append(step)
            wanted.update(filter(None, step.inputs), *(inner.captured for inner in step.subgraphs))
    return found[::-1]


def _declared(name: str, wire: Wire) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TO_ONNX[wire.dtype], wire.shape)
