"""Following floating-point values through a graph's ops, and into and out of its subgraphs."""

from collections.abc import Callable, Collection, Iterable, Iterator

from streampack.core import dtypes
from streampack.graph import walk
from streampack.graph.dataflow import NOT_A_TENSOR, UNKNOWN, Op, Scope, Value
from streampack.graph.element_types import TO_ONNX

# Each element of these ops' results is an element of an input.
RESHAPING = walk.op_set("""
    Cast CastLike Expand Flatten Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze
""")
MOVING = RESHAPING | walk.op_set("""
    CenterCropPad Compress Concat ConcatFromSequence DepthToSpace Dropout Gather GatherElements GatherND
    Optional OptionalGetElement Pad Resize ReverseSequence Scatter ScatterElements ScatterND SequenceAt
    SequenceConstruct SequenceErase SequenceInsert SpaceToDepth SplitToSequence TensorScatter Trilu Upsample
    Where
""")
ARITHMETIC = walk.op_set("""
    Abs Add Ceil Clip Div Floor Max Mean Min Mod Mul Neg Pow Reciprocal Round Sqrt Sub Sum
""")

_FIRST_INPUT_ONLY = ("CastLike", "Dropout", "Resize", "Upsample")
_MAYBE_FLOAT = {UNKNOWN, NOT_A_TENSOR, *(TO_ONNX[dtype] for dtype in dtypes.ALL if dtype.is_float)}

# The op types to pass through, or a test of each op.
Through = Collection[str] | Callable[[Op], bool]


def may_be_float(value: Value) -> bool:
    return value.type in _MAYBE_FLOAT


def operands(op: Op) -> list[Value]:
    """The op's float inputs, except those that only give a type or a size."""
    inputs = op.inputs[:1] if op.kind in _FIRST_INPUT_ONLY else op.inputs
    return [value for value in inputs if value and value.type in _MAYBE_FLOAT]


class Tracer:
    def __init__(self, main: Scope) -> None:
        self._by_kind: dict[str, list[Op]] = {}
        self._origins: dict[Value, list[Value]] = {}
        self._copies: dict[Value, list[Value]] = {}
        for op in main.all_ops():
            self._by_kind.setdefault(op.kind, []).append(op)
            for origin, copy in _subgraph_bindings(op) if op.subgraphs else ():
                if origin and copy:
                    self._origins.setdefault(copy, []).append(origin)
                    self._copies.setdefault(origin, []).append(copy)

    @property
    def kinds(self) -> Collection[str]:
        return self._by_kind.keys()

    def ops(self, kinds: Iterable[str]) -> Iterator[Op]:
        return (op for kind in kinds for op in self._by_kind.get(kind, ()))

    def upstream(
        self, ends: Iterable[Value | None], through: Through, avoiding: Collection[Value] = ()
    ) -> set[Value]:
        """The values, and all that they are made from."""
        passes = _test(through)

        def before(value: Value) -> list[Value]:
            op = value.maker
            made_from = operands(op) if op and not op.subgraphs and passes(op) else []
            return made_from + self._origins.get(value, [])

        return _reached(ends, before, avoiding)

    def downstream(self, starts: Iterable[Value | None], through: Through) -> set[Value]:
        """The values, and all that is made from them."""
        passes, visited = _test(through), set()

        def after(value: Value) -> list[Value | None]:
            made: list[Value | None] = [*self._copies.get(value, ())]
            for op, index in value.readers:
                is_operand = index == 0 or op.kind not in _FIRST_INPUT_ONLY
                if is_operand and op not in visited and not op.subgraphs and passes(op):
                    visited.add(op)
                    made += op.outputs
            return made

        return _reached(starts, after, ())


def _test(through: Through) -> Callable[[Op], bool]:
    return through if callable(through) else lambda op: op.kind in through


def _reached(
    starts: Iterable[Value | None],
    neighbours: Callable[[Value], Iterable[Value | None]],
    avoiding: Collection[Value],
) -> set[Value]:
    found: set[Value] = set()
    pending = list(starts)
    while pending:
        value = pending.pop()
        if value and value not in found and value not in avoiding and may_be_float(value):
            found.add(value)
            pending += neighbours(value)
    return found


def _subgraph_bindings(op: Op) -> Iterator[tuple[Value | None, Value | None]]:
    """Pairs of values that hold the same numbers on the two sides of a subgraph's boundary."""
    for scope in op.subgraphs:
        # Matched from the end, since a Loop's condition and an old Scan's lengths come first.
        yield from zip(op.inputs[::-1], scope.inputs[::-1], strict=False) if op.kind != "If" else ()
        yield from zip(scope.outputs[::-1], op.outputs[::-1], strict=False)
        if op.kind in ("Loop", "Scan"):
            scanned = op.attribute("num_scan_inputs", 0)
            states = scope.inputs[2:] if op.kind == "Loop" else scope.inputs
            states = states[: len(states) - (scanned if isinstance(scanned, int) else 0)]
            # The next iteration reads this one's outputs, and a loop with no iterations returns its initial
            # states.
            yield from zip(scope.outputs[op.kind == "Loop" :], states, strict=False)
            yield from zip(states, op.outputs, strict=False)
