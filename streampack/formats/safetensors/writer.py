"""Target `safetensors`: one file, or shards and an index, named as Hugging Face's libraries expect."""

import json
from collections.abc import Mapping
from math import prod

from streampack.core import dtypes
from streampack.core.errors import ConversionError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats import exports
from streampack.formats.safetensors.codes import TO_CODE
from streampack.formats.safetensors.reader import MAX_JSON_BYTES
from streampack.pack.commit import GeneratedFile
from streampack.pack.copies import Copy
from streampack.pack.manifest import options_of
from streampack.pack.manifest_pb2 import Extent, Manifest

RENDERS_GRAPH = False
COPIES_WEIGHTS = True
OPTIONS = ("max_shard_size",)

_METADATA = "__metadata__"


def index_files(options: Options) -> list[str]:
    return [f"{options.tag}.safetensors", f"{options.tag}.safetensors.index.json"]


def lower(model: Model, options: Options) -> bytes:
    if _METADATA in model.tensors and not options.obfuscate:
        raise ConversionError(
            f"safetensors reserves the name {_METADATA!r}; rename that tensor, or --exclude it"
        )
    return exports.lower(
        model, options, lambda dtype, shape: dtype in TO_CODE and prod(shape) * dtype.bits % 8 == 0
    )


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    shards = _shards(manifest, options_of(manifest)["max_shard_size"])
    if len(shards) == 1:
        return [GeneratedFile(f"{tag}.safetensors", _file(shards[0], manifest.metadata), is_index=True)]
    named = {
        f"{tag}-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)
    }
    index = {
        "metadata": {"total_size": sum(extent.length for shard in shards for extent in shard.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    return [
        *(
            GeneratedFile(file, _file(shard, manifest.metadata), is_index=False)
            for file, shard in named.items()
        ),
        GeneratedFile(f"{tag}.safetensors.index.json", text.encode(), is_index=True),
    ]


def _shards(manifest: Manifest, limit: int) -> list[dict[str, Extent]]:
    """Names and sizes alone decide this, so new values move no tensor to another shard."""
    shards: list[dict[str, Extent]] = [{}]
    size = 0
    for tensor in sorted(manifest.tensors, key=lambda tensor: tensor.name):
        extent = manifest.extents[tensor.extent]
        if size and size + extent.length > limit:
            shards.append({})
            size = 0
        shards[-1][tensor.name] = extent
        size += extent.length
    return shards


def _file(tensors: dict[str, Extent], metadata: Mapping[str, str]) -> Copy:
    header: dict[str, object] = {_METADATA: dict(sorted(metadata.items()))} if metadata else {}
    # The format allows no padding. With wide types first, each tensor is aligned without it.
    ordered = sorted(tensors.items(), key=lambda item: -dtypes.BY_NAME[item[1].dtype].bits)
    position = 0
    for name, extent in ordered:
        header[name] = {
            "dtype": TO_CODE[dtypes.BY_NAME[extent.dtype]],
            "shape": list(extent.shape),
            "data_offsets": [position, position + extent.length],
        }
        position += extent.length
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_BYTES:
        raise ConversionError(
            "a safetensors header would exceed the library's 100 MB; lower --max-shard-size"
        )
    return exports.copy_of([len(text).to_bytes(8, "little") + text, *(extent for _, extent in ordered)])
