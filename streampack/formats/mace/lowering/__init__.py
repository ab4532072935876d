"""From standard ONNX ops to MACE's, in floats."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from streampack.core.blobs import Blob
from streampack.core.errors import name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.mace import quantizes
from streampack.formats.mace.lowering import elementwise, images, padding, products, windows
from streampack.formats.mace.lowering.net import TABLE, Net
from streampack.graph.building.replay import open_batches, replay
from streampack.graph.building.wires import Order, Step, UnsupportedError, Wire
from streampack.graph.lowering.net import (
    CHANNELS_LAST,
    Edge,
    Limits,
    Placed,
    Shape,
    needed,
    non_unit_axes,
    plain,
    shape_of,
)
from streampack.graph.lowering.refusing import refuse, rounding_notes
from streampack.graph.onnx_graph import onnx_graph

# Importing these modules registers their functions in TABLE.
_FAMILIES = elementwise, images, padding, products, windows
_ON_INTEGERS = ("Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze")


class End(NamedTuple):
    """An input or an output of the net."""

    name: str
    edge: Edge
    shape: Shape  # as declared; the edge may hold the same bytes in another shape


class Lowered(NamedTuple):
    net: Net
    inputs: list[End]
    outputs: list[End]
    source: Model  # for naming the user's nodes


def lower(model: Model, options: Options, file: Blob, ranges: Mapping[str, Limits]) -> Lowered:
    build, steps, inputs, outputs, origins, faults = replay(
        model, file, TABLE, keeps_limits=quantizes(options)
    )
    graph = onnx_graph(model)
    if free := [name for name in open_batches(graph.proto) if name in inputs]:
        model.notes.append(f"{name_some(free)} will take a batch of 1; --input-node sets another")
    net = Net(build, options, is_tensorflow=graph.is_channels_last)

    def boundary_order(wire: Wire) -> Order | None:
        return CHANNELS_LAST if len(shape_of(wire)) == 4 and not graph.is_channels_last else None

    def note_limits(wire: Wire) -> None:
        edge, limits = net.values[wire].edge, wire.limits or ranges.get(wire.label.removesuffix(":0"))
        edge.is_shared |= bool(wire.limits)
        if limits and (not edge.limits or wire.limits or edge.name == wire.label):
            edge.limits = limits

    starts = []
    for name, wire in inputs.items():
        edge = Edge(name, shape_of(wire, boundary_order(wire)) or (1,), is_integer=not wire.dtype.is_float)
        net.values[wire] = plain(edge, boundary_order(wire)) if wire.shape else Placed(edge, (), ())
        note_limits(wire)
        starts.append(End(name, edge, edge.shape))
    TABLE.run(net, steps, outputs.values(), faults, _check_types, note_limits)
    refuse(faults, runtime := f"MACE's {net.runtime}", model)
    ends = []
    for name, wire in outputs.items():
        build.origin = origins[name]
        try:
            if name in inputs:
                raise UnsupportedError("it is an input too")
            ends.append(_output(net, name, wire, boundary_order(wire)))
        except UnsupportedError as cause:
            faults.add(*origins[name], cause)
    for name, wire in inputs.items():
        if not faults and not _has_supported_type(wire):
            faults.add("the input", name, f"it is {wire.dtype.name}")
    refuse(faults, runtime, model)
    model.notes += rounding_notes(net.unrounded) + net.notes[:1]
    net.ops = needed(net.ops, {end.edge for end in ends})
    uses = Counter([*(edge for op in net.ops for edge in op.inputs), *(end.edge for end in ends)])
    for index, end in enumerate(ends):
        build.origin = origins[end.name]
        ends[index] = _with_own_buffer(net, end, uses, len(ends) == 1)
    net.release_steps()
    return Lowered(net, starts, ends, model)


def _has_supported_type(wire: Wire) -> bool:
    """Whether a MACE net can hold the wire. A net has one type of float, and one of integer."""
    return wire.dtype.is_float or wire.dtype.name in ("int32", "int64")


def _check_types(step: Step) -> None:
    if odd := [
        wire.dtype.name
        for wire in step.inputs
        if wire and not (wire.is_constant or wire.maker or _has_supported_type(wire))
    ]:
        raise UnsupportedError(f"it reads an input of {odd[0]}, and MACE only takes floats and int32")
    if step.op in _ON_INTEGERS:
        return
    operands = [wire for wire in step.inputs if wire and shape_of(wire)] if step.op == "Pow" else []
    if odd := [wire.dtype.name for wire in (step.outputs[0], *operands) if wire and not wire.dtype.is_float]:
        raise UnsupportedError(f"it works on {odd[0]}, and is only lowered for floats")


def _output(net: Net, name: str, wire: Wire, order: Order | None) -> End:
    if not wire.dtype.is_float:
        raise UnsupportedError(f"its result is an output of {wire.dtype.name}, and only floats are lowered")
    net.label, shape, value = name, shape_of(wire, order) or (1,), net.placed(wire)
    if value.edge.weight and (net.runtime != "cpu" or net.quantizes or net.in_bf16):
        raise UnsupportedError("its result is a constant output, which needs a cpu net in f32 or f16")
    if value.edge.weight:
        return End(name, net.edge(wire, order, shape), shape)
    held = value.edge.shape
    # The caller only gets bytes, so a last reshape can go unless the layout of an image depends on it.
    has_no_layout = len(held) != 4 or non_unit_axes(held, (0, 3, 1, 2)) == non_unit_axes(held, range(4))
    is_in_order = non_unit_axes(shape_of(wire), value.order) == non_unit_axes(
        shape_of(wire), sorted(value.order)
    )
    return End(
        name,
        value.edge if len(shape) != 4 and has_no_layout and is_in_order else net.edge(wire, order, shape),
        shape,
    )


def _with_own_buffer(net: Net, end: End, uses: Counter[Edge], is_alone: bool) -> End:
    """Add a copy of an output if its buffer could be overwritten.

    MACE reuses the buffer of a value once an op has read it, and a Reshape only shares its input's buffer.
    """
    edge = end.edge
    while is_alone and edge.maker and edge.maker.type == "Reshape":
        edge = edge.maker.inputs[0]
    is_safe = edge.maker and edge.maker.type != "Reshape" and (is_alone or uses[edge] == 1)
    net.label = end.name
    return end if is_safe else end._replace(edge=elementwise.copied(net, end.edge))
