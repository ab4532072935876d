"""Grouping the extents that tensors use into shards, which are separately compiled source files.

A changed tensor leaves one shard and joins one, so little has to be compiled again.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from streampack.pack.manifest_pb2 import Extent, Manifest

_TENSORS_PER_SHARD = 32
_SMALL_MODEL = 4096  # tensors
_MIN_EXTENTS_PER_SHARD, _MAX_SHARDS = 512, 256
EMBEDDED_BYTES_PER_SHARD = 16 << 20
_EMBEDDED_TENSORS_PER_SHARD = 256
STABLE_FILES = 16


class Member(NamedTuple):
    number: int  # in the manifest's extents
    extent: Extent
    position: int  # among the shard's embedded bytes


class Group:
    """The members of one shard. It makes them on demand, since a model can have a million."""

    def __init__(self, manifest: Manifest, numbers: Iterable[int], align: int, place: int) -> None:
        """`align` is 0 unless the bytes are embedded. `place` numbers the groups, empty ones included."""
        self.place = place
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


def group(manifest: Manifest, embed: str, align: int, *, is_stable: bool) -> list[Group]:
    """Each is made of stretches of the data file, since neighbours tend to change together."""
    if is_stable:
        found = _dealt(manifest)
    else:
        found = _by_number(manifest) if embed == "none" else _by_size(manifest, align)
    align = 0 if embed == "none" else align
    return [Group(manifest, numbers, align, place) for place, numbers in enumerate(found) if numbers]


def _live(manifest: Manifest) -> list[int]:
    return sorted({tensor.extent for tensor in manifest.tensors})


def _stretch(manifest: Manifest) -> int:
    """How many consecutive extents share a shard. Unused ones count too, so an append moves no boundary."""
    if (count := len(manifest.tensors)) <= _SMALL_MODEL:
        return _TENSORS_PER_SHARD
    return max(_MIN_EXTENTS_PER_SHARD, 1 << (count // _MAX_SHARDS).bit_length())


def _by_number(manifest: Manifest) -> list[list[int]]:
    size = _stretch(manifest)
    return [list(stretch) for _, stretch in groupby(_live(manifest), lambda index: index // size)]


def _dealt(manifest: Manifest) -> list[list[int]]:
    """Short stretches go to a fixed number of groups in turn, so that a small model uses most of them too."""
    size = _stretch(manifest) // 4
    groups: list[list[int]] = [[] for _ in range(STABLE_FILES)]
    for index in _live(manifest):
        groups[index // size % STABLE_FILES].append(index)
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
