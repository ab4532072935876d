"""From standard ONNX ops to MACE's, in floats."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from streampack.errors import ConversionError
from streampack.model.files import InputFile
from streampack.model.model import Model
from streampack.options import Options
from streampack.passes.building.replay import replay
from streampack.passes.building.wires import Faults, Order, Step, UnsupportedError, Wire
from streampack.targets.mace.lowering import arrays, elementwise, images, products, windows
from streampack.targets.mace.lowering.net import (
    CHANNELS_LAST,
    TABLE,
    Edge,
    Limits,
    Net,
    Node,
    Op,
    Placed,
    Shape,
    long_axes,
    plain,
    shape_of,
)

# Importing them fills the table.
_FAMILIES = arrays, elementwise, images, products, windows
_ON_INTEGERS = ("Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze")


class End(NamedTuple):
    name: str
    edge: Edge
    shape: Shape  # the edge's may differ by a reshape that changes nothing


class Lowered(NamedTuple):
    net: Net
    inputs: list[End]
    outputs: list[End]


def refuse(faults: Faults, runtime: str) -> None:
    if faults:
        raise ConversionError(
            f"MACE's {runtime} cannot run {'; '.join(faults.listed())}. "
            "--output-node or --input-node cuts the graph short of them"
        )


def lower(model: Model, options: Options, file: InputFile, ranges: Mapping[str, Limits]) -> Lowered:
    build, steps, inputs, outputs, faults = replay(model, file, TABLE, keeps_limits=options.quantizes)
    net = Net(
        build,
        options.runtime or "cpu",
        is_tensorflow=model.is_channels_last,
        quantizes=options.quantizes,
        in_bf16=options.dtype == "bf16",
    )
    readers = Counter([*(wire for step in steps for wire in step.inputs), *outputs.values()])

    def order_at_ends(wire: Wire) -> Order | None:
        return CHANNELS_LAST if len(shape_of(wire)) == 4 and not model.is_channels_last else None

    def keep(wire: Wire, value: Placed) -> None:
        edge, limits = value.edge, wire.limits or ranges.get(wire.label.removesuffix(":0"))
        edge.is_shared |= readers[wire] > 1 or bool(wire.limits)
        if limits and (not edge.limits or wire.limits or edge.name == wire.label):
            edge.limits = limits
        net.values[wire] = value

    starts = []
    for name, wire in inputs.items():
        if not wire.dtype.is_float and wire.dtype.name not in ("int32", "int64"):
            faults.add("the input", name, f"it is {wire.dtype.name}")
        edge = Edge(name, shape_of(wire, order_at_ends(wire)) or (1,), is_integer=not wire.dtype.is_float)
        keep(wire, plain(edge, order_at_ends(wire)) if wire.shape else Placed(edge, (), ()))
        starts.append(End(name, edge, edge.shape))
    for step in steps:
        net.label = build.label = step.outputs[0].label
        try:
            for wire, value in zip(step.outputs, _lower_step(net, step), strict=False):
                keep(wire, value)
        except UnsupportedError as cause:
            faults.add(step.op, net.label, cause)
            # Stand-ins, so that the faults of later ops show too.
            for wire in step.outputs:
                order = net.order_of(
                    [given for given in step.inputs if given and given in net.values], len(shape_of(wire))
                )
                net.values[wire] = plain(
                    Edge("", shape_of(wire, order), is_integer=not wire.dtype.is_float), order
                )
    for name in (
        name
        for name, wire in outputs.items()
        if wire.is_constant or name in inputs or not wire.dtype.is_float
    ):
        if not faults:
            faults.add("the output", name, "it is a constant, an input, or no floats")
    refuse(faults, net.runtime)
    ends = [_output(net, name, wire, order_at_ends(wire)) for name, wire in outputs.items()]
    net.ops = needed(net.ops, {end.edge for end in ends})
    uses = Counter([*(edge for op in net.ops for edge in op.inputs), *(end.edge for end in ends)])
    return Lowered(net, starts, [_with_own_buffer(net, end, uses, len(ends) == 1) for end in ends])


def _lower_step(net: Net, step: Step) -> list[Placed]:
    if step.op not in TABLE or (step.outputs[1:] and step.op != "Split"):
        raise UnsupportedError
    if any(wire and not wire.is_constant and wire not in net.values for wire in step.inputs):
        return []
    if step.op not in _ON_INTEGERS and not step.outputs[0].dtype.is_float:
        raise UnsupportedError(f"it works on {step.outputs[0].dtype.name}")
    if any(0 in shape_of(wire) for wire in step.outputs):
        raise UnsupportedError("its result is empty")
    try:
        result = TABLE[step.op](Node(net, step))
    except (IndexError, KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise UnsupportedError(f"its inputs or attributes are not valid: {error!s:.80}") from error
    return result if isinstance(result, list) else [result]


def _output(net: Net, name: str, wire: Wire, order: Order | None) -> End:
    net.label, shape, value = name, shape_of(wire, order) or (1,), net.values[wire]
    held = value.edge.shape
    # The caller only gets bytes, so a last reshape can go unless the layout of an image depends on it.
    has_no_layout = len(held) != 4 or long_axes(held, (0, 3, 1, 2)) == long_axes(held, range(4))
    is_in_order = long_axes(shape_of(wire), value.order) == long_axes(shape_of(wire), sorted(value.order))
    return End(
        name,
        value.edge if len(shape) != 4 and has_no_layout and is_in_order else net.edge(wire, order, shape),
        shape,
    )


def _with_own_buffer(net: Net, end: End, uses: Counter[Edge], is_alone: bool) -> End:
    """Later ops overwrite a value that an op has read, and a Reshape only shares its input's buffer."""
    edge = end.edge
    while is_alone and edge.maker and edge.maker.type == "Reshape":
        edge = edge.maker.inputs[0]
    is_safe = edge.maker and edge.maker.type != "Reshape" and (is_alone or uses[edge] == 1)
    net.label = end.name
    return end if is_safe else end._replace(edge=elementwise.copied(net, end.edge))


def needed(ops: list[Op], wanted: set[Edge]) -> list[Op]:
    found = []
    for op in reversed(ops):
        if op.output in wanted:
            found.append(op)
            wanted.update(op.inputs)
    return found[::-1]
