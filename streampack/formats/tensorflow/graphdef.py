"""Reading the nodes of a TensorFlow graph."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from streampack.core import dtypes
from streampack.formats.tensorflow.graphdef_pb2 import Attribute, Graph, Node, Shape, Type

# The dtype for each of TensorFlow's type numbers. A quantized type maps to the integer that stores it.
_DTYPES = {
    1: "float32",
    2: "float64",
    14: "bfloat16",
    19: "float16",
    8: "complex64",
    18: "complex128",
    10: "bool",
    6: "int8",
    11: "int8",
    5: "int16",
    15: "int16",
    3: "int32",
    13: "int32",
    9: "int64",
    4: "uint8",
    12: "uint8",
    17: "uint16",
    16: "uint16",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    28: "float8_e5m2fnuz",
}
_REFERENCE = 100  # added to a type's number to make its reference type
# Up to this producer version, a placeholder's empty shape means an unknown one.
_LAST_WITHOUT_SCALARS = 21

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
# Nodes of these ops are not outputs, even if nothing reads them.
_NO_RESULTS = (*PLACEHOLDERS, "PlaceholderWithDefault", "Const", "NoOp", "Assert", "PrintV2")
_NO_RESULT_FAMILIES = ("Assign", "Apply", "ResourceApply", "Save", "Restore", "VarIs")

Sizes = tuple[int | None, ...]


class SignatureTensor(NamedTuple):
    reference: str  # to an output of a node
    type: int
    shape: Sizes | None


class Signature(NamedTuple):
    """The inputs and outputs of a SavedModel's function, by the names that its callers use."""

    inputs: dict[str, SignatureTensor]
    outputs: dict[str, SignatureTensor]
    # Why it cannot be translated. The weights can still be stored.
    refusal: str = ""
    # The variables that it writes to, each with a node that does.
    changes: Mapping[str, str] = {}


def dtype_of(number: int) -> dtypes.DType | None:
    return dtypes.BY_NAME.get(_DTYPES.get(number % _REFERENCE, ""))


def type_name(number: int) -> str:
    return str(Type.Name(number)).removeprefix("DT_").lower() if number in Type.values() else f"type {number}"


def split(reference: str) -> tuple[str, int]:
    """A node's name, and which of its outputs is meant."""
    name, colon, index = reference.rpartition(":")
    return (name, int(index)) if colon and index.isdecimal() and len(index) < 10 else (reference, 0)


def value_of(attribute: Attribute) -> Any:
    kind = attribute.WhichOneof("value")
    if kind == "list":
        return next((list(values) for _, values in attribute.list.ListFields()), [])
    return attribute.s.decode(errors="replace") if kind == "s" else kind and getattr(attribute, kind)


def sizes_of(shape: Shape) -> Sizes | None:
    return None if shape.unknown_rank else tuple(None if axis.size < 0 else axis.size for axis in shape.dim)


def placeholder_shape(graph: Graph, node: Node) -> Sizes | None:
    sizes = sizes_of(node.attr["shape"].shape) if "shape" in node.attr else None
    is_unknown = sizes == () and node.op == "Placeholder" and graph.versions.producer <= _LAST_WITHOUT_SCALARS
    return None if is_unknown else sizes


def likely_outputs(graph: Graph) -> list[Node]:
    read = {split(reference.removeprefix("^"))[0] for node in graph.node for reference in node.input}
    constants = {node.name for node in graph.node if node.op == "Const"}
    return [
        node
        for node in graph.node
        if node.name not in read
        and node.op not in _NO_RESULTS
        and not node.op.startswith(_NO_RESULT_FAMILIES)
        and not (node.op == "Identity" and node.name.endswith("/read") and set(node.input) <= constants)
    ]


def all_nodes(graph: Graph) -> Iterator[Node]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def op_counts(graph: Graph) -> dict[str, int]:
    return dict(Counter(node.op for node in all_nodes(graph)).most_common())
