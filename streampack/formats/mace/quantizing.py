"""From a float net to one that computes in uint8.

A tensor's quantization is its scale and zero point. It is static if it is fixed in the graph, and dynamic if
the runtime finds it from each input.
"""

from collections import Counter
from dataclasses import replace
from math import inf, isfinite

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, name_some
from streampack.core.options import Options
from streampack.engine.spans import Job
from streampack.engine.workers import Workers
from streampack.formats.mace.lowering import Lowered
from streampack.formats.mace.lowering.elementwise import is_plain_sum
from streampack.formats.mace.lowering.net import CLIP, LITERAL, PROD
from streampack.formats.mace.lowering.products import MAXIMUM, MEAN, MINIMUM
from streampack.formats.mace.lowering.windows import LOWEST
from streampack.formats.mace.quantization_parameters import PROBABILITIES, choose_quantization
from streampack.graph.building.finishing import tensor_of
from streampack.graph.lowering.net import INT32, Edge, Limits, Op, needed
from streampack.recipes.affine import AffineParameters, AffineQuantized

UINT8 = dtypes.BY_NAME["uint8"]
CONVOLUTIONS = ("Conv2D", "DepthwiseConv2d")
# The results of these ops have the quantization of their input.
_INHERITING = ("DepthToSpace", "Pad", "Pooling", "Reduce", "ResizeBilinear", "SpaceToDepth", "Transpose")
_MOVING = ("Gather", "Reshape", "ResizeNearestNeighbor", "StridedSlice", "Transpose")
# On the cpu, these ops do not pass on a dynamic quantization.
_NEED_STATIC_QUANTIZATION = ("DepthToSpace", "ResizeBilinear", "SpaceToDepth")
_NOMINAL = -1.0, 1.0
_LARGEST_BIAS = 2**30  # as an integer: the products are added to it in 32 bits


def quantize(lowered: Lowered, options: Options, file: Blob, notes: list[str]) -> Lowered:
    net = lowered.net
    quantizer = _Quantizer(net.runtime, file, _measure(net.ops, options, file))
    inputs = [end._replace(edge=quantizer.start(end.edge)) for end in lowered.inputs]
    for op in net.ops:
        quantizer.add(op)
    outputs = [end._replace(edge=quantizer.finish(end.edge)) for end in lowered.outputs]
    if quantizer.missing:
        raise ConversionError(
            f"uint8 needs the range of {name_some(list(dict.fromkeys(quantizer.missing)))}; "
            "give it in --ranges FILE, or with a fake-quant node"
        )
    net.ops = needed(quantizer.ops, {end.edge for end in outputs})
    kinds = Counter(
        op.type for op in net.ops if not op.is_uint8 and not op.is_copy and op.type not in _MOVING
    )
    if kinds:
        notes.append(f"MACE's cpu cannot run these in uint8, so they stay in floats: {_counted(kinds)}")
    if net.runtime == "cpu" and any(op.is_uint8 and op.type == "Eltwise" for op in net.ops):
        notes.append("a MACE runtime without NEON, as on x86, cuts each uint8 sum down to a whole number")
    return lowered._replace(inputs=inputs, outputs=outputs)


def _counted(kinds: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))


def _measure(ops: list[Op], options: Options, file: Blob) -> dict[Edge, Limits]:
    """Find each weight's range. That takes an extra pass, since the graph holds their quantizations."""
    edges = {edge: edge.weight for op in ops for edge in op.inputs if edge.weight and not edge.is_integer}
    jobs = [Job(edge.name, tensor_of(wire, file), measure=True) for edge, wire in edges.items()]
    with Workers(options) as workers:
        statistics = [digests.statistics for digests in workers.run(jobs)]
    if faulty := [
        job.name for job, found in zip(jobs, statistics, strict=True) if found and found.not_finite
    ]:
        raise ConversionError(f"uint8 cannot hold the NaN or infinity in {name_some(faulty)}")
    return {
        edge: (found.minimum, found.maximum) for edge, found in zip(edges, statistics, strict=True) if found
    }


class _Quantizer:
    """Builds the quantized net.

    Each edge of the float net gets a counterpart in uint8, in floats, or both.
    """

    def __init__(self, runtime: str, file: Blob, measured: dict[Edge, Limits]) -> None:
        self._runtime, self._file, self._measured = runtime, file, measured
        self._is_dsp = runtime == "dsp"
        self.ops: list[Op] = []
        self.missing: list[str] = []
        self._uint8: dict[Edge, Edge] = {}
        self._floats: dict[Edge, Edge] = {}

    def start(self, edge: Edge) -> Edge:
        self._floats[edge] = replace(
            edge, quantization=None if self._is_dsp else self._own_quantization(edge)
        )
        if self._is_dsp:
            self._as_uint8(edge)
        return self._floats[edge]

    def finish(self, edge: Edge) -> Edge:
        if edge.maker and edge.maker.is_copy and edge.maker.inputs[0] in self._uint8:
            edge = edge.maker.inputs[0]
        elif (
            edge in self._floats and (converted := self._floats[edge]).maker and not converted.maker.is_uint8
        ):
            return converted
        return self._dequantized(self._uint8[edge])

    def _emit(self, op: Op) -> Edge:
        op.output.maker = op
        self.ops.append(op)
        return op.output

    def _own_quantization(self, edge: Edge) -> AffineParameters | None:
        """The quantization that the edge's own range gives, or None if no finite range is known."""
        edge = edge.whole or edge
        bounds = (edge.maker and edge.maker.bounds) or (-inf, inf)
        low, high = (min(max(limit, bounds[0]), bounds[1]) for limit in edge.limits or (-inf, inf))
        return choose_quantization(low, high, self._runtime) if isfinite(high - low) else None

    def _required_quantization(self, edge: Edge) -> AffineParameters:
        """The edge's own quantization. If it has none, note it in `missing` and return a placeholder."""
        if (quantization := self._own_quantization(edge)) is None:
            self.missing.append((edge.whole or edge).name)
        return quantization or self._dynamic_quantization(edge)

    def _dynamic_quantization(self, edge: Edge) -> AffineParameters:
        estimate = self._own_quantization(edge) or choose_quantization(*_NOMINAL, self._runtime)
        return estimate._replace(is_dynamic=True)

    def _dequantized(self, x: Edge) -> Edge:
        result = Edge(f"{x.name}/floats", x.shape, quantization=x.quantization)
        return self._emit(Op("Dequantize", [x], result, is_uint8=True))

    def _as_floats(self, edge: Edge) -> Edge:
        if not edge.weight and edge not in self._floats:
            self._floats[edge] = self._dequantized(self._uint8[edge])
        return self._floats.get(edge, edge)

    def _as_uint8(self, edge: Edge, *, is_filter: bool = False) -> Edge:
        if edge.weight:
            quantization = choose_quantization(
                *(edge.limits or self._measured[edge]), self._runtime, is_filter=is_filter
            )
            return self._weight(edge, UINT8, quantization, int(is_filter and not self._is_dsp))
        if edge not in self._uint8:
            x = self._floats[edge]
            self._uint8[edge] = self._quantized(x, x.quantization or self._dynamic_quantization(edge))
        return self._uint8[edge]

    def _quantized(self, x: Edge, quantization: AffineParameters) -> Edge:
        arguments = {"data_format": LITERAL, "find_range_every_time": quantization.is_dynamic}
        result = Edge(f"{x.name}/uint8", x.shape, quantization=quantization)
        return self._emit(Op("Quantize", [x], result, arguments, is_uint8=True))

    def _without_clipping(self, op: Op) -> Edge:
        """Replace the clip of a fake quantization by a Quantize, or by nothing if the input's range fits."""
        x, quantization = self._uint8.get(op.inputs[0]), self._required_quantization(op.output)
        if x and x.quantization and not x.quantization.is_dynamic:
            (low, high), (least, most) = x.quantization.limits, quantization.limits
            if least - quantization.scale / 2 <= low and high <= most + quantization.scale / 2:
                return x
        return self._quantized(self._as_floats(op.inputs[0]), quantization)

    def _weight(self, edge: Edge, dtype: dtypes.DType, quantization: AffineParameters, least: int) -> Edge:
        assert edge.weight
        stored = AffineQuantized(
            tensor_of(edge.weight, self._file), dtype, quantization.scale, quantization.zero, least
        )
        return replace(edge, quantization=quantization, stored=stored)

    def _quantization_so_far(self, edge: Edge) -> AffineParameters | None:
        converted = self._uint8.get(edge) or self._floats.get(edge)
        return converted.quantization if converted else None

    def add(self, op: Op) -> None:
        if op.is_copy and op.inputs[0] in self._uint8:
            return
        # Many of Hexagon's ops choose their own quantization, so on the dsp the clip always stays.
        if op.is_fake and not (self._is_dsp or op.inputs[0].weight):
            self._uint8[op.output] = self._without_clipping(op)
            return
        if not (self._is_dsp or self._has_kernel(op)):
            self._floats[op.output] = self._in_floats(op)
            return
        if op.type in CONVOLUTIONS:
            inputs, quantization = self._convolution(op)
        else:
            inputs = [edge if edge.weight and edge.is_integer else self._as_uint8(edge) for edge in op.inputs]
            quantization = self._result_quantization(
                op, [edge.quantization for edge in inputs if edge.quantization]
            )
        result = Edge(op.output.name, op.output.shape, quantization=quantization)
        self._uint8[op.output] = self._emit(replace(op, inputs=inputs, output=result, is_uint8=True))

    def _has_kernel(self, op: Op) -> bool:
        arguments, quantization = op.arguments, self._quantization_so_far(op.inputs[0])
        if op.type in _NEED_STATIC_QUANTIZATION and (quantization is None or quantization.is_dynamic):
            if op.inputs[0].weight or (quantization := self._own_quantization(op.inputs[0])) is None:
                self.missing.append(op.inputs[0].name)
            else:
                floats = self._as_floats(op.inputs[0])
                floats.quantization = quantization
                self._uint8.pop(op.inputs[0], None)
        is_in_uint8 = all(edge in self._uint8 for edge in op.inputs if not edge.weight)
        return {
            "Concat": bool(op.bounds) or (is_in_uint8 and not any(edge.weight for edge in op.inputs)),
            "Eltwise": is_plain_sum(op),
            "Pad": is_in_uint8 and not arguments.get("pad_type") and not arguments.get("constant_value"),
            "Reduce": is_in_uint8 and arguments.get("reduce_type") in (MEAN, MINIMUM, MAXIMUM),
            "Softmax": is_in_uint8 and not arguments.get("use_log"),
            "Transpose": is_in_uint8,
        }.get(op.type, op.type in (*CONVOLUTIONS, *_INHERITING))

    def _result_quantization(self, op: Op, given: list[AffineParameters]) -> AffineParameters:
        if op.type == "Softmax":
            return PROBABILITIES
        if op.type in (*_INHERITING, *_MOVING) and not (
            self._is_dsp and op.type == "Reduce" and given[0].is_dynamic
        ):
            return given[0]
        if op.type == "Concat" and not any(quantization.is_dynamic for quantization in given):
            lows, highs = zip(*(quantization.limits for quantization in given), strict=True)
            op.output.limits = op.output.limits or (min(lows), max(highs))
            return self._required_quantization(op.output)
        finds_its_own = op.type in ("Activation", "Concat") or op.arguments.get("type") in (CLIP, PROD)
        return (
            self._dynamic_quantization(op.output)
            if self._is_dsp and finds_its_own
            else self._required_quantization(op.output)
        )

    def _convolution(self, op: Op) -> tuple[list[Edge], AffineParameters]:
        x, filters = self._as_uint8(op.inputs[0]), self._as_uint8(op.inputs[1], is_filter=True)
        assert x.quantization
        assert filters.quantization
        step = x.quantization.scale * filters.quantization.scale
        quantization, inputs = self._required_quantization(op.output), [x, filters]
        if quantization.scale <= step and not (self._is_dsp or quantization.is_dynamic):
            # The cpu aborts unless the result's scale is above the product of the input's and the filter's.
            quantization = quantization._replace(scale=step * 1.001)
            if op.bounds and quantization.limits[1] > op.bounds[1]:
                raise ConversionError(f"the input of {op.output.name!r} has too wide a range for uint8")
        for bias in op.inputs[2:]:
            if max(map(abs, self._measured[bias])) > step * _LARGEST_BIAS:
                raise ConversionError(
                    f"the bias of {op.output.name!r} is too large beside its filter for uint8"
                )
            inputs.append(self._weight(bias, INT32, AffineParameters(step, 0), -(2**31)))
        return inputs, quantization

    def _in_floats(self, op: Op) -> Edge:
        """Keep an op in floats. A quantized net stays channels-last, so the op takes its axes as declared."""
        inputs = [self._as_floats(edge) for edge in op.inputs]
        arguments = {name: value for name, value in op.arguments.items() if name != "has_data_format"}
        result = Edge(
            op.output.name,
            op.output.shape,
            is_integer=op.output.is_integer,
            quantization=self._own_quantization(op.output),
        )
        given = None if inputs[0].weight else inputs[0].quantization
        if arguments.get("constant_value") == LOWEST:
            result.quantization = (
                given if given and not given.is_dynamic else self._required_quantization(op.inputs[0])
            )
            arguments["constant_value"] = result.quantization.limits[0]
        elif op.type in _MOVING and given and not given.is_dynamic:
            result.quantization = given
        return self._emit(
            replace(op, inputs=inputs, output=result, arguments=arguments | {"data_format": LITERAL})
        )
