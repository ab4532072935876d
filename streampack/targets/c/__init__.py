"""Target `c`: a C99 library that maps the data file and knows its tensors and its graph."""

from typing import Any

from xxhash import xxh3_64_hexdigest

from streampack.model import dtypes
from streampack.options import Options
from streampack.pack.commit import GeneratedFile
from streampack.pack.datafile import mark
from streampack.pack.manifest_pb2 import Manifest
from streampack.targets.c import text
from streampack.targets.c.rendering import Renderer
from streampack.targets.c.shards import group_extents
from streampack.targets.pack import lower

__all__ = ["RENDERS_GRAPH", "emit", "index_files", "lower"]

RENDERS_GRAPH = True


def index_files(options: Options) -> list[str]:
    text.check_tag(options.tag)
    return list(_index_templates(options.tag))


def _index_templates(tag: str) -> dict[str, str]:
    return {
        f"{tag}.h": "model.h",
        f"{tag}.c": "model.c",
        "CMakeLists.txt": "CMakeLists.txt",
        f"{tag}.mk": "model.mk",
    }


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    render = Renderer(tag)
    shards: dict[str, bytes] = {}

    def add_shard(kind: str, **variables: Any) -> str:
        """A shard's name, and so its symbol's, is a hash of its content."""
        unnamed = render(f"{kind}.c", shard=kind, **variables)
        shard = f"{kind}_{xxh3_64_hexdigest(unnamed)}"
        shards[shard] = render(f"{kind}.c", shard=shard, **variables)
        return shard

    places = {}
    for group in group_extents(manifest):
        shard = add_shard("tensor", extents=[manifest.extents[index] for index in group])
        places.update({index: (shard, position) for position, index in enumerate(group)})
    tensor_shards = sorted(shards)

    wiring, op_shards = b"", []
    steps: list[int] = []
    if manifest.graph:
        from streampack.targets.c.ops import cut_ops, split_graph
        from streampack.targets.onnx_graph import bind

        wiring, steps, ops = split_graph(bind(manifest))
        op_shards = [add_shard("op", blocks=text.blocks(content)) for content in cut_ops(ops)]

    names = [tensor.name.encode() for tensor in manifest.tensors]
    variables = {
        "dtypes": dtypes.ALL,
        "data_file": manifest.data_file,
        "data_size": manifest.commits[-1].end,
        "mark": mark(manifest.commits[-1]),
        "source_checksum": manifest.source_checksum.hex(),
        "tensors": [
            (name, *places[tensor.extent]) for name, tensor in zip(names, manifest.tensors, strict=True)
        ],
        "by_name": sorted(range(len(names)), key=names.__getitem__),
        "tensor_shards": tensor_shards,
        "op_shards": op_shards,
        "wiring": text.blocks(wiring),
        "steps": steps,
        "graph_size": sum(steps),
        "sources": [f"{tag}.c", *(f"{shard}.c" for shard in sorted(shards))],
    }
    return [
        *(GeneratedFile(f"{shard}.c", shards[shard], is_index=False) for shard in sorted(shards)),
        *(
            GeneratedFile(name, render(template, **variables), is_index=True)
            for name, template in _index_templates(tag).items()
        ),
    ]
