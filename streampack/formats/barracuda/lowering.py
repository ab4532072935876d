"""From standard ONNX ops to Barracuda's layers."""

from dataclasses import replace

import numpy as np
from onnx import ModelProto

from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, name_some
from streampack.core.layouts import Literal
from streampack.core.model import Graph, Model, Translation
from streampack.core.options import Options
from streampack.core.tensors import View
from streampack.formats.barracuda import images, indexing, pointwise, products
from streampack.formats.barracuda.barracuda_pb2 import Network
from streampack.formats.barracuda.graph import network_of
from streampack.formats.barracuda.halves import compute_in_floats
from streampack.formats.barracuda.messages import write
from streampack.formats.barracuda.net import TABLE, Net
from streampack.formats.barracuda.schema import FIXED_BATCH, SLOTS
from streampack.formats.tensorflow.graph import TensorFlowGraph
from streampack.graph.building.builder import weight
from streampack.graph.building.replay import open_batches, replay
from streampack.graph.building.shortcuts import keeps_values
from streampack.graph.building.wires import Order, Step, UnsupportedError, Wire
from streampack.graph.lowering.net import Edge, Placed, needed, plain, shape_of
from streampack.graph.lowering.refusing import refuse, rounding_notes
from streampack.graph.onnx_graph import onnx_graph
from streampack.graph.walk import default_opset, op_set

# Importing these modules registers their functions in TABLE.
_FAMILIES = images, indexing, pointwise, products
# The graph is lowered with each of these unlikely batch sizes. If both give the same layers, no layer depends
# on the batch size.
_PRIMES = 7919, 7927
_OVERFLOWING = op_set("Abs Add Div Mul Neg Pow Sub")
# ML-Agents reads these constants from a TensorFlow policy, so they are kept although no op reads them.
_DESCRIPTIVE = ("version_number", "memory_size", "is_continuous_control", "action_output_shape")


def lower(model: Model, source: Graph, options: Options, file: Blob) -> Model:
    kept = {
        name: weight(model.tensors[name].source, name)
        for name in _DESCRIPTIVE
        if isinstance(source, TensorFlowGraph) and name in model.tensors
    }
    model = source.in_standard_ops(model, options, file, Translation(is_lowered=True))
    header = _header(source, onnx_graph(model).proto)
    is_free = bool(open_batches(onnx_graph(model).proto))
    result = _with_any_batch(model, options, file, kept) if is_free else None
    if result is None:
        result = _lower(model, options, file, kept, None)
        if is_free:
            header.warnings.add(key="model", value=FIXED_BATCH)
            model.notes.append(f"warning: {FIXED_BATCH}; --input-node sets another")
    network_of(result).MergeFrom(header)
    return replace(result, notes=model.notes + result.notes)


def _header(source: Graph, graph: ModelProto) -> Network:
    if isinstance(source, TensorFlowGraph):
        return Network(origin=["TensorFlow", str(source.proto.versions.producer), "streampack"])

    def text(given: str | bytes) -> str:
        return given.decode(errors="replace") if isinstance(given, bytes) else given

    producer = f"{text(graph.producer_name)} v{text(graph.producer_version)}"
    network = Network(origin=["ONNX", str(default_opset(graph)), producer])
    for key, value in {text(entry.key): text(entry.value) for entry in graph.metadata_props}.items():
        network.metadata.add(key=key, value=value)
    return network


def _with_any_batch(model: Model, options: Options, file: Blob, kept: dict[str, Wire]) -> Model | None:
    try:
        first, second = (_lower(model, options, file, kept, batch) for batch in _PRIMES)
    except ConversionError:
        return None
    return first if (first.graph, first.tensors) == (second.graph, second.tensors) else None


def _tests_for_infinity(step: Step) -> bool:
    constants = (wire.array for wire in step.inputs if wire and wire.dtype.is_float and step.op == "Equal")
    return step.op == "IsInf" or any(numbers is not None and np.isinf(numbers).any() for numbers in constants)


def _wrapping_notes(steps: list[Step]) -> list[str]:
    """Warn of integer ops that may wrap around in ONNX, but do not in Barracuda's floats.

    Those are arithmetic on short integers, and casts to int16 or an unsigned type that can change a value.
    """

    def may_wrap(step: Step) -> bool:
        new = step.outputs[0].dtype
        if step.op != "Cast":
            return step.op in _OVERFLOWING and "int" in new.name and new.bits <= 16
        (old,) = (wire.dtype for wire in step.inputs if wire)
        is_at_risk = new.name == "int16" or new.name.startswith("uint")
        return is_at_risk and not old.is_float and not keeps_values(old, new)

    nodes = list(dict.fromkeys(step.origin.node for step in filter(may_wrap, steps)))
    text = "Barracuda has integers as floats, so they do not wrap around at"
    return [f"warning: {text} {name_some(nodes)}"] if nodes else []


def _lower(model: Model, options: Options, file: Blob, kept: dict[str, Wire], batch: int | None) -> Model:
    build, steps, inputs, outputs, origins, faults = replay(model, file, TABLE, batch=batch or 1)
    net = Net(build, batch)
    net.tests_for_infinity = any(map(_tests_for_infinity, steps))

    def boundary_order(wire: Wire) -> Order | None:
        rank = len(shape_of(wire))
        return (0, *range(2, rank), 1) if rank > 2 and not onnx_graph(model).is_channels_last else None

    starts = {name: Edge(name, shape_of(wire, boundary_order(wire)) or (1,)) for name, wire in inputs.items()}
    for name, wire in inputs.items():
        if len(shape_of(wire)) >= len(SLOTS):
            faults.add("the input", name, "it has more than eight axes")
        net.values[wire] = (
            plain(starts[name], boundary_order(wire)) if wire.shape else Placed(starts[name], (), ())
        )
    has_one_batch = len({*open_batches(onnx_graph(model).proto).values()}) == 1
    model_input = next((edge for edge in starts.values() if edge.shape[0] == batch and has_one_batch), None)

    def with_batch(wire: Wire | None) -> Wire | None:
        """Replace a constant of one repeated number that has a batch axis by layers, to fit any batch."""
        view = wire.tensor if wire and isinstance(wire.tensor, View) else None
        layout = view and view.layout
        if not (
            wire
            and model_input
            and isinstance(layout, Literal)
            and shape_of(wire).count(model_input.shape[0]) == 1
        ):
            return wire
        numbers = (
            weight(replace(view, shape=()), "").array
            if view and len(layout.content) == wire.dtype.nbytes(1)
            else None
        )
        if numbers is None:
            return wire
        made = Wire(wire.dtype, wire.shape, wire.label)
        net.values[made] = plain(net.filled(float(numbers), shape_of(wire), model_input))
        return made

    def prepare(step: Step) -> None:
        step.inputs[:] = map(with_batch, step.inputs)
        if step.op == "Slice" and step.inputs[0]:
            # A Slice's end is clamped to the batch size, which the two large trial sizes would not show.
            sizes = zip(shape_of(step.inputs[0]), shape_of(step.outputs[0]), strict=True)
            if any(net.is_free(old) and new not in (old, 1) for old, new in sizes):
                raise UnsupportedError("it cuts the batch")

    TABLE.run(net, steps, outputs.values(), faults, prepare)
    refuse(faults, "Barracuda", model)
    ends = {}
    for name, wire in outputs.items():
        net.label, build.origin = name, origins[name]
        try:
            ends[name] = net.edge(with_batch(wire) or wire, boundary_order(wire))
        except UnsupportedError as cause:
            faults.add(*origins[name], cause)
    refuse(faults, "Barracuda", model)
    if options.dtype == "f16" and starts:
        net.ops = needed(net.ops, {*ends.values(), *net.recurrent()})
        compute_in_floats(net, next(iter(starts.values())))
    constants = {name: net.weight(wire) for name, wire in kept.items() if name not in ends}
    notes = rounding_notes(net.unrounded) + _wrapping_notes(steps)
    net.release_steps()
    written = write(net, starts, ends, constants, file)
    net.release_ops()
    return replace(written, notes=notes)
