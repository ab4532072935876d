"""Target `mace`: a MultiNetDef, with a link to streampack's data file as its .data file."""

from collections.abc import Iterator

from google.protobuf import text_format

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, UsageError, size_text
from streampack.core.model import Graph, Model
from streampack.core.options import Options
from streampack.formats.mace import (
    RUNTIME,
    TEXT_DUMP,
    quantizes,
    schema,
)
from streampack.formats.mace.adapting import adapt
from streampack.formats.mace.graph import MaceGraph
from streampack.formats.mace.mace_pb2 import MultiNet
from streampack.formats.writing import DataFileWriter
from streampack.pack.datafile import MARK_SIZE
from streampack.pack.generated import GeneratedFile, Link
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.ownership import BANNER

# MACE holds offsets in signed 32-bit numbers.
MAX_BYTES = (2 << 30) - 1


class MaceWriter(DataFileWriter):
    NEEDS_GRAPH = True
    IS_LOWERING = True
    MAX_DATA_BYTES = MAX_BYTES

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        for fault in _faults(options):
            raise UsageError(fault)

    def file_names(self) -> list[str]:
        return [f"{self.tag}.data", f"{self.tag}.pb", *[f"{self.tag}.pb_txt"] * self.options[TEXT_DUMP]]

    def translate(self, model: Model, file: Blob) -> Model:
        return adapt(model, self.options, file)

    def lower(self, model: Model) -> bytes:
        assert model.graph
        align = self.options.align
        size = sum(-(-tensor.nbytes // align) * align for tensor in model.tensors.values())
        if size + MARK_SIZE > MAX_BYTES:
            raise ConversionError(
                f"the weights would take {size_text(size)}, and MACE loads less than 2 GiB; "
                "narrow them with --dtype, or cut the graph with --output-node"
            )
        return model.graph.serialized()

    def parse_graph(self, serialized: bytes) -> Graph:
        return MaceGraph(MultiNet.FromString(serialized))

    def emit(self, manifest: Manifest) -> list[GeneratedFile]:
        nets = bind(manifest)
        content = nets.SerializeToString(deterministic=True)
        files = [
            data_link(manifest, self.tag),
            GeneratedFile(f"{self.tag}.pb", content, is_index=True, misleads=True),
        ]
        if self.options[TEXT_DUMP]:
            files.append(GeneratedFile(f"{self.tag}.pb_txt", text_dump(nets), is_index=True))
        return files


def _faults(options: Options) -> Iterator[str]:
    if options.weights_only:
        yield "--weights-only drops the graph that a MACE model needs; use --target c or pack"
    if options.align < dtypes.F32.nbytes(1):
        yield "MACE needs --align 4 or more"
    if quantizes(options) and options.dtype not in ("keep", "uint8", "int8"):
        yield f"--ranges and --runtime dsp quantize to uint8, and so exclude --dtype {options.dtype}"
    if options[RUNTIME] == "gpu" and (quantizes(options) or options.dtype == "bf16"):
        yield "MACE's gpu computes in f32 or f16 only"
    if quantizes(options) and options.rule:
        yield "a quantized MACE net has one dtype, and so takes no --rule"


def bind(manifest: Manifest) -> MultiNet:
    """The manifest's nets, with each tensor's index replaced by its offset in the data file."""
    nets = MultiNet.FromString(manifest.graph)
    for net in nets.net_def:
        net.data_offset = net.data_size = 0
        for tensor in net.tensors:
            if tensor.offset == schema.NO_DATA:
                tensor.offset = 0
            else:
                extent = manifest.extents[manifest.tensors[tensor.offset].extent]
                tensor.offset = extent.offset
                net.data_size = max(net.data_size, extent.offset + extent.length)
    return nets


def data_link(manifest: Manifest, tag: str) -> GeneratedFile:
    return GeneratedFile(f"{tag}.data", Link(manifest.data_file), is_index=False)


def text_dump(nets: MultiNet) -> bytes:
    return f"# {BANNER}\n{text_format.MessageToString(nets)}".encode()
