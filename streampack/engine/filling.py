"""Storing tensors in containers: each file that has changed is written once, under a temporary name."""

import os
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from xxhash import xxh3_128

from streampack.core.blobs import Stamp
from streampack.core.errors import ConversionError, name_some
from streampack.core.system import sync_to_disk
from streampack.engine.checking import StoredPack, intact_containers
from streampack.engine.items import Item
from streampack.engine.planning import hash_leaves, hash_other_leaves, job_for, record
from streampack.engine.resume import Checkpoints
from streampack.pack.containers import Container
from streampack.pack.folder import check_encodable, check_space, temporary_path, write_at
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import Extent, Manifest
from streampack.pack.ownership import Ownership, is_behind_a_link

_ZEROS = bytes(1 << 20)


@dataclass(slots=True)
class _Layout:
    container: Container
    size: int = 0
    # The container's own bytes, by offset. Its zeros need no writing.
    literals: list[tuple[int, bytes]] = field(default_factory=list)
    # Each tensor in it, and the number of its extent.
    placed: list[tuple[Item, int]] = field(default_factory=list)


def identities(items: Sequence[Item], checkpoints: Checkpoints) -> list[Hashable]:
    """Equal for items with equal keys. Only those that share a probe have to be read for that."""
    probes = Counter(item.probe for item in items)
    hash_leaves([item for item in items if probes[item.probe] > 1], checkpoints)
    return [(item.probe, item.key if probes[item.probe] > 1 else None) for item in items]


class Filler:
    """Adds the files and the extents to the manifest, and gives each item its extent."""

    def __init__(
        self,
        manifest: Manifest,
        containers: Sequence[Container],
        items: Mapping[str, Item],
        owned: Ownership,
        old: StoredPack | None,
    ) -> None:
        """`items` are by the names that the containers use."""
        check_encodable(container.name for container in containers)
        self._manifest, self._items, self._owned, self._old = manifest, items, owned, old
        self._stored = old.numbers() if old else {}
        self._layouts = [self._lay_out(number, container) for number, container in enumerate(containers)]
        with_weights = (
            layout for layout in self._layouts if any(item.tensor.nbytes for item, _ in layout.placed)
        )
        manifest.data_file = next(with_weights, self._layouts[0]).container.name
        self._due = {
            number: layout
            for number, layout in enumerate(self._layouts)
            if not self._is_unchanged(number, layout)
        }
        # A file that is not known to be ours may still prove to be what this build writes, as when the
        # manifest was lost. One of another size cannot, and is refused before the long part.
        for layout in self._due.values():
            if (stamp := Stamp.at(owned.folder / layout.container.name)) is None or stamp.size != layout.size:
                owned.refuse_foreign(layout.container.name)

    def _lay_out(self, number: int, container: Container) -> _Layout:
        layout, extents, non_tensor_hash = _Layout(container), self._manifest.extents, xxh3_128()
        for piece in container.pieces:
            if isinstance(piece, str):
                item = self._items[piece]
                tensor, length = item.tensor, item.tensor.nbytes
                item.extent = len(extents) if item.extent < 0 else item.extent
                layout.placed.append((item, len(extents)))
                extents.add(
                    file=number,
                    offset=layout.size,
                    length=length,
                    dtype=tensor.dtype.name,
                    shape=tensor.shape,
                )
            elif isinstance(piece, int):
                for start in range(0, length := piece, len(_ZEROS)):
                    non_tensor_hash.update(_ZEROS[: piece - start])
            else:
                layout.literals.append((layout.size, piece))
                non_tensor_hash.update(piece)
                length = len(piece)
            layout.size += length
        self._manifest.files.add(
            name=container.name,
            checksum=non_tensor_hash.digest(),
            size=layout.size,
            is_index=container.is_index,
            is_replaced_in_place=container.is_replaced_in_place,
            is_asset=container.is_asset,
        )
        return layout

    def _original(self, item: Item) -> Extent | None:
        number = self._stored.get(item.key)
        return self._old.manifest.extents[number] if self._old and number is not None else None

    def _is_unchanged(self, number: int, layout: _Layout) -> bool:
        """Whether the previous build has this very file. If so, its entries in the manifest are completed."""
        before = self._owned.recorded.get(layout.container.name)
        if not (self._old and before):
            return False
        originals = [original for item, _ in layout.placed if (original := self._original(item))]
        if len(originals) < len(layout.placed):
            return False
        key = _key(layout.container, [original.checksum for original in originals])
        if key != before.key or not self._owned.is_as_recorded(before.name):
            return False
        self._manifest.files[number].key = key
        for (item, index), original in zip(layout.placed, originals, strict=True):
            extent = self._manifest.extents[index]
            extent.key, extent.probe, extent.checksum = original.key, item.probe, original.checksum
            if original.HasField("statistics"):
                extent.statistics.CopyFrom(original.statistics)
        return True

    def temporaries(self) -> dict[int, str]:
        return {
            number: temporary_path(self._owned.folder, layout.container.name).name
            for number, layout in self._due.items()
        }

    def fill(self, journal: Journal, checkpoints: Checkpoints, *, measure: bool) -> None:
        """Tensors that are stored already are copied, and only the others are computed."""
        extents, names = self._manifest.extents, self.temporaries()
        if not journal.dry_run:
            self._create(names, journal, is_shared=checkpoints.workers.executor.IS_REMOTE)
        placed = [pair for layout in self._due.values() for pair in layout.placed]
        # A remote worker's unit has to be one range of a file. Otherwise the source's order is faster to
        # read, and keeps a tensor beside its scales.
        if not checkpoints.workers.executor.IS_REMOTE:
            order = {id(item): position for position, item in enumerate(self._items.values())}
            placed.sort(key=lambda pair: order[id(pair[0])])
        originals = [self._original(item) for item, _ in placed]
        jobs = [
            job_for(item, names[extents[index].file], extents[index].offset, self._old, original, measure)
            for (item, index), original in zip(placed, originals, strict=True)
        ]
        results = checkpoints.run(jobs, None if journal.dry_run else self._owned.folder)
        hash_other_leaves((item for item, _ in placed), checkpoints)
        for (item, index), original, digests in zip(placed, originals, results, strict=True):
            record(item, extents[index], self._old, original, digests)
        for number, layout in self._due.items():
            checksums = [extents[index].checksum for _, index in layout.placed]
            self._manifest.files[number].key = _key(layout.container, checksums)
        self._share_extents()

    def _create(self, names: Mapping[int, str], journal: Journal, *, is_shared: bool) -> None:
        folder, new = (
            self._owned.folder,
            [number for number, name in names.items() if name not in journal.files],
        )
        check_space(folder, "the target's files need", sum(self._due[number].size for number in new))
        for number, layout in self._due.items():
            creating = 0 if names[number] in journal.files else os.O_CREAT | os.O_EXCL
            descriptor = os.open(folder / names[number], os.O_WRONLY | creating, 0o666)
            try:
                os.ftruncate(descriptor, layout.size)
                for offset, content in layout.literals:
                    write_at(descriptor, memoryview(content), offset)
                if is_shared:  # Other machines are about to write around these bytes.
                    sync_to_disk(descriptor)
            finally:
                os.close(descriptor)

    def _share_extents(self) -> None:
        """Equal tensors count as one conversion, and one that has no place takes that of another."""
        first: dict[bytes | None, Item] = {}
        for item in (item for item in self._items.values() if item.extent >= 0):
            item.converted &= first.setdefault(item.key, item) is item
        if unplaced := [item for item in self._items.values() if item.extent < 0]:
            if lost := [item.name for item in unplaced if item.key not in first]:
                raise ConversionError(f"the target has no place for {name_some(lost)}")
            for item in unplaced:
                item.extent = first[item.key].extent

    def changed(self, checkpoints: Checkpoints) -> list[str]:
        """After `fill`: the containers that differ from the files that have their names now."""
        owned, files = self._owned, [self._manifest.files[number] for number in self._due]
        # A file that was recorded under another key is known to differ. Format version 1 gave indexes none.
        alike = {
            file.name
            for file in files
            if (before := owned.recorded.get(file.name)) is None or before.key in (file.key, b"")
            if not is_behind_a_link(owned.folder, file.name)
        }
        same = intact_containers(owned.folder, self._manifest, alike, checkpoints.workers)
        # A crash can leave an empty manifest. Beside files that have our very bytes, it is ours.
        if same and (stamp := Stamp.at(owned.folder / owned.manifest_name)) and not stamp.size:
            owned.names.add(owned.manifest_name)
        return [file.name for number, file in zip(self._due, files, strict=True) if number not in same]


def _key(container: Container, checksums: Sequence[bytes]) -> bytes:
    """Stored manifests hold this, so a change would rewrite every file."""
    key, following = xxh3_128(), iter(checksums)
    for piece in container.pieces:
        if container.is_asset and isinstance(piece, bytes):
            key.update(piece)  # A tokenizer can be large, and its repr several times that.
        else:
            key.update(next(following) if isinstance(piece, str) else repr(piece).encode())
    return key.digest()
