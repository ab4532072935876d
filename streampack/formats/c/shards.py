"""Grouping the extents that tensors use into shards, which are separately compiled source files.

A changed tensor leaves one shard and joins one, so little has to be compiled again.
"""

from array import array
from collections.abc import Iterable, Iterator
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


class Group:
    """The members of one shard. It makes them on demand, since a model can have a million."""

    def __init__(self, manifest: Manifest, numbers: Iterable[int], align: int = 0) -> None:
        """With an alignment, their bytes are embedded."""
        self._extents, self._align = manifest.extents, align
        self.numbers = array("q", numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Member]:
        position = 0
        for number in self.numbers:
            yield Member(number, extent := self._extents[number], position)
            position += self._align and _padded(extent, self._align)

    def extents(self) -> Iterator[Extent]:
        return map(self._extents.__getitem__, self.numbers)

    @property
    def embedded_size(self) -> int:
        return max(position + extent.length for _, extent, position in self) if self._align else 0


def group(manifest: Manifest, embed: str, align: int) -> list[Group]:
    if embed != "none":
        return [Group(manifest, numbers, align) for numbers in _by_size(manifest, align) if numbers]
    found = _by_key(manifest) if len(manifest.tensors) <= _MAX_GROUPED_BY_KEY else _by_number(manifest)
    return [Group(manifest, numbers) for numbers in found if numbers]


def _by_number(manifest: Manifest) -> list[list[int]]:
    """Group consecutive extents, since neighbours tend to change together.

    In a large model, grouping by key would spread one changed source file over nearly every shard.
    """
    live = sorted({tensor.extent for tensor in manifest.tensors})
    size = max(_MIN_EXTENTS_PER_SHARD, 1 << (len(manifest.tensors) // _MAX_SHARDS).bit_length())
    return [list(stretch) for _, stretch in groupby(live, lambda index: index // size)]


def _by_key(manifest: Manifest) -> list[list[int]]:
    """Linear hashing: when the model grows by a shard, only one of the others is split."""
    count = max(1, -(-len(manifest.tensors) // _TENSORS_PER_SHARD))
    span = 1 << (count - 1).bit_length()
    groups: list[list[int]] = [[] for _ in range(count)]
    for key, index in sorted(
        {(manifest.extents[tensor.extent].key, tensor.extent) for tensor in manifest.tensors}
    ):
        shard = int.from_bytes(key[:8], "big") % span
        groups[shard if shard < count else shard - span // 2].append(index)
    return groups


def _by_size(manifest: Manifest, align: int) -> list[list[int]]:
    """Group consecutive extents up to a size. Unused ones count too, so an append moves no boundary."""
    live = {tensor.extent for tensor in manifest.tensors}
    groups: list[list[int]] = [[]]
    size = count = 0
    for index, extent in enumerate(manifest.extents):
        padded = _padded(extent, align)
        if size + padded > EMBEDDED_BYTES_PER_SHARD or count == _EMBEDDED_TENSORS_PER_SHARD:
            groups.append([])
            size = count = 0
        size, count = size + padded, count + 1
        if index in live:
            groups[-1].append(index)
    return groups


def _padded(extent: Extent, align: int) -> int:
    return -(-extent.length // align) * align
