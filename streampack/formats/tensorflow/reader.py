"""TensorFlow's GraphDef, binary or text: its constants, and its nodes as they are."""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from streampack.core.blobs import Blob
from streampack.core.dtypes import DType
from streampack.core.errors import SourceError, size_text
from streampack.core.layouts import Literal, Runs
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import View, shape_fault
from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.detect import is_text
from streampack.formats.tensorflow.graph import TensorFlowGraph
from streampack.formats.tensorflow.graphdef_pb2 import Graph, Node, Tensor
from streampack.storage.skeleton import Payload, Schema, Stripper, layout_of
from streampack.storage.sources import SourceFiles
from streampack.storage.wire import FIXED32, FIXED64, VARINT, Scanner, WireError, varint

MAX_TEXT = 64 << 20

_PAYLOAD_FIELD = Tensor.DESCRIPTOR.fields_by_name["streampack_payload"].number
SCHEMA = Schema(
    {
        "graph": {1: "node", 2: "library"},
        "library": {1: "function"},
        "function": {3: "node"},
        "node": {5: "entry"},
        "entry": {2: "attribute"},
        "attribute": {8: "tensor"},
    },
    (4, 18),
    {5: FIXED32, 6: FIXED64, 9: FIXED32, 12: FIXED64, **dict.fromkeys((7, 10, 11, 13, 16, 17), VARINT)},
    lambda index: varint(_PAYLOAD_FIELD << 3) + varint(index),
)
# Where a tensor's values are, if not in tensor_content. All narrower integers are in int_val.
_VALUE_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    **dict.fromkeys(("float16", "bfloat16"), "half_val"),
    **{name: f"{name}_val" for name in ("int64", "uint32", "uint64", "bool")},
}


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    return _read_text(file) if is_text(file) else _read_binary(file)


def stripped(file: Blob, schema: Schema) -> Stripper:
    with file.open() as descriptor:
        return Stripper(Scanner(partial(file.read_at, descriptor), file.size), schema)


def _read_binary(file: Blob) -> Model:
    try:
        stripper = stripped(file, SCHEMA)
        return _model(file, Graph.FromString(stripper.skeleton), stripper.payloads)
    except (WireError, DecodeError) as error:
        raise SourceError(
            f"{file.path} is truncated, damaged or not a valid GraphDef: {reason(error)}"
        ) from None


def _read_text(file: Blob) -> Model:
    if file.size > MAX_TEXT:
        raise SourceError(
            f"{file.path} is above the limit of {size_text(MAX_TEXT)} for a graph in text; "
            "save it with tf.io.write_graph(..., as_text=False)"
        )
    try:
        text = file.head(file.size).decode("utf-8-sig")
        return _model(file, text_format.Merge(text, Graph(), allow_unknown_field=True), [])
    except (text_format.Error, ValueError, RecursionError, WireError) as error:
        raise SourceError(
            f"{file.path} is truncated or not a valid GraphDef in text: {reason(error):.200}"
        ) from None


def reason(error: Exception) -> str:
    """Only a WireError's text is written for the user."""
    if isinstance(error, WireError):
        return str(error)
    if isinstance(error, text_format.ParseError) and error.GetLine():
        return f"it cannot be read from line {error.GetLine()}, column {error.GetColumn()} on"
    if isinstance(error, UnicodeDecodeError):
        return f"byte {error.start} is not UTF-8"
    if isinstance(error, RecursionError):
        return "its messages are nested too deeply"
    return "one of its fields does not have the type or the length that TensorFlow gives it"


def _model(file: Blob, graph: Graph, payloads: list[Payload]) -> Model:
    check_structure(graph)
    return with_constants(file, graph, payloads)


def with_constants(file: Blob, graph: Graph, payloads: list[Payload]) -> Model:
    """A model whose tensors are the graph's constants. Their values are taken out of the graph."""
    model = Model({}, TensorFlowGraph(graph))
    for name, node in _constants(graph):
        if "value" not in node.attr or not node.attr["value"].HasField("tensor") or name in model.tensors:
            raise WireError(f"the constant {name!r} has no value, or shares its name")
        tensor = node.attr["value"].tensor
        if (dtype := graphdef.dtype_of(tensor.dtype)) is None:
            model.skipped[name] = graphdef.type_name(tensor.dtype)
            continue
        try:
            model.tensors[name] = _view(
                file, tensor, dtype, payloads[tensor.streampack_payload] if payloads else None
            )
        except WireError as error:
            raise SourceError(f"{file.path}: tensor {name!r} {error}") from None
        for field, _ in tensor.ListFields():
            if field.name not in ("dtype", "tensor_shape"):
                tensor.ClearField(field.name)
    return model


def _constants(graph: Graph) -> Iterator[tuple[str, Node]]:
    yield from ((node.name, node) for node in graph.node if node.op == "Const")
    for function in graph.library.function:
        prefix = function.signature.name
        yield from ((f"{prefix}/{node.name}", node) for node in function.node_def if node.op == "Const")


def check_structure(graph: Graph) -> None:
    """Protobuf has no end marker, so a file cut between two nodes parses without an error."""
    names = {node.name for node in graph.node}
    if not names or len(names) < len(graph.node) or not all(node.name and node.op for node in graph.node):
        raise WireError("it has no nodes, or one without a name or an op, or two of one name")
    for node in graph.node:
        for reference in node.input:
            if graphdef.split(reference.removeprefix("^"))[0] not in names:
                raise WireError(f"{node.name!r} reads {reference!r}, which it does not have")


def _view(file: Blob, tensor: Tensor, dtype: DType, payload: Payload | None) -> View:
    shape = tuple(dimension.size for dimension in tensor.tensor_shape.dim)
    if fault := shape_fault(shape):
        raise WireError(fault)
    needed, field = dtype.shape_nbytes(shape), _VALUE_FIELDS.get(dtype.name, "int_val")
    parts = 2 if dtype.name.startswith("complex") else 1
    if payload and payload.raw and (payload.stripped or tensor.tensor_content) and payload.raw[1]:
        if payload.raw[1] != needed:
            raise WireError(f"holds {payload.raw[1]} bytes, but {dtype.name} {list(shape)} needs {needed}")
        return View(dtype, shape, file, payload.raw[0])
    if payload and payload.stripped:
        runs = payload.runs.get(Tensor.DESCRIPTOR.fields_by_name[field].number, [])
        found, wanted = sum(run.entries for run in runs), prod(shape) * parts
        if not 0 < found <= wanted or (parts == 2 and found < wanted):
            raise WireError(f"holds {found} values in {field}, which do not fit the shape {list(shape)}")
        return View(
            dtype, shape, file, runs[0].offset, layout_of(runs) if found == wanted else Runs(tuple(runs))
        )
    content = tensor.tensor_content or tensor.float8_val or _typed(tensor, field, dtype, parts)
    if len(content) > needed or len(content) % dtype.nbytes(1) or 0 < len(tensor.tensor_content) < needed:
        raise WireError(f"holds {len(content)} bytes, which do not fit {dtype.name} {list(shape)}")
    return View(dtype, shape, file, 0, Literal(content or bytes(dtype.nbytes(1))))


def _typed(tensor: Tensor, field: str, dtype: DType, parts: int) -> bytes:
    width = dtype.block_bytes // parts
    if field in ("int_val", "half_val"):  # half_val holds bit patterns
        return np.array(getattr(tensor, field), np.int64).astype(f"u{width}").tobytes()
    return np.array(getattr(tensor, field), f"f{width}" if parts == 2 else dtype.numpy()).tobytes()
