"""Finding each tensor of a model, inline or external, and leaving a placeholder in its place."""

from collections.abc import Iterable
from functools import partial
from itertools import count, pairwise
from math import prod
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, TensorProto
from onnx.helper import tensor_dtype_to_field

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.tensors import View, shape_fault
from streampack.formats.onnx.external import DataFiles
from streampack.formats.onnx.skeleton import NUMBER_FIELDS, RAW_DATA, Skeleton
from streampack.graph import walk
from streampack.graph.element_types import FROM_ONNX
from streampack.graph.onnx_graph import OnnxGraph
from streampack.storage.runs import entries_for
from streampack.storage.skeleton import SMALL_TENSOR, Payload, layout_of
from streampack.storage.wire import Scanner, WireError

_VALUE_FIELDS = [
    TensorProto.DESCRIPTOR.fields_by_number[number].name for number in (RAW_DATA, *NUMBER_FIELDS)
]


class Extracted(NamedTuple):
    graph: OnnxGraph
    tensors: dict[str, View]
    locations: dict[str, str]  # of the tensors that are external


def extract(file: Blob, data_files: DataFiles) -> Extracted:
    try:
        with file.open() as descriptor:
            skeleton = Skeleton(Scanner(partial(file.read_at, descriptor), file.size))
        _check_structure(skeleton.model)
        extractor = _Extractor(file, data_files, skeleton)
        return Extracted(OnnxGraph(skeleton.model), extractor.extract_all(), extractor.locations)
    except WireError as error:
        raise SourceError(f"{file.path} is truncated, damaged or not valid ONNX: {error}") from None


class _Extractor:
    def __init__(self, file: Blob, data_files: DataFiles, skeleton: Skeleton) -> None:
        self._file, self._data_files, self._skeleton = file, data_files, skeleton
        self.locations: dict[str, str] = {}

    def extract_all(self) -> dict[str, View]:
        tensors: dict[str, View] = {}
        repeats: dict[str, count[int]] = {}
        # The main graph's initializers come first, so they always keep their names.
        for slot in walk.slots(self._skeleton.model):
            payload = self._skeleton.take_payload(slot.tensor)
            if not _is_weight(slot, payload):
                continue
            name = base = slot.name or "tensor"
            if not isinstance(name, str):
                raise self._fault(name, "has a name that is not valid UTF-8")
            while name in tensors:
                name = f"{base}#{next(repeats.setdefault(base, count(2)))}"
            tensors[name] = self._view(name, slot.tensor, payload)
            for field in _VALUE_FIELDS:
                slot.tensor.ClearField(field)
            walk.set_external(slot.tensor, location=name)
        return tensors

    def _fault(self, name: str, what: str) -> SourceError:
        return SourceError(f"{self._file.path}: tensor {name!r} {what}")

    def _view(self, name: str, tensor: TensorProto, payload: Payload) -> View:
        shape = tuple(tensor.dims[:])
        if (dtype := FROM_ONNX.get(tensor.data_type)) is None:
            raise self._fault(name, f"has the data type {tensor.data_type}, which is unknown or has no size")
        if wrong_shape := shape_fault(shape):
            raise self._fault(name, wrong_shape)
        if tensor.HasField("segment"):
            raise self._fault(name, "is split into segments, which no runtime reads")
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external_view(name, tensor, dtype)

        def expect(found: int, needed: int, unit: str) -> None:
            if found != needed:
                raise self._fault(
                    name, f"holds {found} {unit}, but {dtype.name} {list(shape)} needs {needed}"
                )

        if payload.raw:
            expect(payload.raw[1], dtype.shape_nbytes(shape), "bytes")
            return View(dtype, shape, self._file, payload.raw[0])
        field = TensorProto.DESCRIPTOR.fields_by_name[tensor_dtype_to_field(tensor.data_type)]
        runs = payload.runs.get(field.number, [])
        expect(sum(run.entries for run in runs), entries_for(dtype, prod(shape)), f"values in {field.name}")
        offset = runs[0].offset if runs else payload.position
        return View(dtype, shape, self._file, offset, layout_of(runs))

    def _external_view(self, name: str, tensor: TensorProto, dtype: dtypes.DType) -> View:
        entries = {entry.key: entry.value for entry in tensor.external_data[:]}
        location, numbers = (
            entries.get("location", ""),
            [entries.get(key) or "0" for key in ("offset", "length")],
        )
        if not isinstance(location, str) or not all(
            n.isascii() and n.isdigit() and len(n) < 20 for n in numbers
        ):
            raise self._fault(name, f"has a malformed location, offset or length: {entries}")
        offset, length = map(int, numbers)
        view = View(dtype, tuple(tensor.dims[:]), self._data_files.open(name, location), offset)
        if length not in (0, view.nbytes):
            raise self._fault(
                name, f"has the length {length}, but its dtype and shape need {view.nbytes} bytes"
            )
        self._data_files.check_reach(name, view)
        self.locations[name] = location
        return view


def _is_weight(slot: walk.Slot, payload: Payload) -> bool:
    """Whether the tensor is taken out of the graph.

    Strings stay in it, and so do the shapes and scalars of Constant nodes.
    """
    tensor = slot.tensor
    if payload.stripped or tensor.data_location == TensorProto.EXTERNAL:
        return True
    if tensor.data_type == TensorProto.STRING:
        return False
    dtype = FROM_ONNX.get(tensor.data_type)
    if slot.role == "initializer" or (dtype and dtype.shape_nbytes(tensor.dims) >= SMALL_TENSOR):
        return True
    # Some exporters write every weight as a Constant node, biases too.
    return slot.role == "constant" and dtype is not None and dtype.is_float and len(tensor.dims) > 0


def _check_structure(model: ModelProto) -> None:
    """Protobuf has no end marker, so a file cut between two fields parses without an error."""
    if not model.HasField("graph"):
        raise WireError("it has no graph")
    if not model.opset_import:
        raise WireError("it imports no opset")
    domains = {entry.domain for entry in model.opset_import}
    if "ai.onnx" in domains:
        domains.add("")
    _check_values(model.graph, [])
    for function in model.functions:
        _check_values(function, [])
    for node in model.graph.node:
        if node.domain not in domains and not node.domain.startswith(walk.RUNTIME_DOMAINS):
            raise WireError(f"it imports no opset for the domain {node.domain!r} of {node.op_type}")


def _check_values(body: GraphProto | FunctionProto, outer: list[set[str]]) -> None:
    scopes = [walk.defined_values(body) | {""}, *outer]
    _check_text(scopes[0])
    if isinstance(body, GraphProto):
        names = sorted(tensor.name for tensor in body.initializer)
        for name, following in pairwise(names):
            if name == following:
                raise WireError(f"it has two initializers named {name!r}")
    used = [output if isinstance(output, str | bytes) else output.name for output in body.output]
    used += [name for node in body.node for name in node.input[:]]
    _check_text(dict.fromkeys(text for node in body.node for text in (node.op_type, node.domain)))
    for subgraph in walk.inner_graphs(body):
        _check_values(subgraph, scopes)
    for scope in scopes:
        used = [value for value in used if value not in scope]
    if used:
        raise WireError(f"nothing defines the value {used[0]!r}")


def _check_text(names: Iterable[str | bytes]) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    for name in names:
        if isinstance(name, bytes):
            raise WireError(f"the name {name!r} is not valid UTF-8")
