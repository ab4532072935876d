"""Target `mace-cpp`: the model as C++, with the symbols that MACE's own generated code has."""

from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.c import text, writer
from streampack.formats.c.ops import cut_ops
from streampack.formats.c.rendering import Renderer
from streampack.formats.c.tensors import render_shard, rows_of, tensor_shards
from streampack.formats.mace import schema
from streampack.formats.mace import writer as files
from streampack.formats.mace.mace_pb2 import MultiNet, Net, Op
from streampack.pack.commit import GeneratedFile
from streampack.pack.datafile import mark
from streampack.pack.manifest import options_of
from streampack.pack.manifest_pb2 import Manifest

RENDERS_GRAPH = True
COPIES_WEIGHTS = False
OPTIONS = (*files.NET_OPTIONS, "embed")


def index_files(options: Options) -> list[str]:
    files.check_options(options)
    text.check_tag(options.tag)
    return [f"{options.tag}.{suffix}" for suffix in ("data", "h", "cc")]


def lower(model: Model, options: Options) -> bytes:
    writer.note_large_arrays(model, options)
    return files.lower(model, options)


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    embed, align = writer.embedding(options_of(manifest))
    render = Renderer({}, tag, "mace-cpp", embed=embed, align=align)
    tensors = tensor_shards(manifest, render, embed, align)
    rows = rows_of(tensors)
    nets, indexes = files.bind(manifest), MultiNet.FromString(manifest.graph)
    places = [
        None if tensor.offset == schema.NO_DATA else rows[manifest.tensors[tensor.offset].extent]
        for net in indexes.net_def
        for tensor in net.tensors
    ]
    contents = cut_ops(_take_ops(nets))
    ops = [render_shard(render, "op", content=content) for content in contents]
    checksum = schema.argument(nets.net_def[0], "model_checksum")
    variables = {
        "wiring": nets.SerializeToString(deterministic=True),
        "op_shards": [(name, len(content)) for (name, _), content in zip(ops, contents, strict=True)],
        "tensor_shards": [
            (shard.name, len(shard.members), shard.size, mark(shard.commit)) for shard in tensors
        ],
        "places": places,
        "data_size": max(1, *(net.data_size for net in nets.net_def)),
        "checksum": (checksum and checksum.s) or manifest.source_checksum.hex(),
    }
    return [
        files.data_link(manifest, tag),
        *(GeneratedFile(f"{name}.cc", content, is_index=False) for name, content in sorted(set(ops))),
        *(shard.file for shard in tensors),
        *(
            GeneratedFile(f"{tag}.{kind}", render(f"model.{kind}", **variables), is_index=True)
            for kind in ("h", "cc")
        ),
    ]


def _take_ops(nets: MultiNet) -> list[bytes]:
    """Each op's type and arguments, which hold no names. Also takes the offsets, which the shards have."""
    taken = []
    for net in nets.net_def:
        for op in net.op:
            taken.append(Net(op=[Op(type=op.type, arg=op.arg)]).SerializeToString(deterministic=True))
            op.ClearField("type")
            op.ClearField("arg")
        for tensor in net.tensors:
            tensor.offset = 0
    return taken
