"""A graph that TensorFlow has quantized, mapped op by op to Hexagon's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from streampack.core.dtypes import F32, DType
from streampack.core.errors import UsageError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.mace import RANGES
from streampack.formats.mace.hexagon import DSP, PADDINGS, Graph, Port, Result, as_image, with_limits
from streampack.formats.mace.messages import NetWriter
from streampack.formats.mace.quantizing import UINT8
from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.graph import TensorFlowGraph
from streampack.formats.tensorflow.graphdef_pb2 import Graph as GraphDef
from streampack.formats.tensorflow.nodes import FlatNode
from streampack.formats.tensorflow.nodes import Port as Source
from streampack.formats.tensorflow.translation.call import TABLE, Call
from streampack.formats.tensorflow.translation.ends import Ends, find_ends
from streampack.graph.building.builder import Builder, weight
from streampack.graph.building.finishing import tensor_of
from streampack.graph.building.replay import NO_LOWERING, NOT_THESE_INPUTS, UNFORESEEN
from streampack.graph.building.wires import Faults, UnsupportedError, Value, Wire
from streampack.graph.lowering.net import INT32, shape_of
from streampack.graph.lowering.refusing import refuse


class _Quantized(NamedTuple):
    kind: str
    dtype: DType
    # The float op that infers the same shapes, and its number of inputs. Without one, the input's shape
    # stays.
    float_op: str = ""
    operands: int = 1


_QUANTIZED = {
    "QuantizeV2": _Quantized("Quantize", UINT8),
    "QuantizeDownAndShrinkRange": _Quantized("QuantizeDownAndShrinkRange_32to8", UINT8),
    "Requantize": _Quantized("Requantize_32to8", UINT8),
    "QuantizedAdd": _Quantized("QuantizedAdd_8p8to32", INT32, "Add", 2),
    "QuantizedAvgPool": _Quantized("QuantizedAvgPool_8", UINT8, "AvgPool"),
    "QuantizedBiasAdd": _Quantized("QuantizedBiasAdd_8p8to32", INT32),
    "QuantizedConcat": _Quantized("QuantizedConcat_8", UINT8, "Concat"),
    "QuantizedConv2D": _Quantized("QuantizedConv2d_8x8to32", INT32, "Conv2D", 2),
    "QuantizedMatMul": _Quantized("QuantizedMatMul_8x8to32", INT32, "MatMul", 2),
    "QuantizedMaxPool": _Quantized("QuantizedMaxPool_8", UINT8, "MaxPool"),
    "QuantizedMul": _Quantized("QuantizedMul_8x8to32", INT32, "Mul", 2),
    "QuantizedRelu": _Quantized("QuantizedRelu_8", UINT8),
    "QuantizedRelu6": _Quantized("QuantizedReluX_8", UINT8),
    "QuantizedReluX": _Quantized("QuantizedReluX_8", UINT8),
    "QuantizedReshape": _Quantized("QuantizedReshape", UINT8, "Reshape", 2),
    "QuantizedResizeBilinear": _Quantized("QuantizedResizeBilinear_8", UINT8, "ResizeBilinear", 2),
}
_IN_FLOATS = """
    Add AddN BatchToSpaceND Concat ConcatV2 ExpandDims Max Min Mul Pack Pad ResizeBilinear Sigmoid Slice
    Softmax SpaceToBatchND Split StridedSlice Sub Tanh Transpose
"""
_PLAIN = {op: f"{op}_f" for op in _IN_FLOATS.split()} | {
    "AddV2": "Add_f",
    "Conv2DBackpropInput": "Deconv_f",
    "Reshape": "Reshape",
}
_MASKS = ("begin_mask", "end_mask", "shrink_axis_mask")
# Hexagon's ops have nothing like these attributes, so a node that sets one is refused.
_MUST_BE_OFF = (
    "transpose_a",
    "transpose_b",
    "narrow_range",
    "half_pixel_centers",
    "ellipsis_mask",
    "new_axis_mask",
)


def is_quantized(graph: GraphDef) -> bool:
    return any(node.op in _QUANTIZED for node in graph.node)


def write(writer: NetWriter, source: TensorFlowGraph, model: Model, options: Options) -> list[str]:
    """Write the graph's Hexagon ops to `writer`, and return notes for the user."""
    if options[RANGES]:
        raise UsageError("the graph is quantized already, and has no use for --ranges")
    ends = find_ends(source.proto, source.signature, options)
    _Mapping(Graph(writer), model, ends).run()
    if {op.type for op in writer.net.op} & {"INPUT", "OUTPUT"}:
        ends.notes.append(
            "the graph does not start by quantizing and end by dequantizing, as today's MACE does"
        )
    return ends.notes


class _Mapping:
    def __init__(self, graph: Graph, model: Model, ends: Ends) -> None:
        self._graph, self._model, self._ends = graph, model, ends
        self._nodes = {node.name: node for node in ends.nodes}
        self._build = Builder()
        self._wires: dict[Source, Wire] = {}
        self._ports: dict[Source, Port] = {}

    def run(self) -> None:
        ends, graph, faults = self._ends, self._graph, Faults()
        for port, given in ends.inputs.items():
            sizes = given.wire.shape
            if not sizes or None in sizes[1:]:
                raise UsageError(
                    f"this target needs fixed shapes; give one with --input-node '{given.name}=1,...'"
                )
            self._wires[port] = Wire(given.wire.dtype, tuple(size or 1 for size in sizes), given.name)
            graph.writer.end(given.name, as_image(shape_of(self._wires[port])), is_input=True)
            if given.wire.dtype != F32:
                faults.add("the input", given.name, "it is no floats")
        for node in ends.nodes:
            try:
                self._wires |= {(node.name, index): wire for index, wire in enumerate(self._results(node))}
            except UnsupportedError as cause:
                faults.add(node.op, node.name, cause)
        for name, port in ends.outputs.items():
            if not faults and (port not in self._wires or self._wires[port].dtype != F32):
                faults.add("the output", name, "it is no floats")
        refuse(faults, DSP)

        last = [self._nodes.get(name) for name, _ in ends.outputs.values()]
        dequantized = [node for node in last if node and node.op == "Dequantize"]
        fits = len(dequantized) == len(last)
        wanted = (
            [port for node in dequantized for port in node.inputs] if fits else list(ends.outputs.values())
        )
        for node in self._start(wanted):
            self._add(node)
        graph.label = "output"
        graph.op("DequantizeOUTPUT_8tof" if fits else "OUTPUT", list(map(self._port, wanted)), [])
        for name, port in ends.outputs.items():
            graph.writer.end(name, shape_of(self._wires[port]), is_input=False)
        graph.assign_ids()

    def _results(self, node: FlatNode) -> list[Wire]:
        """Wires with the types and shapes of the node's results. Only constants have values."""
        if node.op == "Const" and node.tensor in self._model.tensors:
            return [weight(self._model.tensors[node.tensor].source, node.tensor)]
        if node.op not in (*_QUANTIZED, *_PLAIN, "Dequantize", "RequantizationRange"):
            raise UnsupportedError(NO_LOWERING)
        _check_attributes(node)
        if any(port not in self._wires for port in node.inputs):
            return []
        inputs = [self._wires[port] for port in node.inputs]
        if odd := [wire.dtype.name for wire in inputs if wire.dtype not in (F32, UINT8, INT32)]:
            raise UnsupportedError(f"it reads {odd[0]}")
        if node.op in _PLAIN:
            return self._infer_results(node, inputs)
        if node.op == "RequantizationRange":
            results: list[Result] = [((1,), F32)] * 2
        elif node.op == "Dequantize":
            results = [(shape_of(inputs[0]), F32)]
        else:
            _, dtype, float_op, count = _QUANTIZED[node.op]
            count = len(inputs) // 3 + 1 if float_op == "Concat" else count
            floats = [Wire(F32, wire.shape, "") if wire.dtype == UINT8 else wire for wire in inputs[:count]]
            results = with_limits(
                shape_of(
                    (self._infer_results(replace(node, op=float_op), floats) if float_op else inputs)[0]
                ),
                dtype,
            )
        return [Wire(dtype, shape, node.name) for shape, dtype in results]

    def _infer_results(self, node: FlatNode, inputs: list[Wire]) -> list[Wire]:
        """Translate a float op to ONNX, only to learn the types and shapes of its results."""
        try:
            made = TABLE[node.op](Call(self._build, node, list(map(Value, inputs)), lambda _: None))
        except (*UNFORESEEN, AttributeError) as error:
            raise UnsupportedError(NOT_THESE_INPUTS) from error
        wires = list(map(self._build.wire, [made] if isinstance(made, Value | Wire) else made))
        if any(wire.shape is None or None in wire.shape or len(wire.shape) > 4 for wire in wires):
            raise UnsupportedError("its result has no fixed shape of up to four axes")
        if node.op in _PLAIN and any(wire.dtype != F32 and not wire.is_constant for wire in wires):
            raise UnsupportedError("it does not work on floats")
        return wires

    def _start(self, wanted: list[Source]) -> list[FlatNode]:
        """Add the input op. Returns the nodes between that and `wanted`."""
        graph, inputs = self._graph, self._ends.inputs
        firsts = {node.inputs[0]: node for node in self._ends.nodes if self._quantizes_by_own_range(node)}
        nodes = self._needed(wanted, {node.name for node in firsts.values()})
        read = {*wanted, *(port for node in nodes for port in node.inputs)}
        graph.label, shapes = "input", [as_image(shape_of(self._wires[port])) for port in inputs]
        if firsts.keys() == inputs.keys() and not read & inputs.keys():
            ports = graph.op(
                "QuantizeINPUT_f_to_8", [], [part for shape in shapes for part in with_limits(shape)]
            )
            sources = [(firsts[port].name, index) for port in inputs for index in range(3)]
        else:
            ports, sources = graph.op("INPUT", [], [(shape, F32) for shape in shapes]), list(inputs)
            nodes = self._needed(wanted, set())
        self._ports |= zip(sources, ports, strict=True)
        return nodes

    def _quantizes_by_own_range(self, node: FlatNode) -> bool:
        if node.op != "QuantizeV2" or node.inputs[0] not in self._ends.inputs:
            return False
        limits = [self._nodes.get(name) for name, _ in node.inputs[1:]]
        return all(
            limit and limit.op == op and node.inputs[0] in self._through_reshapes(limit.inputs[0])
            for limit, op in zip(limits, ("Min", "Max"), strict=False)
        )

    def _through_reshapes(self, port: Source) -> Iterator[Source]:
        yield port
        while (node := self._nodes.get(port[0])) and node.op == "Reshape":
            yield (port := node.inputs[0])

    def _needed(self, wanted: list[Source], made: set[str]) -> list[FlatNode]:
        names, found = {name for name, _ in wanted}, []
        for node in reversed(self._ends.nodes):
            if node.name in names and node.name not in made and not self._wires[node.name, 0].is_constant:
                found.append(node)
                names.update(name for name, _ in node.inputs)
        return found[::-1]

    def _port(self, source: Source) -> Port:
        if source not in self._ports:
            wire, writer = self._wires[source], self._graph.writer
            self._ports[source] = Port(
                writer.tensor(source[0], shape_of(wire) or (1,), tensor_of(wire, writer.file))
            )
        return self._ports[source]

    def _add(self, node: FlatNode) -> None:
        graph, attributes, inputs = self._graph, node.attributes, list(map(self._port, node.inputs))
        graph.label = node.name
        names = {"Dequantize": "Dequantize", "RequantizationRange": "RequantizationRange_32"} | _PLAIN
        kind = _QUANTIZED[node.op].kind if node.op in _QUANTIZED else names[node.op]
        if node.op == "Dequantize" and self._wires[node.inputs[0]].dtype == INT32:
            kind = "Dequantize_qint32_f"
        elif node.op == "QuantizedRelu6":
            inputs.append(graph.numbers("limit", 6, F32))
        elif node.op == "QuantizedReluX":
            inputs.append(inputs.pop(1))
        elif node.op == "StridedSlice":
            inputs += [graph.numbers(mask, attributes.get(mask, 0)) for mask in _MASKS]
        elif attributes.get("align_corners"):
            inputs.append(graph.numbers("align_corners", 1))
        inputs += [
            graph.window(name, attributes[name][1:3]) for name in ("ksize", "strides") if name in attributes
        ]
        wires: list[Wire] = []
        while wire := self._wires.get((node.name, len(wires))):
            wires.append(wire)
        results = [(shape_of(wire) or (1,), wire.dtype) for wire in wires]
        ports = graph.op(kind, inputs, results, PADDINGS.get(attributes.get("padding", ""), 0))
        self._ports |= {(node.name, index): port for index, port in enumerate(ports)}


def _check_attributes(node: FlatNode) -> None:
    attributes = node.attributes
    faults = [name for name in _MUST_BE_OFF if attributes.get(name)]
    faults += ["dilations"] * (max(attributes.get("dilations") or [1]) > 1)
    faults += ["an axis"] * (node.op in ("QuantizeV2", "Dequantize") and attributes.get("axis", -1) != -1)
    faults += ["an axis"] * (node.op == "Pack" and attributes.get("axis", 0) != 0)
    faults += [
        text
        for text in map(attributes.get, ("mode", "padding", "data_format"))
        if text in ("SCALED", "EXPLICIT", "NCHW")
    ]
    if node.op == "QuantizeV2" and graphdef.dtype_of(attributes.get("T", 0)) != UINT8:
        faults.append("another type than quint8")
    if faults:
        raise UnsupportedError(f"it has {faults[0]}")
