"""Target `mace-cpp`: the model as C++, with the symbols that MACE's own generated code has."""

from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.c import text
from streampack.formats.c.cutting import cut
from streampack.formats.c.rendering import Renderer
from streampack.formats.c.tensors import rows_of, tensor_shards
from streampack.formats.c.writer import embedding, note_large_arrays
from streampack.formats.mace import TEMPLATE_FOLDER, schema
from streampack.formats.mace.mace_pb2 import MultiNet, Net, Op
from streampack.formats.mace.writer import MaceWriter, bind, data_link
from streampack.pack.datafile import mark
from streampack.pack.generated import GeneratedFile
from streampack.pack.manifest import options_of
from streampack.pack.manifest_pb2 import Manifest


class MaceCppWriter(MaceWriter):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        text.check_tag(options.tag)

    def file_names(self) -> list[str]:
        return [f"{self.tag}.{suffix}" for suffix in ("data", "h", "cc")]

    def lower(self, model: Model) -> bytes:
        note_large_arrays(model, self.options)
        return super().lower(model)

    def emit(self, manifest: Manifest) -> list[GeneratedFile]:
        tag = self.tag
        embed, align = embedding(options_of(manifest))
        render = Renderer({}, tag, TEMPLATE_FOLDER, "cc", embed=embed, align=align)
        tensors = tensor_shards(manifest, render, embed, align)
        rows = list(zip(*rows_of(tensors, len(manifest.extents)), strict=True))
        nets, indexes = bind(manifest), MultiNet.FromString(manifest.graph)
        places = [
            None if tensor.offset == schema.NO_DATA else rows[manifest.tensors[tensor.offset].extent]
            for net in indexes.net_def
            for tensor in net.tensors
        ]
        taken = _take_ops(nets)
        parts = cut(taken, [len(text.string_literal(op)) for op in taken])
        contents = [b"".join(taken[part]) for part in parts]
        ops = [render.named_by_text("op", content=content) for content in contents]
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
            data_link(manifest, tag),
            *(GeneratedFile(f"{name}.cc", content, is_index=False) for name, content in sorted(set(ops))),
            *(tensor.shard.file("cc") for tensor in tensors),
            *(
                GeneratedFile(f"{tag}.{kind}", render(f"model.{kind}", **variables), is_index=True)
                for kind in ("h", "cc")
            ),
        ]


def _take_ops(nets: MultiNet) -> list[bytes]:
    """Remove each op's type and arguments from the nets, and return them serialized. They hold no names.

    The tensors' offsets are cleared too, because the tensor shards have them.
    """
    taken = []
    for net in nets.net_def:
        for op in net.op:
            taken.append(Net(op=[Op(type=op.type, arg=op.arg)]).SerializeToString(deterministic=True))
            op.ClearField("type")
            op.ClearField("arg")
        for tensor in net.tensors:
            tensor.offset = 0
    return taken
