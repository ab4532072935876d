"""What each float of a graph is for, where that decides whether it may be rounded.

A weight can be rounded, since a small error in it makes a small error in the result. That is not so for a
value that becomes an index, say. Each such use is traced back to the constants that it starts from.
Both --dtype and --compute f16 go by this.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from math import prod

from onnx import ModelProto, TensorProto

from streampack.model import dataflow, dtypes, graph
from streampack.model.dataflow import Op, Scope, Value
from streampack.model.shapes import shape_inputs
from streampack.model.tracing import ARITHMETIC, MOVING, RESHAPING, Through, Tracer, may_be_float, operands
from streampack.passes.constants import Tensors, lone_number


class Purpose(Enum):
    """From the gravest to the mildest. Each value is the reason for not rounding, as the user is told it."""

    SHAPE = "rounding would change a shape"
    SCALE = "quantized weights and their scales belong together"
    INDEX = "rounding would change an index or another integer"
    COMPARISON = "rounding would change a comparison"
    COORDINATES = "rounding would move coordinates"
    ANGLE = "rounding would turn an angle"
    MASK = "a mask's large values would blur its small ones"
    DIVISOR = "small divisors would lose their digits"
    ADDEND = "what is only added may be a mask"


Positions = Mapping[str, slice]
Use = tuple[Op, Value]

_ALL, _FIRST, _SECOND = slice(None), slice(1), slice(1, 2)
_ROUNDING: Positions = dict.fromkeys(("Ceil", "Floor", "OneHot", "Round"), _FIRST)
_COMPARING: Positions = {
    **dict.fromkeys(graph.op_set("Equal Greater GreaterOrEqual Less LessOrEqual Mod"), _ALL),
    **dict.fromkeys(graph.op_set("ArgMax ArgMin Hardmax NonZero Shrink Sign ThresholdedRelu"), _ALL),
    **dict.fromkeys(("NonMaxSuppression", "TopK", "Unique"), _ALL),
}
_SAMPLING: Positions = {
    **dict.fromkeys(("GridSample", "com.microsoft.GridSample", "MaxRoiPool", "RoiAlign"), _SECOND),
    "AffineGrid": _FIRST,
    "DeformConv": slice(2, 3),
}
_PERIODIC: Positions = dict.fromkeys(("Cos", "Sin", "Tan"), _FIRST)
_DIVIDING: Positions = {"Div": _SECOND, "Log": _FIRST, "Reciprocal": _FIRST}
# They take a mask, or scores to which one has been added.
_ATTENDING: Positions = {
    "Attention": slice(3, 4),
    "com.microsoft.Attention": slice(5, 6),
    "com.microsoft.GroupQueryAttention": slice(10, 11),
    "com.microsoft.MultiHeadAttention": slice(5, 6),
}
_EXPONENTIAL: Positions = dict.fromkeys(("Exp", "LogSoftmax", "ReduceLogSumExp", "Softmax"), _FIRST)

_ADDING = ("Add", "Sub", "Sum", "Where")
_LAYERS = graph.op_set("Attention Conv ConvTranspose DeformConv Einsum GRU Gemm LSTM MatMul RNN")
_PRODUCTS = ("Einsum", "Gemm", "MatMul")
_ELEMENTWISE = MOVING | ARITHMETIC
# Formulas without weights of their own, such as the logarithm that puts a distance into a bucket.
_FORMULAS = _ELEMENTWISE | graph.op_set("""
    CumSum Exp Log ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Sigmoid Softmax Softplus Tanh
""")
_LAST_STEPS = RESHAPING | ARITHMETIC | {"Concat", "Gather", "Where"}
_SCALING = MOVING | graph.op_set("CumSum Div Exp Log Mod Mul Neg Pow Reciprocal")
_PROPORTIONAL = MOVING | graph.op_set("Abs Div Mul Neg Sqrt")
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)
_CODE_TYPES = {dtype.onnx for dtype in dtypes.ALL if dtype.bits <= 8 and dtype.name != "bool"}

# Up to this many elements, a matrix that leads to a sine holds frequencies, and is no learned layer.
_MOST_FREQUENCIES = 4096
# With a smaller epsilon, a batch norm divides by variances that f16 cannot hold.
_SMALLEST_EPSILON = 5e-6
_MOST_INLINED_NODES = 2_000_000


class Purposes:
    def __init__(self, main: Scope, tensors: Tensors) -> None:
        self.tracer = tracer = Tracer(main)
        self.values: dict[Purpose, set[Value]] = {}
        # The ops at which each trail ends.
        self.users: dict[Purpose, set[Op]] = {}
        self._ends: dict[Purpose, list[Value]] = {}
        # These carry the error of a layer's rounded weights already, so no constant can keep them exact.
        layers = (made for op in tracer.ops(_LAYERS) if not _is_lookup(op) for made in op.outputs)
        self._inexact = inexact = tracer.downstream(layers, lambda op: True)
        # What a softmax gets, with or without its mask. A Tanh can cap it.
        ends = (value for _, value in self._uses(_EXPONENTIAL))
        self.scores = tracer.upstream(ends, _ELEMENTWISE | {"Tanh"})

        shapes = {kind: positions for kind in tracer.kinds if (positions := shape_inputs(kind))}
        self._trace(Purpose.SHAPE, self._uses(shapes), _FORMULAS)
        self._trace(Purpose.SCALE, self._scale_uses(main), MOVING, inexact)
        self._trace(
            Purpose.INDEX, [*self._uses(_ROUNDING), *self._casts(to_index=True)], _or_lookups(_FORMULAS)
        )
        # A product that is an index as it stands has looked one up.
        direct = tracer.upstream(self._ends[Purpose.INDEX], RESHAPING)
        tables = (
            value for op in tracer.ops(_PRODUCTS) if direct.intersection(op.outputs) for value in op.inputs
        )
        self.values[Purpose.INDEX] |= tracer.upstream(tables, RESHAPING, inexact)
        compared = [use for use in self._uses(_COMPARING) if not _looks_for_padding(*use, tensors)]
        compared += self._casts(to_index=False)
        self._trace(Purpose.COMPARISON, compared, _or_lookups(_FORMULAS), inexact)
        self._trace(Purpose.COORDINATES, self._uses(_SAMPLING), _ELEMENTWISE, inexact)
        self._trace(Purpose.ANGLE, self._uses(_PERIODIC), self.leads_to_angle)
        self._trace(
            Purpose.MASK,
            [*self._uses(_ATTENDING), *self._added_to_scores()],
            _or_lookups(_ELEMENTWISE),
            inexact,
        )
        self._trace(
            Purpose.DIVISOR, [*self._uses(_DIVIDING), *self._variances()], _or_lookups(_PROPORTIONAL), inexact
        )
        self._find_addends()
        # An integer that becomes a shape, such as a length that is computed in floats, is a shape too.
        self.values[Purpose.SHAPE] |= tracer.upstream(self._floats_behind(shapes), _FORMULAS)

    def far_from_integers(self) -> set[Value]:
        """The results of layers that only become a shape or an index by way of a longer formula."""
        whole = self.values[Purpose.SHAPE] | self.values[Purpose.INDEX]
        ends = self._ends[Purpose.SHAPE] + self._ends[Purpose.INDEX]
        return (whole & self._inexact) - self.tracer.upstream(ends, _LAST_STEPS)

    def _trace(
        self, purpose: Purpose, uses: Iterable[Use], through: Through, avoiding: Collection[Value] = ()
    ) -> None:
        uses = [(op, value) for op, value in uses if value not in avoiding]
        self.users[purpose] = {op for op, _ in uses}
        self._ends[purpose] = [value for _, value in uses]
        self.values[purpose] = self.tracer.upstream(self._ends[purpose], through, avoiding)

    def _uses(self, positions: Positions) -> Iterator[Use]:
        for op in self.tracer.ops(positions):
            yield from (
                (op, value) for value in op.inputs[positions[op.kind]] if value and may_be_float(value)
            )

    def _casts(self, *, to_index: bool) -> Iterator[Use]:
        """Those to a narrow integer or a boolean make pixels, samples or flags."""
        for op in self.tracer.ops(("Cast", "CastLike")):
            made = op.outputs[0] if op.outputs else None
            if made and not may_be_float(made) and (made.type in _INDEX_TYPES) == to_index:
                yield from ((op, value) for value in operands(op))

    def _floats_behind(self, shapes: Positions) -> Iterator[Value]:
        pending = [value for op in self.tracer.ops(shapes) for value in op.inputs[shapes[op.kind]]]
        seen = set()
        while pending:
            if (value := pending.pop()) and value not in seen:
                seen.add(value)
                if may_be_float(value):
                    yield value
                elif (op := value.maker) and op.kind in _ELEMENTWISE:
                    pending += op.inputs

    def _scale_uses(self, main: Scope) -> Iterator[Use]:
        codes = [value for value in main.all_values() if value.constant and _is_code(value)]
        quantizing = {kind for kind in self.tracer.kinds if "uantizeLinear" in kind}
        fused = {op for value in codes for op, _ in value.readers if "." in op.kind}
        for op in (*self.tracer.ops(quantizing), *fused):
            # The first input is an activation or a float weight, unless it is in float8.
            yield from ((op, value) for value in operands(op) if value is not op.inputs[0] or _is_code(value))
        # Dequantization can also be spelled out, as a Cast and a Mul.
        for value in codes:
            casts = _casts_of(value)
            widened = self.tracer.downstream(
                (made for op in casts for made in op.outputs), RESHAPING | {"Sub"}
            )
            for op in {op for made in widened for op, _ in made.readers if op.kind in ("Div", "Mul")}:
                # A factor that is as large as its unsigned bytes is a weight, and they are its pruning mask.
                if value.type != TensorProto.UINT8 or all(
                    _size(factor) < _size(value) for factor in operands(op)
                ):
                    yield from ((op, factor) for factor in operands(op))

    def leads_to_angle(self, op: Op) -> bool:
        """The trail ends at a learned layer, and at a sum of such layers' results."""
        if op.kind in _PRODUCTS:
            return all(_size(value) <= _MOST_FREQUENCIES for value in operands(op))
        if op.kind in ("Add", "Sub"):
            return not self._inexact.issuperset(operands(op))
        return op.kind in _SCALING

    def _added_to_scores(self) -> Iterator[Use]:
        for op in self.tracer.ops((*_ADDING, "Max", "Min")):
            if self.scores.intersection(op.outputs):
                yield from ((op, value) for value in operands(op))
        biases = self._uses({"Gemm": slice(2, 3)})
        yield from ((op, value) for op, value in biases if self.scores.intersection(op.outputs))

    def _variances(self) -> Iterator[Use]:
        for op, value in self._uses({"BatchNormalization": slice(4, 5)}):
            if isinstance(epsilon := op.attribute("epsilon"), float) and epsilon < _SMALLEST_EPSILON:
                yield op, value

    def _find_addends(self) -> None:
        self._trace(Purpose.ADDEND, self._uses(dict.fromkeys(_ADDING, _ALL)), RESHAPING, self._inexact)
        others = set(self.tracer.kinds) - {*_ADDING, *RESHAPING, "If", "Loop", "Scan", "Shape", "Size"}
        used = (value for _, value in self._uses(dict.fromkeys(others, _ALL)))
        self.values[Purpose.ADDEND] -= self.tracer.upstream(used, RESHAPING, self._inexact)


def _is_lookup(op: Op) -> bool:
    """A product with one-hot vectors, which is how code for TPUs spells a Gather."""
    makers = (value.maker for value in op.inputs if value and value.maker) if op.kind in _PRODUCTS else ()
    return any(maker.kind == "OneHot" or (maker.kind == "Cast" and _reads_flags(maker)) for maker in makers)


def _reads_flags(op: Op) -> bool:
    return any(value and value.type == TensorProto.BOOL for value in op.inputs)


def _or_lookups(kinds: Collection[str]) -> Through:
    return lambda op: op.kind in kinds or _is_lookup(op)


def _size(value: Value) -> int:
    """0 if it is no constant."""
    return prod(value.constant.dims) if value.constant else 0


def _looks_for_padding(op: Op, value: Value, tensors: Tensors) -> bool:
    """Rounding leaves an embedding's row of zeros as it is, and makes no other row one."""
    is_looked_up = value.maker is not None and value.maker.kind == "Gather"
    return (
        op.kind == "Equal" and is_looked_up and any(lone_number(other, tensors) == 0 for other in op.inputs)
    )


def _casts_of(codes: Value) -> Iterator[Op]:
    """Also those of its rows, or of the codes in another shape."""
    pending, seen = [codes], {codes}
    while pending:
        for op in (op for op, index in pending.pop().readers if index == 0):
            if op.kind in ("Cast", "CastLike"):
                yield op
            elif op.kind in MOVING:
                pending += (moved := [made for made in op.outputs if made and made not in seen])
                seen.update(moved)


def _is_code(value: Value) -> bool:
    return value.type in _CODE_TYPES and (value.constant is None or len(value.constant.dims) > 1)


def purposes_of_tensors(
    model: ModelProto, tensors: Tensors, names: Collection[str]
) -> dict[str, list[Purpose]]:
    """For each of the named tensors that has any, with the gravest first."""
    if _are_layer_weights(model, names):
        return {}
    main = dataflow.resolve(_inlined(model))
    found: dict[str, list[Purpose]] = {}
    values = Purposes(main, tensors).values
    for purpose in Purpose:
        for name in {graph.placeholder_name(value.constant) for value in values[purpose]}:
            if name is not None and name in names:
                found.setdefault(name, []).append(purpose)
    main.release()
    return found


def _are_layer_weights(model: ModelProto, names: Collection[str]) -> bool:
    """A trail ends at a layer, so if only layers read the tensors, a large graph need not be resolved."""
    slots = [slot for name, slot in graph.each_placeholder(model) if name in names]
    read = {
        output.name for body in graph.bodies(model) for output in body.output if not isinstance(output, str)
    }
    # Before a sine a matrix can hold frequencies, and behind one-hot vectors it is a table.
    goes_on, layers = False, _LAYERS - {"Attention", "DeformConv"}
    for node in graph.nodes(model):
        goes_on |= node.op_type in _PERIODIC or node.op_type in ("Cast", *_ROUNDING)
        # A Gemm's third input is added, and can be a mask.
        read.update(
            node.input[:] if node.op_type not in layers else node.input[2:] * (node.op_type == "Gemm")
        )
    return not (goes_on or model.functions or read.intersection(slot.name for slot in slots))


def _inlined(model: ModelProto) -> ModelProto:
    """One function can pass on a mask in one call and a weight in another, so each call is traced alone."""
    if not model.functions or graph.inlined_size(model) > _MOST_INLINED_NODES:
        return model
    from onnx import checker, inliner

    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, IndexError, checker.ValidationError):
        return model
