"""The files of target `c`."""

from typing import Any

from xxhash import xxh3_128

from streampack.core.errors import UsageError, size_text
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.c import EMBED, STABLE_NAMES, TEMPLATE_FOLDER, TEMPLATES, text
from streampack.formats.c.graph import GraphShards
from streampack.formats.c.overrides import LAYOUT_1_FOLDER, LAYOUT_2_MARK, layout_1_overrides, read_overrides
from streampack.formats.c.rendering import Renderer, Shard
from streampack.formats.c.shards import STABLE_FILES
from streampack.formats.c.stable import stable_files, stable_names
from streampack.formats.c.tensors import TensorShard, rows_of, runs_of, tensor_shards
from streampack.formats.onnx.writer import OnnxGraphWriter
from streampack.graph.element_types import TO_ONNX
from streampack.pack.datafile import mark
from streampack.pack.generated import GeneratedFile, Link
from streampack.pack.manifest import options_of
from streampack.pack.manifest_pb2 import Manifest

LARGE_ARRAY = 64 << 20
# The bounds on alignment: 16 suits every dtype, and linkers and loaders honour at most 4096.
_EMBEDDED_ALIGN = 16, 4096


class CWriter(OnnxGraphWriter):
    NEEDS_GRAPH = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        text.check_tag(options.tag)

    def file_names(self) -> list[str]:
        stable = [f"{self.tag}.data", *stable_names(self.tag)] if self.options[STABLE_NAMES] else []
        return [*_index_templates(self.tag, has_runtime=bool(stable), has_index=True), *stable]

    def templates(self) -> dict[str, str]:
        overrides = read_overrides(folder, self.tag) if (folder := self.options[TEMPLATES]) else {}
        if self.options[STABLE_NAMES] and (names := layout_1_overrides(overrides)):
            raise UsageError(
                f"--stable-names needs templates of layout 2, and {names[0]} in {folder} lacks "
                f"{LAYOUT_2_MARK}; start from the one in {TEMPLATE_FOLDER}"
            )
        return overrides

    @property
    def embeds_weights(self) -> bool:
        return self.options[EMBED] != "none"

    def lower(self, model: Model) -> bytes:
        note_large_arrays(model, self.options)
        return super().lower(model)

    def emit(self, manifest: Manifest) -> list[GeneratedFile]:
        tag, is_stable = self.tag, self.options[STABLE_NAMES]
        embed, align = embedding(options := options_of(manifest))
        # Layout 1 keeps the index, the names and the wiring in model.c.
        has_index = not layout_1_overrides(manifest.templates)
        folder = TEMPLATE_FOLDER if has_index else LAYOUT_1_FOLDER
        render = Renderer(manifest.templates, tag, folder, embed=embed, align=align)
        tensors = tensor_shards(manifest, render, embed, align, is_stable=is_stable)
        graph = GraphShards(manifest, render, self.memo, as_one=is_stable) if manifest.graph else None
        ops = graph.ops if graph else []
        names = _names_shard(manifest, render) if has_index else None
        wiring = graph.wiring(names.name) if graph and names else None

        if is_stable:
            # None stands for a file that this model leaves empty.
            placed = {tensor.members.place: tensor.shard for tensor in tensors}
            shards = [names, wiring, ops[0] if ops else None, *map(placed.get, range(STABLE_FILES))]
            files = stable_files(tag, shards, render)
        else:
            shards = [names, wiring, *sorted(ops), *(tensor.shard for tensor in tensors)]
            files = [shard.file() for shard in shards if shard]
        index = [f"{tag}_index.c"] if has_index else []
        sources = [f"{tag}.c", *index, *(file.name for file in files)]
        # The build rules then read the tensor shards, which come last, from the index.
        index_lists_tensors = has_index and not is_stable
        fixed_sources = sources[: len(sources) - len(tensors)] if index_lists_tensors else sources

        variables = {
            **_heading(manifest, tensors),
            "data_align": options["align"],
            "names_shard": names and names.name,
            "wiring_shard": wiring and wiring.name,
            "op_shards": [shard.name for shard in ops],
            "runs": runs_of(tensors, manifest),
            "sources": sources,
            "fixed_sources": fixed_sources,
            "index_lists_tensors": index_lists_tensors,
        }
        if manifest.templates:
            variables |= _tables_for_users(manifest, tensors, graph, is_embedded=embed != "none")
        templates = _index_templates(tag, has_runtime=bool(graph or is_stable), has_index=has_index)
        if is_stable:
            files.append(GeneratedFile(f"{tag}.data", Link(manifest.data_file), is_index=False))
        return [
            *files,
            *(
                GeneratedFile(name, render(template, **variables), is_index=True)
                for name, template in templates.items()
            ),
        ]


def _index_templates(tag: str, *, has_runtime: bool, has_index: bool) -> dict[str, str]:
    return {
        f"{tag}.h": "model.h",
        f"{tag}.c": "model.c",
        **({f"{tag}_index.c": "model_index.c"} if has_index else {}),
        **({f"{tag}_ort.h": "model_ort.h"} if has_runtime else {}),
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


def _heading(manifest: Manifest, tensors: list[TensorShard]) -> dict[str, Any]:
    checksums, extents = xxh3_128(), manifest.extents
    for tensor in manifest.tensors:
        checksums.update(extents[tensor.extent].checksum)
    return {
        "dtypes": [
            {"name": dtype.name, "bits": dtype.bits, "onnx": number} for dtype, number in TO_ONNX.items()
        ],
        "data_file": manifest.data_file,
        "data_size": manifest.commits[-1].end,
        "mark": mark(manifest.commits[-1]),
        "marks": {shard.name: mark(shard.commit) for shard in tensors},
        "checksum": checksums.digest(),
        "source_checksum": manifest.source_checksum.hex(),
        "tensor_shards": {shard.name: shard.size for shard in tensors},
    }


def _name_table(manifest: Manifest) -> dict[str, Any]:
    names = [tensor.name.encode() for tensor in manifest.tensors]
    scales = [
        (tensor.scales + 1, tensor.scale_axis) if tensor.HasField("scales") else (0, 0)
        for tensor in manifest.tensors
    ]
    return {"names": names, "scales": scales, "by_name": sorted(range(len(names)), key=names.__getitem__)}


def _names_shard(manifest: Manifest, render: Renderer) -> Shard:
    inputs = xxh3_128()
    for tensor in manifest.tensors:
        scales = (tensor.scales, tensor.scale_axis) if tensor.HasField("scales") else None
        inputs.update(f"{tensor.name!a}{scales}".encode())
    return render.shard("names", inputs.digest(), lambda: _name_table(manifest))


def _tables_for_users(
    manifest: Manifest, tensors: list[TensorShard], graph: GraphShards | None, *, is_embedded: bool
) -> dict[str, Any]:
    """The variables that only overrides and layout 1 use. They take time for each tensor and each op."""
    table, (shards, rows) = _name_table(manifest), rows_of(tensors, len(manifest.extents))
    table["tensors"] = [
        (name, shards[tensor.extent], rows[tensor.extent])
        for name, tensor in zip(table.pop("names"), manifest.tensors, strict=True)
    ]
    if not graph:
        return table | {"wiring": [], "steps": [], "graph_size": 0}
    embedded = tensors if is_embedded else []
    return table | graph.bound(
        {member.number: (shard.name, member.position) for shard in embedded for member in shard.members}
    )
