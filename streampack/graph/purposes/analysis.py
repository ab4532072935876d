"""Tracing each use of a float that rounding would spoil back to all the values that it is made from."""

from collections.abc import Collection, Iterable
from enum import Enum

from onnx import TensorProto

from streampack.graph import walk
from streampack.graph.constants import Tensors
from streampack.graph.dataflow import Op, Scope, Value
from streampack.graph.purposes import uses
from streampack.graph.tracing import ARITHMETIC, MOVING, RESHAPING, Through, Tracer, operands

LAYERS = walk.op_set("Attention Conv ConvTranspose DeformConv Einsum GRU Gemm LSTM MatMul RNN")
_PRODUCTS = ("Einsum", "Gemm", "MatMul")
_ELEMENTWISE = MOVING | ARITHMETIC
# Formulas without weights of their own, such as the logarithm that puts a distance into a bucket.
_FORMULAS = _ELEMENTWISE | walk.op_set("""
    CumSum Exp Log ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Sigmoid Softmax Softplus Tanh
""")
_LAST_STEPS = RESHAPING | ARITHMETIC | {"Concat", "Gather", "Where"}
_SCALING = MOVING | walk.op_set("CumSum Div Exp Log Mod Mul Neg Pow Reciprocal")
_PROPORTIONAL = MOVING | walk.op_set("Abs Div Mul Neg Sqrt")
# Up to this many elements, a matrix that leads to a sine holds frequencies, and is no learned layer.
_MAX_FREQUENCIES = 4096


class Purpose(Enum):
    """What a value is used for, from the most serious to the least. Each text is shown to the user."""

    SHAPE = "rounding would change a shape"
    SCALE = "quantized weights and their scales belong together"
    INDEX = "rounding would change an index or another integer"
    COMPARISON = "rounding would change a comparison"
    COORDINATES = "rounding would move coordinates"
    ANGLE = "rounding would turn an angle"
    MASK = "a mask's large values would blur its small ones"
    DIVISOR = "small divisors would lose their digits"
    ADDEND = "what is only added may be a mask"


class Purposes:
    def __init__(self, main: Scope, tensors: Tensors) -> None:
        self.tracer = tracer = Tracer(main)
        self.values: dict[Purpose, set[Value]] = {}
        # The uses that each trace starts from.
        self.uses: dict[Purpose, list[uses.Use]] = {}
        # Values computed by a layer have the error of its rounded weights, so no constant can keep them
        # exact.
        layers = (made for op in tracer.ops(LAYERS) if not _is_lookup(op) for made in op.outputs)
        self._inexact = inexact = tracer.downstream(layers, lambda op: True)
        # The scores that go into a softmax, before and after a mask is added or a Tanh caps them.
        exponents = (value for _, value in uses.at(tracer, uses.EXPONENTIAL))
        self.scores = tracer.upstream(exponents, _ELEMENTWISE | {"Tanh"})

        self._trace(Purpose.SHAPE, uses.shapes(tracer), _FORMULAS)
        self._trace(Purpose.SCALE, uses.scales(tracer, main), MOVING, inexact)
        self._trace(Purpose.INDEX, uses.indexes(tracer), _or_lookups(_FORMULAS))
        self._trace(Purpose.COMPARISON, uses.comparisons(tracer, tensors), _or_lookups(_FORMULAS), inexact)
        self._trace(Purpose.COORDINATES, uses.at(tracer, uses.SAMPLING), _ELEMENTWISE, inexact)
        self._trace(Purpose.ANGLE, uses.at(tracer, uses.PERIODIC), self.leads_to_angle)
        self._trace(Purpose.MASK, uses.masks(tracer, self.scores), _or_lookups(_ELEMENTWISE), inexact)
        self._trace(Purpose.DIVISOR, uses.divisors(tracer), _or_lookups(_PROPORTIONAL), inexact)
        self._trace(Purpose.ADDEND, uses.at(tracer, uses.ADDING), RESHAPING, inexact)
        self.values[Purpose.SHAPE] |= tracer.upstream(uses.floats_behind_shapes(tracer), _FORMULAS)
        self.values[Purpose.INDEX] |= self._tables_of_indexes()
        self.values[Purpose.ADDEND] -= self._not_only_added()

    def far_from_integers(self) -> set[Value]:
        """The results of layers that only become a shape or an index by way of a longer formula."""
        whole = self.values[Purpose.SHAPE] | self.values[Purpose.INDEX]
        ends = self._ends(Purpose.SHAPE) + self._ends(Purpose.INDEX)
        return (whole & self._inexact) - self.tracer.upstream(ends, _LAST_STEPS)

    def leads_to_angle(self, op: Op) -> bool:
        """Whether the trace from an angle continues through this op.

        It stops at a learned layer, and at a sum of such layers' results.
        """
        if op.kind in _PRODUCTS:
            return all(uses.size(value) <= _MAX_FREQUENCIES for value in operands(op))
        if op.kind in ("Add", "Sub"):
            return not self._inexact.issuperset(operands(op))
        return op.kind in _SCALING

    def _trace(
        self, purpose: Purpose, found: Iterable[uses.Use], through: Through, avoiding: Collection[Value] = ()
    ) -> None:
        self.uses[purpose] = [(op, value) for op, value in found if value not in avoiding]
        self.values[purpose] = self.tracer.upstream(self._ends(purpose), through, avoiding)

    def _ends(self, purpose: Purpose) -> list[Value]:
        return [value for _, value in self.uses[purpose]]

    def _tables_of_indexes(self) -> set[Value]:
        """The operands of matrix products whose result is an index as it is: they are lookup tables."""
        direct = self.tracer.upstream(self._ends(Purpose.INDEX), RESHAPING)
        products = (op for op in self.tracer.ops(_PRODUCTS) if direct.intersection(op.outputs))
        return self.tracer.upstream(
            (value for op in products for value in op.inputs), RESHAPING, self._inexact
        )

    def _not_only_added(self) -> set[Value]:
        others = set(self.tracer.kinds) - {*uses.ADDING, *RESHAPING, "If", "Loop", "Scan", "Shape", "Size"}
        read = (value for _, value in uses.at(self.tracer, dict.fromkeys(others, uses.ALL)))
        return self.tracer.upstream(read, RESHAPING, self._inexact)


def _is_lookup(op: Op) -> bool:
    """Whether the op multiplies by one-hot vectors, which is how code for TPUs writes a Gather."""
    makers = (value.maker for value in op.inputs if value and value.maker) if op.kind in _PRODUCTS else ()
    return any(maker.kind == "OneHot" or (maker.kind == "Cast" and _reads_flags(maker)) for maker in makers)


def _reads_flags(op: Op) -> bool:
    return any(value and value.type == TensorProto.BOOL for value in op.inputs)


def _or_lookups(kinds: Collection[str]) -> Through:
    return lambda op: op.kind in kinds or _is_lookup(op)
