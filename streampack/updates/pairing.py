"""Choosing the old tensor or text that a new one is coded against. A poor choice only costs bytes."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import PurePath

from streampack.pack.manifest_pb2 import Manifest
from streampack.updates import naming
from streampack.updates.builds import Build


def tensor_bases(old: Manifest, new: Manifest, numbers: Sequence[int]) -> dict[int, int]:
    """For those of these new extents that have one, the number of an old extent of the same dtype."""
    by_name, wanted = {row.name: row.extent for row in old.tensors}, set(numbers)
    bases: dict[int, int] = {}
    for row in new.tensors:
        is_known = row.extent in wanted and row.name in by_name
        if is_known and old.extents[by_name[row.name]].dtype == new.extents[row.extent].dtype:
            bases.setdefault(row.extent, by_name[row.name])
    # A dead or renamed tensor takes one of the replaced tensors of its size. Their order rarely changes.
    live = {row.extent for row in new.tensors}
    staying = {new.extents[number].checksum for number in live}
    replaced = sorted(n for n in set(by_name.values()) if old.extents[n].checksum not in staying)
    taken = set(bases.values())
    for_live = _by_size(old, [number for number in replaced if number not in taken])
    for_dead = _by_size(old, replaced)
    for number in (number for number in numbers if number not in bases):
        extent = new.extents[number]
        if candidates := (for_live if number in live else for_dead).get((extent.dtype, extent.length)):
            bases[number] = next(candidates)
    return bases


def _by_size(manifest: Manifest, numbers: Sequence[int]) -> dict[tuple[str, int], Iterator[int]]:
    groups: dict[tuple[str, int], list[int]] = {}
    for number in numbers:
        groups.setdefault((manifest.extents[number].dtype, manifest.extents[number].length), []).append(
            number
        )
    return {size: cycle(group) for size, group in groups.items()}


def text_bases(old: Build, new: Build) -> dict[int, int]:
    """For the new files that have one, the number of an old file."""
    before, after = (
        {file.name: n for n, file in enumerate(naming.portable(b.manifest, b.folder).files) if n in b.texts}
        for b in (old, new)
    )
    # A shard's name changes with its content. Its predecessor is the dropped file that is nearest in size.
    dropped: dict[str, list[tuple[int, int]]] = {}
    for size, number, name in sorted((old.texts[n].size, n, name) for name, n in before.items()):
        if name not in after:
            dropped.setdefault(PurePath(name).suffix, []).append((size, number))
    bases = {}
    for name, number in after.items():
        if name in before:
            bases[number] = before[name]
        elif candidates := dropped.get(PurePath(name).suffix):
            size = new.texts[number].size
            place = bisect_left(candidates, (size, 0))
            near = candidates[max(0, place - 1) : place + 1]
            bases[number] = min((abs(other - size), base) for other, base in near)[1]
    return bases
