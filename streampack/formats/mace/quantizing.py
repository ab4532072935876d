"""From a float net to one that computes in uint8."""

from collections import Counter
from dataclasses import replace
from math import inf, isfinite

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, name_some
from streampack.core.options import Options
from streampack.engine.spans import Job
from streampack.engine.workers import Workers
from streampack.formats.mace.grids import PROBABILITIES, grid_for
from streampack.formats.mace.lowering import Lowered
from streampack.formats.mace.lowering.elementwise import is_plain_sum
from streampack.formats.mace.lowering.net import CLIP, LITERAL, PROD
from streampack.formats.mace.lowering.products import MAXIMUM, MEAN, MINIMUM
from streampack.formats.mace.lowering.windows import LOWEST
from streampack.graph.building.finishing import view_of
from streampack.graph.lowering.net import INT32, Edge, Limits, Op, needed
from streampack.recipes.affine import AffineParameters, AffineQuantized

UINT8 = dtypes.BY_NAME["uint8"]
CONVOLUTIONS = ("Conv2D", "DepthwiseConv2d")
# Their results have their input's grid.
_INHERITING = ("DepthToSpace", "Pad", "Pooling", "Reduce", "ResizeBilinear", "SpaceToDepth", "Transpose")
_MOVING = ("Gather", "Reshape", "ResizeNearestNeighbor", "StridedSlice", "Transpose")
# On the cpu, these do not pass on a grid that is only found at run time.
_NEED_A_FIXED_GRID = ("DepthToSpace", "ResizeBilinear", "SpaceToDepth")
_NOMINAL = -1.0, 1.0
_LARGEST_BIAS = 2**30  # steps: the products are added to it in 32 bits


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
    """One more pass over the weights, since the graph holds their grids."""
    edges = {edge: edge.weight for op in ops for edge in op.inputs if edge.weight and not edge.is_integer}
    jobs = [Job(edge.name, view_of(wire, file), measure=True) for edge, wire in edges.items()]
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
    """Each edge of the float net gets a twin in uint8, in floats, or both."""

    def __init__(self, runtime: str, file: Blob, measured: dict[Edge, Limits]) -> None:
        self._runtime, self._file, self._measured = runtime, file, measured
        self._is_dsp = runtime == "dsp"
        self.ops: list[Op] = []
        self.missing: list[str] = []
        self._stepped: dict[Edge, Edge] = {}
        self._floats: dict[Edge, Edge] = {}

    def start(self, edge: Edge) -> Edge:
        self._floats[edge] = replace(edge, grid=None if self._is_dsp else self._own_grid(edge))
        if self._is_dsp:
            self._as_steps(edge)
        return self._floats[edge]

    def finish(self, edge: Edge) -> Edge:
        if edge.maker and edge.maker.is_copy and edge.maker.inputs[0] in self._stepped:
            edge = edge.maker.inputs[0]
        elif edge in self._floats and (twin := self._floats[edge]).maker and not twin.maker.is_uint8:
            return twin
        return self._dequantized(self._stepped[edge])

    def _emit(self, op: Op) -> Edge:
        op.output.maker = op
        self.ops.append(op)
        return op.output

    def _own_grid(self, edge: Edge) -> AffineParameters | None:
        edge = edge.whole or edge
        bounds = (edge.maker and edge.maker.bounds) or (-inf, inf)
        low, high = (min(max(limit, bounds[0]), bounds[1]) for limit in edge.limits or (-inf, inf))
        return grid_for(low, high, self._runtime) if isfinite(high - low) else None

    def _required_grid(self, edge: Edge) -> AffineParameters:
        if (grid := self._own_grid(edge)) is None:
            self.missing.append((edge.whole or edge).name)
        return grid or self._dynamic_grid(edge)

    def _dynamic_grid(self, edge: Edge) -> AffineParameters:
        return (self._own_grid(edge) or grid_for(*_NOMINAL, self._runtime))._replace(is_dynamic=True)

    def _dequantized(self, x: Edge) -> Edge:
        return self._emit(
            Op("Dequantize", [x], Edge(f"{x.name}/floats", x.shape, grid=x.grid), is_uint8=True)
        )

    def _as_floats(self, edge: Edge) -> Edge:
        if not edge.weight and edge not in self._floats:
            self._floats[edge] = self._dequantized(self._stepped[edge])
        return self._floats.get(edge, edge)

    def _as_steps(self, edge: Edge, *, is_filter: bool = False) -> Edge:
        if edge.weight:
            grid = grid_for(*(edge.limits or self._measured[edge]), self._runtime, is_filter=is_filter)
            return self._weight(edge, UINT8, grid, int(is_filter and not self._is_dsp))
        if edge not in self._stepped:
            x = self._floats[edge]
            self._stepped[edge] = self._quantized(x, x.grid or self._dynamic_grid(edge))
        return self._stepped[edge]

    def _quantized(self, x: Edge, grid: AffineParameters) -> Edge:
        arguments = {"data_format": LITERAL, "find_range_every_time": grid.is_dynamic}
        return self._emit(
            Op("Quantize", [x], Edge(f"{x.name}/uint8", x.shape, grid=grid), arguments, is_uint8=True)
        )

    def _without_clipping(self, op: Op) -> Edge:
        """A fake quantization, where the grid that its input has or gets does the clipping."""
        x, grid = self._stepped.get(op.inputs[0]), self._required_grid(op.output)
        if x and x.grid and not x.grid.is_dynamic:
            (low, high), (least, most) = x.grid.limits, grid.limits
            if least - grid.scale / 2 <= low and high <= most + grid.scale / 2:
                return x
        return self._quantized(self._as_floats(op.inputs[0]), grid)

    def _weight(self, edge: Edge, dtype: dtypes.DType, grid: AffineParameters, least: int) -> Edge:
        assert edge.weight
        stored = AffineQuantized(view_of(edge.weight, self._file), dtype, grid.scale, grid.zero, least)
        return replace(edge, grid=grid, stored=stored)

    def _grid_so_far(self, edge: Edge) -> AffineParameters | None:
        twin = self._stepped.get(edge) or self._floats.get(edge)
        return twin.grid if twin else None

    def add(self, op: Op) -> None:
        if op.is_copy and op.inputs[0] in self._stepped:
            return
        # Many of Hexagon's ops find their own grids, so it always clips.
        if op.is_fake and not (self._is_dsp or op.inputs[0].weight):
            self._stepped[op.output] = self._without_clipping(op)
            return
        if not (self._is_dsp or self._has_kernel(op)):
            self._floats[op.output] = self._in_floats(op)
            return
        if op.type in CONVOLUTIONS:
            inputs, grid = self._convolution(op)
        else:
            inputs = [edge if edge.weight and edge.is_integer else self._as_steps(edge) for edge in op.inputs]
            grid = self._grid_of(op, [edge.grid for edge in inputs if edge.grid])
        result = Edge(op.output.name, op.output.shape, grid=grid)
        self._stepped[op.output] = self._emit(replace(op, inputs=inputs, output=result, is_uint8=True))

    def _has_kernel(self, op: Op) -> bool:
        arguments, grid = op.arguments, self._grid_so_far(op.inputs[0])
        if op.type in _NEED_A_FIXED_GRID and (grid is None or grid.is_dynamic):
            if op.inputs[0].weight or (grid := self._own_grid(op.inputs[0])) is None:
                self.missing.append(op.inputs[0].name)
            else:
                floats = self._as_floats(op.inputs[0])
                floats.grid = grid
                self._stepped.pop(op.inputs[0], None)
        is_in_uint8 = all(edge in self._stepped for edge in op.inputs if not edge.weight)
        return {
            "Concat": bool(op.bounds) or (is_in_uint8 and not any(edge.weight for edge in op.inputs)),
            "Eltwise": is_plain_sum(op),
            "Pad": is_in_uint8 and not arguments.get("pad_type") and not arguments.get("constant_value"),
            "Reduce": is_in_uint8 and arguments.get("reduce_type") in (MEAN, MINIMUM, MAXIMUM),
            "Softmax": is_in_uint8 and not arguments.get("use_log"),
            "Transpose": is_in_uint8,
        }.get(op.type, op.type in (*CONVOLUTIONS, *_INHERITING))

    def _grid_of(self, op: Op, given: list[AffineParameters]) -> AffineParameters:
        if op.type == "Softmax":
            return PROBABILITIES
        if op.type in (*_INHERITING, *_MOVING) and not (
            self._is_dsp and op.type == "Reduce" and given[0].is_dynamic
        ):
            return given[0]
        if op.type == "Concat" and not any(grid.is_dynamic for grid in given):
            lows, highs = zip(*(grid.limits for grid in given), strict=True)
            op.output.limits = op.output.limits or (min(lows), max(highs))
            return self._required_grid(op.output)
        finds_its_own = op.type in ("Activation", "Concat") or op.arguments.get("type") in (CLIP, PROD)
        return (
            self._dynamic_grid(op.output)
            if self._is_dsp and finds_its_own
            else self._required_grid(op.output)
        )

    def _convolution(self, op: Op) -> tuple[list[Edge], AffineParameters]:
        x, filters = self._as_steps(op.inputs[0]), self._as_steps(op.inputs[1], is_filter=True)
        assert x.grid
        assert filters.grid
        step, grid, inputs = x.grid.scale * filters.grid.scale, self._required_grid(op.output), [x, filters]
        if grid.scale <= step and not (self._is_dsp or grid.is_dynamic):
            # The cpu aborts if its results have finer steps than its sums.
            grid = grid._replace(scale=step * 1.001)
            if op.bounds and grid.limits[1] > op.bounds[1]:
                raise ConversionError(f"the input of {op.output.name!r} has too wide a range for uint8")
        for bias in op.inputs[2:]:
            if max(map(abs, self._measured[bias])) > step * _LARGEST_BIAS:
                raise ConversionError(
                    f"the bias of {op.output.name!r} is too large beside its filter for uint8"
                )
            inputs.append(self._weight(bias, INT32, AffineParameters(step, 0), -(2**31)))
        return inputs, grid

    def _in_floats(self, op: Op) -> Edge:
        """A quantized net keeps its images channels-last, so the op must take its axes as they are."""
        inputs = [self._as_floats(edge) for edge in op.inputs]
        arguments = {name: value for name, value in op.arguments.items() if name != "has_data_format"}
        result = Edge(
            op.output.name, op.output.shape, is_integer=op.output.is_integer, grid=self._own_grid(op.output)
        )
        given = None if inputs[0].weight else inputs[0].grid
        if arguments.get("constant_value") == LOWEST:
            result.grid = given if given and not given.is_dynamic else self._required_grid(op.inputs[0])
            arguments["constant_value"] = result.grid.limits[0]
        elif op.type in _MOVING and given and not given.is_dynamic:
            result.grid = given
        return self._emit(
            replace(op, inputs=inputs, output=result, arguments=arguments | {"data_format": LITERAL})
        )
