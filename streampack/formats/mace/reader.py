"""MACE's MultiNetDef or NetDef, with its tensors inline or in the data file beside it."""

from functools import partial
from math import prod
from typing import Any

from google.protobuf.message import DecodeError

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.layouts import Literal
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import View, shape_fault
from streampack.formats.mace import schema
from streampack.formats.mace.graph import MaceGraph
from streampack.formats.mace.mace_pb2 import MultiNet, Net, Tensor
from streampack.storage.remote.urls import path_of
from streampack.storage.skeleton import Payload, Schema, Stripper, layout_of
from streampack.storage.sources import SourceFiles
from streampack.storage.wire import FIXED32, LENGTH, VARINT, Scanner, WireError, varint

_PAYLOAD_FIELD = Tensor.DESCRIPTOR.fields_by_name["streampack_payload"].number
_FLOATS, _INTEGERS = 3, 4
_NET = Schema(
    {"net": {3: "tensor"}},
    (),
    {_FLOATS: FIXED32, _INTEGERS: VARINT},
    lambda index: varint(_PAYLOAD_FIELD << 3) + varint(index),
)
_NETS = _NET._replace(children={"nets": {3: "net"}, **_NET.children})


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    try:
        with file.open() as descriptor:
            scanner = Scanner(partial(file.read_at, descriptor), file.size)
            # Field 1 is the ops in a bare NetDef, and the version number in a MultiNetDef.
            is_bare = any(field[:2] == (1, LENGTH) for field in scanner.fields(0, file.size))
            stripper = Stripper(scanner, _NET if is_bare else _NETS)
        nets = (
            _wrapped(Net.FromString(stripper.skeleton)) if is_bare else MultiNet.FromString(stripper.skeleton)
        )
        _check_structure(nets)
        return _model(file, files, nets, stripper.payloads)
    except (WireError, DecodeError) as error:
        raise SourceError(f"{file.path} is truncated, damaged or not a valid MACE model: {error}") from None


def _wrapped(net: Net) -> MultiNet:
    """Wrap a bare NetDef in a MultiNetDef, because today's MACE loads only those."""
    net.name = net.name or schema.NET_NAME
    inputs, outputs = ([end.name for end in ends] for ends in (net.input_info, net.output_info))
    return MultiNet(net_def=[net], input_tensor=inputs, output_tensor=outputs)


def _check_structure(nets: MultiNet) -> None:
    """Protobuf has no end marker, so a file that is cut between two fields parses without an error."""
    if not nets.net_def:
        raise WireError("it has no net")
    for net in nets.net_def:
        named: list[Any] = [nets, net, *net.input_info, *net.output_info, *net.tensors, *net.op]
        texts = [message.name for message in named]
        texts += [text for op in net.op for text in (op.type, *op.input, *op.output)]
        if not all(isinstance(text, str) for text in texts):
            raise WireError("a name is not UTF-8")
        known = {tensor.name for tensor in net.tensors}
        if len(known) < len(net.tensors):
            raise WireError("two tensors have one name")
        known.update((end.name for end in net.input_info), (name for op in net.op for name in op.output))
        # Hexagon's ops are wired by number, and without input_info a net does not show which names are
        # inputs.
        for op in (op for op in net.op if net.input_info and not op.node_input):
            if missing := [name for name in op.input if name not in known]:
                raise WireError(f"{op.name!r} reads {missing[0]!r}, which it does not have")


def _model(file: Blob, files: SourceFiles, nets: MultiNet, payloads: list[Payload]) -> Model:
    model = Model({}, MaceGraph(nets))
    for number, net in enumerate(nets.net_def):
        for tensor in net.tensors:
            try:
                view = _view(file, files, net, tensor, payloads[tensor.streampack_payload])
            except WireError as error:
                raise SourceError(f"{file.path}: tensor {tensor.name!r} {error}") from None
            for field in ("float_data", "int32_data", "streampack_payload"):
                tensor.ClearField(field)
            tensor.offset = len(model.tensors) if view else schema.NO_DATA
            if view:
                tensor.data_size = view.count
                model.tensors[f"{number}.{tensor.name}" if nets.net_def[1:] else tensor.name] = view
        net.ClearField("data_offset")
        net.ClearField("data_size")
    return model


def _view(file: Blob, files: SourceFiles, net: Net, tensor: Tensor, payload: Payload) -> View | None:
    shape = tuple(tensor.dims)
    if fault := shape_fault(shape):
        raise WireError(fault)
    if tensor.data_type not in schema.DTYPE_NAMES:
        raise WireError("has no valid data type")
    dtype = dtypes.BY_NAME[schema.DTYPE_NAMES[tensor.data_type]]
    field = _FLOATS if dtype.is_float else _INTEGERS
    if count := sum(run.entries for runs in payload.runs.values() for run in runs):
        runs = payload.runs.get(field, [])
        if count != prod(shape) or count != sum(run.entries for run in runs):
            raise WireError(f"holds {count} values, which do not fit {dtype.name} {list(shape)}")
        # Inline floats are f32, whatever the tensor is to be stored as.
        return View(dtypes.F32 if dtype.is_float else dtype, shape, file, runs[0].offset, layout_of(runs))
    if not prod(shape):
        return View(dtype, shape, file, 0, Literal(bytes(dtype.nbytes(1))))
    if not tensor.data_size and dtype.name == "int32":
        return None
    if tensor.data_size != prod(shape):
        raise WireError(f"has {tensor.data_size} elements, which do not fit the shape {list(shape)}")
    data = files.open(schema.data_path(path_of(file.path)), f"the data file of {file.path}")
    view = View(dtype, shape, data, net.data_offset + tensor.offset)
    if min(net.data_offset, tensor.offset) < 0 or view.offset + view.nbytes > data.size:
        raise WireError(f"lies outside {data.path}, which is truncated or belongs to another model")
    return view
