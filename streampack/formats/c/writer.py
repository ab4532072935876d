"""The files of target `c`."""

from typing import Any

from streampack.core.errors import size_text
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.c import EMBED, TEMPLATES, text
from streampack.formats.c.overrides import read_overrides
from streampack.formats.c.rendering import Renderer
from streampack.formats.c.tensors import TensorShard, rows_of, tensor_shards
from streampack.formats.onnx.writer import OnnxGraphWriter
from streampack.graph.element_types import TO_ONNX
from streampack.pack.datafile import mark
from streampack.pack.generated import GeneratedFile
from streampack.pack.manifest import options_of
from streampack.pack.manifest_pb2 import Manifest
from streampack.storage.records import Memo

LARGE_ARRAY = 64 << 20
# The bounds on alignment: 16 suits every dtype, and linkers and loaders honour at most 4096.
_EMBEDDED_ALIGN = 16, 4096


class CWriter(OnnxGraphWriter):
    NEEDS_GRAPH = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        text.check_tag(options.tag)

    def file_names(self) -> list[str]:
        return list(_index_templates(self.tag, has_graph=False))

    def templates(self) -> dict[str, str]:
        return read_overrides(folder, self.tag) if (folder := self.options[TEMPLATES]) else {}

    @property
    def embeds_weights(self) -> bool:
        return self.options[EMBED] != "none"

    def lower(self, model: Model) -> bytes:
        note_large_arrays(model, self.options)
        return super().lower(model)

    def emit(self, manifest: Manifest) -> list[GeneratedFile]:
        tag = self.tag
        embed, align = embedding(options_of(manifest))
        render = Renderer(manifest.templates, tag, embed=embed, align=align)
        tensors = tensor_shards(manifest, render, embed, align)
        op_files, graph_variables = _graph(manifest, tensors if embed != "none" else [], render, self.memo)
        shard_files = [*op_files, *(shard.file for shard in tensors)]

        variables = {
            "dtypes": [
                {"name": dtype.name, "bits": dtype.bits, "onnx": number} for dtype, number in TO_ONNX.items()
            ],
            "data_file": manifest.data_file,
            "data_size": manifest.commits[-1].end,
            "mark": mark(manifest.commits[-1]),
            "marks": {shard.name: mark(shard.commit) for shard in tensors},
            "source_checksum": manifest.source_checksum.hex(),
            **_name_table(manifest, tensors),
            "tensor_shards": {shard.name: shard.size for shard in tensors},
            "sources": [f"{tag}.c", *(file.name for file in shard_files)],
            **graph_variables,
        }
        templates = _index_templates(tag, has_graph=bool(manifest.graph))
        return shard_files + [
            GeneratedFile(name, render(template, **variables), is_index=True)
            for name, template in templates.items()
        ]


def _index_templates(tag: str, *, has_graph: bool) -> dict[str, str]:
    return {
        f"{tag}.h": "model.h",
        f"{tag}.c": "model.c",
        **({f"{tag}_ort.h": "model_ort.h"} if has_graph else {}),
        "CMakeLists.txt": "CMakeLists.txt",
        f"{tag}.mk": "model.mk",
    }


def note_large_arrays(model: Model, options: Options) -> None:
    size = sum(tensor.nbytes for tensor in model.tensors.values())
    if options[EMBED] == "array" and size > LARGE_ARRAY:
        model.notes.append(
            f"--embed array turns {size_text(size)} of weights into four times as much source text; "
            f"above {size_text(LARGE_ARRAY)}, --embed incbin builds much faster"
        )


def embedding(options: dict[str, Any]) -> tuple[str, int]:
    """How the weights are embedded, and at what alignment."""
    return options.get("embed", "none"), min(max(options["align"], _EMBEDDED_ALIGN[0]), _EMBEDDED_ALIGN[1])


def _name_table(manifest: Manifest, shards: list[TensorShard]) -> dict[str, Any]:
    shard_names, rows = rows_of(shards, len(manifest.extents))
    names, tensors, scales = [], [], []
    for tensor in manifest.tensors:
        names.append(name := tensor.name.encode())
        tensors.append((name, shard_names[extent := tensor.extent], rows[extent]))
        scales.append((tensor.scales + 1, tensor.scale_axis) if tensor.HasField("scales") else (0, 0))
    return {"tensors": tensors, "scales": scales, "by_name": sorted(range(len(names)), key=names.__getitem__)}


def _graph(
    manifest: Manifest, embedded: list[TensorShard], render: Renderer, memo: Memo
) -> tuple[list[GeneratedFile], dict[str, Any]]:
    if not manifest.graph:
        return [], {"op_shards": [], "wiring": [], "steps": [], "graph_size": 0}
    from streampack.formats.c.graph import graph_files

    places = {member.number: (shard.name, member.position) for shard in embedded for member in shard.members}
    return graph_files(manifest, places, render, memo)
