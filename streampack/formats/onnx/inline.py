"""Finding the values of the small weights that a stored graph holds itself, without parsing it."""

from collections.abc import Iterator

from onnx import TensorProto

from streampack.formats.onnx.schema import CHILDREN
from streampack.graph.element_types import FROM_ONNX
from streampack.storage.skeleton import SMALL_TENSOR
from streampack.storage.wire import Scanner

_OP_TYPE = 4  # of NodeProto
_RAW_DATA = 9  # of TensorProto


def inline_weights(graph: bytes) -> list[tuple[int, int]]:
    """The start and the stop of each one's bytes, in order. `extracting.py` decides what a weight is."""
    scanner = Scanner.of_bytes(graph)

    def visit(kind: str, start: int, end: int, owner: tuple[int, int] | None) -> Iterator[tuple[int, int]]:
        """`owner` is the node or the function that this message is in, unless a graph lies between."""
        if kind == "tensor":
            for _, _, first, last in scanner.delimited(start, end, (_RAW_DATA,)):
                if first < last and (
                    owner is None or last - first >= SMALL_TENSOR or is_float_constant(start, end, owner)
                ):
                    yield first, last
            return
        owner = None if kind == "graph" else (start, end) if kind in ("node", "function") else owner
        for number, _, first, last in scanner.delimited(start, end, CHILDREN[kind]):
            yield from visit(CHILDREN[kind][number], first, last, owner)

    def is_float_constant(start: int, end: int, node: tuple[int, int]) -> bool:
        op_types = [graph[first:last] for _, _, first, last in scanner.delimited(*node, (_OP_TYPE,))]
        tensor = TensorProto.FromString(graph[start:end])
        dtype = FROM_ONNX.get(tensor.data_type)
        return op_types == [b"Constant"] and dtype is not None and dtype.is_float and len(tensor.dims) > 0

    return list(visit("model", 0, len(graph), None))
