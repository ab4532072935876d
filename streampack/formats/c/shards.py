"""Grouping the extents that tensors use into shards, which are separately compiled source files.

A changed tensor leaves one shard and joins one, so little has to be compiled again.
"""

from itertools import groupby
from typing import NamedTuple

from streampack.pack.manifest_pb2 import Extent, Manifest

_TENSORS_PER_SHARD = 32
_MAX_GROUPED_BY_KEY = 4096  # tensors
_MIN_EXTENTS_PER_SHARD, _MAX_SHARDS = 512, 256
EMBEDDED_BYTES_PER_SHARD = 16 << 20
_EMBEDDED_TENSORS_PER_SHARD = 256


class Member(NamedTuple):
    number: int  # in the manifest's extents
    extent: Extent
    position: int  # among the shard's embedded bytes


def group(manifest: Manifest, embed: str, align: int) -> list[list[Member]]:
    if embed != "none":
        return _by_size(manifest, align)
    return _by_key(manifest) if len(manifest.tensors) <= _MAX_GROUPED_BY_KEY else _by_number(manifest)


def _by_number(manifest: Manifest) -> list[list[Member]]:
    """Group consecutive extents, since neighbours tend to change together.

    In a large model, grouping by key would spread one changed source file over nearly every shard.
    """
    live = sorted({tensor.extent for tensor in manifest.tensors})
    size = max(_MIN_EXTENTS_PER_SHARD, 1 << (len(manifest.tensors) // _MAX_SHARDS).bit_length())
    extents = manifest.extents
    stretches = groupby(live, lambda index: index // size)
    return [[Member(index, extents[index], 0) for index in stretch] for _, stretch in stretches]


def _by_key(manifest: Manifest) -> list[list[Member]]:
    """Linear hashing: when the model grows by a shard, only one of the others is split."""
    count = max(1, -(-len(manifest.tensors) // _TENSORS_PER_SHARD))
    span = 1 << (count - 1).bit_length()
    groups: list[list[Member]] = [[] for _ in range(count)]
    for key, index in sorted(
        {(manifest.extents[tensor.extent].key, tensor.extent) for tensor in manifest.tensors}
    ):
        shard = int.from_bytes(key[:8], "big") % span
        groups[shard if shard < count else shard - span // 2].append(
            Member(index, manifest.extents[index], 0)
        )
    return [group for group in groups if group]


def _by_size(manifest: Manifest, align: int) -> list[list[Member]]:
    """Group consecutive extents up to a size. Unused ones count too, so an append moves no boundary."""
    live = {tensor.extent for tensor in manifest.tensors}
    groups: list[list[Member]] = [[]]
    size = count = position = 0
    for index, extent in enumerate(manifest.extents):
        padded = -(-extent.length // align) * align
        if size + padded > EMBEDDED_BYTES_PER_SHARD or count == _EMBEDDED_TENSORS_PER_SHARD:
            groups.append([])
            size = count = position = 0
        size, count = size + padded, count + 1
        if index in live:
            groups[-1].append(Member(index, extent, position))
            position += padded
    return [group for group in groups if group]
