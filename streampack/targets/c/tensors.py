"""Rendering the tensor shards, with or without their bytes."""

from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from streampack.errors import UsageError
from streampack.pack.commit import GeneratedFile
from streampack.pack.copies import Copy
from streampack.pack.datafile import MARK_SIZE
from streampack.pack.manifest_pb2 import Commit, Manifest
from streampack.targets.c import shards
from streampack.targets.c.rendering import Renderer

# Stands for the literals until they are streamed into the file.
_ROWS = "/* streampack: the rows of bytes */"


class TensorShard(NamedTuple):
    name: str
    members: list[shards.Member]
    size: int  # of its embedded bytes
    # The first commit that holds all of them. Later appends do not change its mark.
    commit: Commit
    file: GeneratedFile


def render_shard(render: Renderer, kind: str, **variables: Any) -> tuple[str, bytes]:
    """A shard's name, and so its symbol's, is a hash of its content."""
    name = f"{kind}_{xxh3_64_hexdigest(render(f'{kind}.{render.suffix}', shard=kind, **variables))}"
    return name, render(f"{kind}.{render.suffix}", shard=name, **variables)


def tensor_shards(manifest: Manifest, render: Renderer, embed: str, align: int) -> list[TensorShard]:
    groups = shards.by_key(manifest) if embed == "none" else shards.by_size(manifest, align)
    found = [_tensor_shard(members, manifest, render, embed) for members in groups]
    if len({shard.name for shard in found}) < len(found):
        raise UsageError(
            "tensor.c.j2 gives the same text for different shards; it must print each extent's key"
        )
    return sorted(found)


def _tensor_shard(
    members: list[shards.Member], manifest: Manifest, render: Renderer, embed: str
) -> TensorShard:
    size = members[-1].position + members[-1].extent.length if embed != "none" else 0
    last = max(extent.offset for _, extent, _ in members)
    commit = manifest.commits[bisect_right(manifest.commits, last, key=lambda commit: commit.end)]
    extents = [
        {
            "dtype": extent.dtype,
            "shape": list(extent.shape),
            "key": extent.key.hex(),
            "offset": extent.offset,
            "length": extent.length,
            "position": position,
        }
        for _, extent, position in members
    ]
    if embed != "array":
        name, content = render_shard(
            render,
            "tensor",
            extents=extents,
            size=size,
            data_file=manifest.data_file,
            mark_offset=commit.end - MARK_SIZE,
        )
        return TensorShard(
            name, members, size, commit, GeneratedFile(f"{name}.{render.suffix}", content, is_index=False)
        )

    from streampack.targets.c.arrays import ROW, literal_lines

    # The keys stand for the bytes, whatever the template prints.
    rows = _ROWS + "".join(extent.key.hex() for _, extent, _ in members)
    name, content = render_shard(render, "tensor", extents=extents, size=size, rows=rows, row_size=ROW)
    if content.count(rows.encode()) != 1:
        raise UsageError("with --embed array, tensor.c.j2 must print {{ rows }} once, as it is")
    head, tail = content.split(rows.encode())

    def stream(data: Path) -> Iterator[bytes]:
        yield head
        yield from literal_lines(members, data)
        yield tail

    return TensorShard(
        name,
        members,
        size,
        commit,
        GeneratedFile(f"{name}.{render.suffix}", Copy(stream, 4 * size), is_index=False),
    )
