"""Rendering the tensor shards, with or without their bytes."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from streampack.core.errors import UsageError
from streampack.formats.c import shards
from streampack.formats.c.rendering import Renderer, Shard
from streampack.pack.datafile import MARK_SIZE
from streampack.pack.generated import Streamed
from streampack.pack.manifest_pb2 import Commit, Manifest

# The template prints this placeholder, and the literals replace it as the file is written.
_ROWS = "/* streampack: the rows of bytes */"


class TensorShard(NamedTuple):
    name: str
    members: shards.Group
    size: int  # of its embedded bytes
    # The first commit that holds all of the members. Later appends do not change its mark.
    commit: Commit
    content: bytes | Streamed

    @property
    def shard(self) -> Shard:
        return Shard(self.name, self.content)


def tensor_shards(
    manifest: Manifest, render: Renderer, embed: str, align: int, *, is_stable: bool = False
) -> list[TensorShard]:
    identity = render.built_in_identity(f"tensor.{render.suffix}", "_incbin")
    found = []
    for members in shards.group(manifest, embed, align, is_stable=is_stable):
        size = members.embedded_size
        last = manifest.extents[max(members.numbers)].offset
        commit = manifest.commits[bisect_right(manifest.commits, last, key=lambda commit: commit.end)]
        place = {"data_file": manifest.data_file, "mark_offset": commit.end - MARK_SIZE}
        content: bytes | Streamed
        if embed == "array":
            name, content = _with_literals(members, render, size)
        elif identity:
            name, content = _lazily_rendered(
                members, render, identity, size=size, **place if embed == "incbin" else {}
            )
        else:
            name, content = render.named_by_text("tensor", extents=_extents(members), size=size, **place)
        found.append(TensorShard(name, members, size, commit, content))
    if len({shard.name for shard in found}) < len(found):
        raise UsageError(
            "tensor.c.j2 gives the same text for different shards; it must print each extent's key"
        )
    return found


def rows_of(found: list[TensorShard], extents: int) -> tuple[list[str], list[int]]:
    """By the number of each live extent: its shard, and its row there."""
    names, rows = [""] * extents, [0] * extents
    # The shards share these numbers, which would otherwise be an object for each extent.
    counting = list(range(max((len(shard.members) for shard in found), default=0)))
    for shard in found:
        for row, number in zip(counting, shard.members.numbers, strict=False):
            names[number], rows[number] = shard.name, row
    return names, rows


def runs_of(found: list[TensorShard], manifest: Manifest) -> list[tuple[int, int, int]]:
    """For each run of tensors in consecutive rows: its first tensor, the number of its shard, and its row.

    A build stores tensors mostly in their order, so there are about as many runs as shards.
    """
    names, rows = rows_of(found, len(manifest.extents))
    numbers = {shard.name: number for number, shard in enumerate(found)}
    runs, expected = [], None
    for index, tensor in enumerate(manifest.tensors):
        name, row = names[extent := tensor.extent], rows[extent]
        if (name, row) != expected:
            runs.append((index, numbers[name], row))
        expected = name, row + 1
    return runs


def _extents(members: shards.Group, kind: Callable[..., Any] = dict) -> list[Any]:
    """Users' templates get dicts. Jinja2 is quicker with attributes."""
    return [
        kind(
            dtype=extent.dtype,
            shape=extent.shape[:],
            key=extent.key.hex(),
            offset=extent.offset,
            length=extent.length,
            position=position,
        )
        for _, extent, position in members
    ]


def _lazily_rendered(
    members: shards.Group, render: Renderer, identity: bytes, **variables: Any
) -> tuple[str, Streamed]:
    """Name a shard by a hash of its inputs, so that one whose file exists need not be rendered."""
    # An extent's key covers its dtype and its shape too.
    places = b"".join([b"%s %d " % (extent.key, extent.offset) for extent in members.extents()])
    name = f"tensor_{xxh3_64_hexdigest(identity + repr(variables).encode() + places)}"

    def text(_: Path) -> Iterator[bytes]:
        yield render(
            f"tensor.{render.suffix}", shard=name, extents=_extents(members, SimpleNamespace), **variables
        )

    return name, Streamed(text, 0)


def _with_literals(members: shards.Group, render: Renderer, size: int) -> tuple[str, Streamed]:
    from streampack.formats.c.arrays import ROW, literal_lines

    # The keys go into the placeholder, so that the name changes with the bytes under any template.
    rows = _ROWS + "".join(extent.key.hex() for extent in members.extents())
    name, content = render.named_by_text(
        "tensor", extents=_extents(members), size=size, rows=rows, row_size=ROW
    )
    if content.count(rows.encode()) != 1:
        raise UsageError("with --embed array, tensor.c.j2 must print {{ rows }} once, as it is")
    head, tail = content.split(rows.encode())

    def stream(data: Path) -> Iterator[bytes]:
        yield head
        yield from literal_lines(members, data)
        yield tail

    return name, Streamed(stream, 4 * size)
