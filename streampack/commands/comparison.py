"""Telling which tensors were added, removed, renamed and changed between two models."""

from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple, Self

from streampack.commands.reports import Change, Difference, Rename
from streampack.pack.manifest import has_data_file
from streampack.pack.manifest_pb2 import Manifest


class Entry(NamedTuple):
    fingerprint: bytes
    dtype: str | None  # None if it is not known
    shape: tuple[int, ...]


class Contents(NamedTuple):
    tensors: dict[str, Entry]
    graph_checksum: bytes  # empty without a graph

    @classmethod
    def stored(cls, manifest: Manifest, rows: Iterable[tuple[str, int]] | None = None) -> Self:
        """Of all its tensors, or of these names and their extents."""
        extents = {name: manifest.extents[at] for name, at in (_rows(manifest) if rows is None else rows)}
        entries = {name: Entry(at.checksum, at.dtype, tuple(at.shape)) for name, at in extents.items()}
        return cls(entries, manifest.source_graph_checksum)


def _rows(manifest: Manifest) -> Iterable[tuple[str, int]]:
    return map(attrgetter("name", "extent"), manifest.tensors)


def compare_builds(before: Manifest, after: Manifest) -> Difference:
    is_same_file = has_data_file(before) and before.data_file == after.data_file
    if not is_same_file or after.commits[: len(before.commits)] != before.commits[:]:
        return compare(Contents.stored(before), Contents.stored(after))
    # After an append the extents keep their numbers, so most tensors need no closer look.
    old, moved = dict(_rows(before)), []
    for name, extent in _rows(after):
        if old.get(name) == extent:
            del old[name]
        else:
            moved.append((name, extent))
    difference = compare(Contents.stored(before, old.items()), Contents.stored(after, moved))
    difference.unchanged += len(after.tensors) - len(moved)
    return difference


def compare(before: Contents, after: Contents) -> Difference:
    old, new = dict(before.tensors), dict(after.tensors)
    same = [name for name in new if name in old and old[name].fingerprint == new[name].fingerprint]
    for name in same:
        del old[name], new[name]

    # Values before names: exporters renumber, so a name may have passed to another tensor.
    holders: dict[bytes, deque[str]] = {}
    for name, entry in old.items():
        holders.setdefault(entry.fingerprint, deque()).append(name)
    renamed = [
        Rename(old=holders[entry.fingerprint].popleft(), new=name)
        for name, entry in new.items()
        if holders.get(entry.fingerprint)
    ]
    # If neither name takes part in another rename, two tensors changed, one of them to the other's values.
    left, arrived = {rename.old for rename in renamed}, {rename.new for rename in renamed}
    renamed = [
        rename
        for rename in renamed
        if not (
            rename.old in new and rename.old not in arrived and rename.new in old and rename.new not in left
        )
    ]
    for rename in renamed:
        del old[rename.old], new[rename.new]

    graphs = before.graph_checksum, after.graph_checksum
    graph_changed = all(graphs) and graphs[0] != graphs[1]
    return Difference(
        equal=not (old or new or renamed or graph_changed),
        added=[name for name in new if name not in old],
        removed=[name for name in old if name not in new],
        renamed=renamed,
        changed=[
            Change(
                name=name,
                reason=how_changed(old[name], new[name]),
                largest_difference=None,
                relative_difference=None,
            )
            for name in new
            if name in old
        ],
        unchanged=len(same),
        graph_changed=graph_changed,
    )


def how_changed(old: Entry, new: Entry) -> str:
    if old.shape != new.shape:
        return f"shape changed from {list(old.shape)} to {list(new.shape)}"
    if old.dtype and new.dtype and old.dtype != new.dtype:
        return f"dtype changed from {old.dtype} to {new.dtype}"
    return "values changed" if old.fingerprint != new.fingerprint else "conversion settings changed"
