"""Writing a net for the Hexagon DSP, whose ops take all their parameters as inputs, not as arguments."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from streampack.core.dtypes import F32, DType
from streampack.core.layouts import Literal
from streampack.core.tensors import View
from streampack.formats.mace import mace_pb2 as proto
from streampack.formats.mace import schema
from streampack.formats.mace.lowering import Lowered
from streampack.formats.mace.lowering.net import CLIP, LITERAL, MAX, MIN, PROD, SUB, SUM
from streampack.formats.mace.lowering.products import MEAN
from streampack.formats.mace.lowering.windows import AVERAGE, SAME, VALID
from streampack.formats.mace.messages import NetWriter
from streampack.formats.mace.quantization_parameters import choose_quantization
from streampack.formats.mace.quantizing import UINT8
from streampack.graph.building.replay import NO_LOWERING
from streampack.graph.building.wires import Faults, UnsupportedError
from streampack.graph.lowering.net import INT32, Edge, Limits, Op, Shape
from streampack.graph.lowering.refusing import refuse

DSP = "MACE's dsp"
PADDINGS = {"SAME": 1, "VALID": 2}
_CENTRED = 5
_ARITHMETIC = {
    SUM: "QuantizedAdd_8p8to8",
    SUB: "QuantizedSub_8p8to8",
    PROD: "QuantizedMul_8x8to8",
    MIN: "QuantizedMinimum_8",
    MAX: "QuantizedMaximum_8",
}
_ACTIVATIONS = {
    "RELU": "QuantizedRelu_8",
    "RELUX": "QuantizedReluX_8",
    "LEAKYRELU": "QuantizedPRelu_8",
    "SIGMOID": "QuantizedSigmoid_8",
    "TANH": "QuantizedTanh_8",
}

Result = tuple[Shape, DType]


class Port(NamedTuple):
    owner: proto.Tensor | proto.Op
    number: int = 0

    @property
    def name(self) -> str:
        return self.owner.name if isinstance(self.owner, proto.Tensor) else f"{self.owner.name}:{self.number}"


def with_limits(shape: Shape, dtype: DType = UINT8) -> list[Result]:
    """The three results of a quantized op: its integers, and the floats at the two ends of their range."""
    return [(shape, dtype), ((1,), F32), ((1,), F32)]


class Graph:
    def __init__(self, writer: NetWriter) -> None:
        self.writer, self.label = writer, ""
        self._inputs: list[Sequence[Port]] = []

    def numbers(self, what: str, numbers: Any, dtype: DType = INT32) -> Port:
        array = np.array(numbers, dtype.numpy(), ndmin=1)
        view = View(dtype, array.shape, self.writer.file, 0, Literal(array.tobytes()))
        return Port(self.writer.tensor(f"{self.label}/{what}", array.shape, view))

    def limits(self, what: str, limits: Limits) -> list[Port]:
        return [
            self.numbers(what + end, limit, F32) for end, limit in zip(("min", "max"), limits, strict=True)
        ]

    def window(self, what: str, sizes: Sequence[int]) -> Port:
        return Port(self.writer.tensor(f"{self.label}/{what}", (1, *sizes, 1), None))

    def op(
        self,
        kind: str,
        inputs: Sequence[Port],
        results: Sequence[Result],
        padding: int = 0,
        arguments: Mapping[str, Any] | None = None,
    ) -> list[Port]:
        name = self.writer.names.fresh(self.label)
        op = self.writer.net.op.add(
            name=name, type=kind, input=[port.name for port in inputs], padding=padding
        )
        schema.set_arguments(op, arguments or {})
        ports = [Port(op, number) for number in range(len(results))]
        op.output.extend(port.name for port in ports[:1])
        for shape, dtype in results:
            if len(shape) > 4:
                raise UnsupportedError("it has more than four axes")
            op.output_shape.add(dims=shape)
            op.output_type.append(schema.DATA_TYPES[dtype.name])
            op.out_max_byte_size.append(dtype.nbytes(prod(shape)))
        self._inputs.append(inputs)
        return ports

    def assign_ids(self) -> None:
        """Number the tensors and the ops. Call this last, since the ops' ids follow those of the tensors."""
        net = self.writer.net
        for number, tensor in enumerate(net.tensors):
            tensor.node_id = number
        for number, (op, inputs) in enumerate(zip(net.op, self._inputs, strict=True), len(net.tensors)):
            op.node_id = number
            for port in inputs:
                op.node_input.add(node_id=port.owner.node_id, output_port=port.number)


def as_image(shape: Shape) -> Shape:
    """Pad a shape with leading ones, because every tensor on the DSP has four axes."""
    return (1,) * (4 - len(shape)) + shape


def write_hexagon(writer: NetWriter, lowered: Lowered) -> None:
    graph, faults = _Quantized(writer), Faults()
    # The runtime reads four sizes from each input.
    writer.ends(lowered._replace(inputs=[end._replace(shape=as_image(end.shape)) for end in lowered.inputs]))
    for end in (end for end in lowered.inputs if end.edge.is_integer or len(end.shape) > 4):
        faults.add(
            "the input",
            end.name,
            "it holds integers" if end.edge.is_integer else "it has more than four axes",
        )
    refuse(faults, DSP)
    graph.label = "input"
    ports = graph.op(
        "QuantizeINPUT_f_to_8",
        [],
        [part for end in lowered.inputs for part in with_limits(as_image(end.shape))],
        0,
        {"T": proto.DT_UINT8, "data_format": LITERAL},
    )
    starts = {end.edge: ports[3 * index : 3 * index + 3] for index, end in enumerate(lowered.inputs)}
    for op in lowered.net.ops:
        try:
            graph.values[op.output] = starts[op.inputs[0]] if op.type == "Quantize" else graph.add(op)
        except UnsupportedError as cause:
            faults.add(*op.origin, cause)
            graph.values[op.output] = ports[:3]
    refuse(faults, DSP, lowered.source)
    graph.label = "output"
    graph.op(
        "DequantizeOUTPUT_8tof",
        [port for end in lowered.outputs for port in graph.values[end.edge]],
        [],
        0,
        {"T": proto.DT_UINT8, "data_format": 0},
    )
    graph.assign_ids()


class _Quantized(Graph):
    def __init__(self, writer: NetWriter) -> None:
        super().__init__(writer)
        self.values: dict[Edge, list[Port]] = {}

    def value(self, edge: Edge) -> list[Port]:
        if edge not in self.values:
            tensor, label = self.writer.weight(edge), self.label
            self.label = tensor.name
            self.values[edge] = [Port(tensor), *self.limits("", (tensor.minval, tensor.maxval))]
            self.label = label
        return self.values[edge]

    def own_limits(self, op: Op) -> list[Port]:
        assert op.output.quantization
        return self.limits("", op.output.quantization.limits)

    def add(self, op: Op) -> list[Port]:
        if op.type == "Dequantize":
            return self.values[op.inputs[0]]
        if op.type not in _TABLE:
            raise UnsupportedError(NO_LOWERING)
        self.label = op.output.name
        kind, inputs = _TABLE[op.type](self, op, self.value(op.inputs[0]))
        by_mode: dict[object, int] = {SAME: PADDINGS["SAME"], VALID: PADDINGS["VALID"]}
        padding = by_mode.get(op.arguments.get("padding"), _CENTRED * ("padding_values" in op.arguments))
        return self.op(kind, inputs, with_limits(op.output.shape), padding, self.writer.arguments(op))


Node = tuple[str, list[Port]]


def _convolution(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    filters, strides = graph.value(op.inputs[1]), graph.window("strides", op.arguments["strides"])
    if op.inputs[2:]:
        bias = graph.value(op.inputs[2])
    else:
        bias = [graph.numbers("bias", np.zeros(op.output.shape[3])), *graph.limits("bias_", (0, 0))]
    kind = "Supernode_8x8p32to8" if op.type == "Conv2D" else "DepthwiseSupernode_8x8p32to8"
    return kind, [x[0], filters[0], *x[1:], *filters[1:], strides, *bias, *graph.own_limits(op)]


def _arithmetic(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    kind = op.arguments.get("type", SUM)
    if kind == CLIP:
        return "QuantizedClamp_8", [*x, *graph.limits("clip_", op.arguments["coeff"])]
    if kind not in _ARITHMETIC:
        raise UnsupportedError("the dsp's arithmetic is only sums, differences, products, minima and maxima")
    if op.inputs[1:]:
        y = graph.value(op.inputs[1])
    else:
        quantization = choose_quantization(number := op.arguments["scalar_input"], number, "dsp")
        y = [
            graph.numbers("operand", round(number / quantization.scale) + quantization.zero, UINT8),
            *graph.limits("operand_", quantization.limits),
        ]
        x, y = (x, y) if op.arguments["scalar_input_index"] else (y, x)
    return _ARITHMETIC[kind], [x[0], y[0], *x[1:], *y[1:], *(graph.own_limits(op) if kind != PROD else ())]


def _activation(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    arguments = op.arguments
    if arguments["activation"] not in _ACTIVATIONS:
        raise UnsupportedError(NO_LOWERING)
    if arguments["activation"] == "RELUX":
        x = [*x, graph.numbers("limit", arguments["max_limit"], F32)]
    elif arguments["activation"] == "LEAKYRELU":
        x = [*x, graph.numbers("slopes", [arguments["activation_coefficient"]] * op.output.shape[-1], F32)]
    return _ACTIVATIONS[arguments["activation"]], x


def _pooling(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    kind = "QuantizedAvgPool_8" if op.arguments["pooling_type"] == AVERAGE else "QuantizedMaxPool_8"
    return kind, [*x, *(graph.window(name, op.arguments[name]) for name in ("kernels", "strides"))]


def _concat(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    axis = graph.numbers("axis", op.arguments["axis"] + 4 - len(op.output.shape))
    return "QuantizedConcat_8", [axis, *(graph.value(edge)[part] for part in range(3) for edge in op.inputs)]


def _mean(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    if op.arguments["reduce_type"] != MEAN:
        raise UnsupportedError("the only reduction on the dsp is a mean")
    axes = graph.numbers("axes", [axis + 4 - len(op.output.shape) for axis in op.arguments["axis"]])
    return "QuantizedMean_8", [*x, axes, *graph.own_limits(op)]


def _softmax(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    if op.arguments.get("use_log"):
        raise UnsupportedError("the dsp has no logarithm")
    return "QuantizedSoftmax_8", x


def _pad(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    if op.arguments.get("pad_type") or op.arguments["constant_value"]:
        raise UnsupportedError("the dsp only pads with zeros")
    sizes = graph.numbers("paddings", np.reshape(op.arguments["paddings"], (1, 1, 4, 2)))
    return "QuantizedPad_8", [*x, sizes, graph.numbers("value", 0, F32)]


def _resize(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    size, corners = (graph.numbers(name, op.arguments[name]) for name in ("size", "align_corners"))
    if op.arguments.get("coordinate_transformation_mode") and min(op.arguments["size"]) == 1:
        raise UnsupportedError("its half-pixel result has a length of 1")
    centres = [graph.numbers("half_pixel", 1)] if op.arguments.get("coordinate_transformation_mode") else []
    kind = "QuantizedResizeBilinear_8" if op.type == "ResizeBilinear" else "ResizeNearestNeighbor_8"
    return kind, [x[0], size, *x[1:], corners, *centres]


def _shuffle(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    return f"{op.type}_8", [x[0], graph.numbers("block_size", op.arguments["block_size"]), *x[1:]]


def _reshape(graph: _Quantized, op: Op, x: list[Port]) -> Node:
    return "QuantizedReshape", [x[0], graph.numbers("shape", op.output.shape), *x[1:]]


_TABLE: dict[str, Callable[[_Quantized, Op, list[Port]], Node]] = {
    **dict.fromkeys(("Conv2D", "DepthwiseConv2d"), _convolution),
    **dict.fromkeys(("BiasAdd", "Eltwise"), _arithmetic),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor"), _resize),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _shuffle),
    "Activation": _activation,
    "Concat": _concat,
    "Pad": _pad,
    "Pooling": _pooling,
    "Reduce": _mean,
    "Reshape": _reshape,
    "Softmax": _softmax,
}
