"""Deciding which tensors need an extent, and filling those extents.

An extent's place must be known before its tensor is converted, but whether it needs one depends
on its key, which takes a full read. Probes break that circle: a tensor whose probe is unknown is
certainly new, so it is hashed and converted in the same pass. Only the others are hashed first.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from streampack.model.files import InputFile
from streampack.model.tensors import Tensor
from streampack.pack.datafile import DamagedDataError, DataWriter
from streampack.pack.manifest_pb2 import Extent, Manifest
from streampack.pack.stamps import Memo
from streampack.stream.checking import StoredPack
from streampack.stream.fingerprints import SAMPLE, key_of
from streampack.stream.resume import Checkpoints
from streampack.stream.units import Job
from streampack.stream.workers import Digests, Workers


@dataclass(slots=True)
class Item:
    """A tensor on its way into the pack."""

    name: str
    tensor: Tensor
    # The hex digests of the source's sample and fingerprint. Part of its file's memo.
    known: list[str]
    extent: int = -1
    converted: bool = False

    @property
    def probe(self) -> bytes:
        return key_of(self.tensor, bytes.fromhex(self.known[0]))

    @property
    def fingerprint(self) -> bytes:
        return bytes.fromhex(self.known[1])

    @property
    def key(self) -> bytes | None:
        return key_of(self.tensor, self.fingerprint) if self.known[1] else None


Probed = TypeVar("Probed", Item, Extent)


def identify(
    tensors: Mapping[str, Tensor],
    memo_of: Callable[[InputFile], Memo],
    stored: Iterable[Extent],
    workers: Checkpoints,
) -> list[Item]:
    """Learn enough to tell the stored tensors from the new ones. Writes nothing."""
    items = []
    for name, tensor in tensors.items():
        view = tensor.source
        items.append(
            Item(name, tensor, memo_of(view.file).setdefault("tensors", {}).setdefault(view.place, ["", ""]))
        )
    _sample(items, workers.plain)
    probes = {extent.probe for extent in stored}
    _hash([item for item in items if item.probe in probes], workers)
    return items


def store(items: list[Item], data: DataWriter, old: StoredPack | None, workers: Checkpoints) -> None:
    """Give each item an extent. The layout depends on the tensors alone, not on what was known before."""
    placed = {extent.key: index for index, extent in enumerate(data.extents)}
    copyable = {extent.key: extent for extent in old.manifest.extents} if old else {}
    first, lookalikes = _split_lookalikes(item for item in items if item.key not in placed)

    def fill(new: list[Item]) -> None:
        jobs, originals = [], []
        for item in new:
            item.extent = data.reserve(item.tensor.dtype, item.tensor.shape)
            original = copyable.get(item.key or b"")
            tensor = old.view(original) if old and original else item.tensor
            jobs.append(Job(item.name, tensor, data.extents[item.extent].offset))
            originals.append(original)
        results = _write(jobs, data, workers)
        for item, job, original, digests in zip(new, jobs, originals, results, strict=True):
            if original is None:
                if item.key and digests.fingerprint != item.fingerprint:
                    raise item.tensor.source.file.changed()
                item.known[1], item.converted = digests.fingerprint.hex(), not digests.resumed
            else:
                _check_copy(job, original, digests)
            extent = data.extents[item.extent]
            extent.key, extent.probe = key_of(item.tensor, item.fingerprint), item.probe
            extent.checksum = digests.checksum
            placed[extent.key] = item.extent

    fill(first)
    _hash(lookalikes, workers)
    distinct: dict[bytes | None, Item] = {}
    for item in lookalikes:
        if item.key not in placed:
            distinct.setdefault(item.key, item)
    fill(list(distinct.values()))
    for item in items:
        item.extent = placed[key_of(item.tensor, item.fingerprint)]


def clean_order(manifest: Manifest) -> list[Extent]:
    """The live extents, in the order that `store` gives them in a new file."""
    live = dict.fromkeys(tensor.extent for tensor in manifest.tensors)
    first, lookalikes = _split_lookalikes(manifest.extents[index] for index in live)
    return first + lookalikes


def copy_extents(old: StoredPack, extents: list[Extent], data: DataWriter, workers: Checkpoints) -> None:
    names = {old.manifest.extents[tensor.extent].key: tensor.name for tensor in old.manifest.tensors}
    jobs = []
    for original in extents:
        view = old.view(original)
        copy = data.extents[data.reserve(view.dtype, view.shape)]
        copy.key, copy.probe, copy.checksum = original.key, original.probe, original.checksum
        jobs.append(Job(names[original.key], view, copy.offset))
    for job, original, digests in zip(jobs, extents, _write(jobs, data, workers), strict=True):
        _check_copy(job, original, digests)


def _split_lookalikes(things: Iterable[Probed]) -> tuple[list[Probed], list[Probed]]:
    """The first of each probe, and the rest."""
    first: dict[bytes, Probed] = {}
    lookalikes = [thing for thing in things if first.setdefault(thing.probe, thing) is not thing]
    return list(first.values()), lookalikes


def _write(jobs: list[Job], data: DataWriter, workers: Checkpoints) -> list[Digests]:
    data.check_space()
    return workers.run(jobs, None if data.dry_run else data.path)


def _check_copy(job: Job, original: Extent, digests: Digests) -> None:
    if digests.checksum != original.checksum:
        raise DamagedDataError(
            f"{job.tensor.source.file.path}: the stored bytes of {job.name!r} are damaged; "
            "build again to mend them"
        )


def _sample(items: list[Item], workers: Workers) -> None:
    unknown = _sharing_nothing(item for item in items if not item.known[0])
    jobs = [Job(item.name, item.tensor.source, first=SAMPLE, is_sample=True) for item in unknown]
    for item, digests in zip(unknown, workers.run(jobs), strict=True):
        item.known[0] = digests.fingerprint.hex()


def _sharing_nothing(items: Iterable[Item]) -> list[Item]:
    """Names that share their bytes in the source share `known`, and are read once."""
    return list({id(item.known): item for item in items}.values())


def _hash(items: list[Item], workers: Checkpoints) -> None:
    unknown = _sharing_nothing(item for item in items if item.key is None)
    results = workers.run([Job(item.name, item.tensor.source) for item in unknown])
    for item, digests in zip(unknown, results, strict=True):
        item.known[1] = digests.fingerprint.hex()
