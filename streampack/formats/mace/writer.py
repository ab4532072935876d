"""Target `mace`: a MultiNetDef whose data file is ours."""

from collections.abc import Iterator

from google.protobuf import text_format

from streampack.core import dtypes
from streampack.core.errors import ConversionError, UsageError, size_text
from streampack.core.model import Model
from streampack.core.options import MAX_MACE_BYTES, Options
from streampack.formats.mace import schema
from streampack.formats.mace.mace_pb2 import MultiNet
from streampack.pack.commit import GeneratedFile, Link
from streampack.pack.datafile import MARK_SIZE
from streampack.pack.manifest import options_of
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.ownership import BANNER

RENDERS_GRAPH = True
COPIES_WEIGHTS = False
NET_OPTIONS = ("runtime", "winograd", "ranges", "truncate_bf16", "net_arg")
OPTIONS = (*NET_OPTIONS, "text_dump")


def index_files(options: Options) -> list[str]:
    check_options(options)
    return [f"{options.tag}.data", f"{options.tag}.pb", *[f"{options.tag}.pb_txt"] * options.text_dump]


def check_options(options: Options) -> None:
    for fault in _faults(options):
        raise UsageError(fault)


def _faults(options: Options) -> Iterator[str]:
    if options.weights_only:
        yield "--weights-only drops the graph that a MACE model needs; use --target c or pack"
    if options.align < dtypes.F32.nbytes(1):
        yield "MACE needs --align 4 or more"
    if options.quantizes and options.dtype not in ("keep", "uint8", "int8"):
        yield f"--ranges and --runtime dsp quantize to uint8, and so exclude --dtype {options.dtype}"
    if options.runtime == "gpu" and (options.quantizes or options.dtype == "bf16"):
        yield "MACE's gpu computes in f32 or f16 only"
    if options.quantizes and options.rule:
        yield "a quantized MACE net has one dtype, and so takes no --rule"


def lower(model: Model, options: Options) -> bytes:
    assert model.nets
    size = sum(-(-tensor.nbytes // options.align) * options.align for tensor in model.tensors.values())
    if size + MARK_SIZE > MAX_MACE_BYTES:
        raise ConversionError(
            f"the weights would take {size_text(size)}, and MACE loads less than 2 GiB; "
            "narrow them with --dtype, or cut the graph with --output-node"
        )
    return model.nets.SerializeToString(deterministic=True)


def bind(manifest: Manifest) -> MultiNet:
    """With each tensor's place in the data file."""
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


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    nets = bind(manifest)
    graph = GeneratedFile(
        f"{tag}.pb", nets.SerializeToString(deterministic=True), is_index=True, misleads=True
    )
    files = [data_link(manifest, tag), graph]
    if options_of(manifest).get("text_dump"):
        files.append(GeneratedFile(f"{tag}.pb_txt", text_dump(nets), is_index=True))
    return files
