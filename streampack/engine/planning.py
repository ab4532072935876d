"""Deciding which tensors need an extent, and filling those extents.

An extent's place must be known before its tensor is converted, but whether it needs one depends
on its key, which takes a full read. Probes break that circle: a tensor whose probe is unknown is
certainly new, so it is hashed and converted in the same pass. Only the others are hashed first.
"""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import TypeVar

from streampack.core.blobs import Blob
from streampack.core.statistics import ValueStatistics
from streampack.core.tensors import Tensor
from streampack.engine.checking import StoredPack
from streampack.engine.fingerprints import SAMPLE
from streampack.engine.items import Item, Known, recall
from streampack.engine.resume import Checkpoints
from streampack.engine.spans import Digests, Job
from streampack.engine.workers import Workers
from streampack.pack.datafile import DamagedDataError, DataWriter
from streampack.pack.manifest_pb2 import Extent, Manifest, Statistics
from streampack.pack.stamps import Memo

Probed = TypeVar("Probed", Item, Extent)


def identify(
    tensors: Mapping[str, Tensor],
    memo_of: Callable[[Blob], Memo],
    stored: Iterable[Extent],
    workers: Checkpoints,
) -> list[Item]:
    """Learn enough to tell the stored tensors from the new ones. Writes nothing."""
    items = recall(tensors, memo_of)
    unknown = [item for item in items if item.key is None]
    _sample(unknown, workers.plain)
    probes = set(map(attrgetter("probe"), stored)) if unknown else ()
    # Beside an extent without a probe, no tensor is certainly new.
    _hash(
        [item for item in unknown if item.probe in probes or b"" in probes or item.must_be_hashed_first],
        workers,
    )
    return items


def source_fingerprints(tensors: Mapping[str, Tensor], workers: Workers) -> list[bytes]:
    """Each tensor's fingerprint as a manifest records it, read afresh."""
    items = recall(tensors, lambda file: {})
    _hash(items, workers)
    return [item.fingerprint for item in items]


def store(
    items: list[Item], data: DataWriter, old: StoredPack | None, workers: Checkpoints, *, measure: bool
) -> None:
    """Give each item an extent. The layout depends on the tensors alone, not on what was known before."""
    stored = old.numbers() if old else {}
    placed, stored = ({}, stored) if data.is_new else (stored, {})
    first, lookalikes = _split_lookalikes(item for item in items if item.key not in placed)

    def fill(new: list[Item]) -> None:
        jobs, originals = [], []
        for item in new:
            item.extent = data.reserve(item.tensor.dtype, item.tensor.shape)
            original = old.manifest.extents[stored[item.key]] if old and item.key in stored else None
            tensor = old.view(original) if old and original else item.tensor
            jobs.append(
                Job(
                    item.label,
                    tensor,
                    data.path.name,
                    data.extents[item.extent].offset,
                    measure=measure and not original,
                )
            )
            originals.append(original)
        results = _write(jobs, data, workers)
        for item, job, original, digests in zip(new, jobs, originals, results, strict=True):
            if original is None:
                _learn_fingerprint(item, digests)
                item.converted = not digests.resumed
            else:
                _check_copy(job, original, digests)
            extent = data.extents[item.extent]
            extent.key, extent.probe = item.key or b"", item.probe
            extent.checksum = digests.checksum
            _keep_statistics(extent, original, digests.statistics)
            placed[item.key] = item.extent

    fill(first)
    _hash(lookalikes, workers)
    distinct: dict[bytes | None, Item] = {}
    for item in lookalikes:
        if item.key not in placed:
            distinct.setdefault(item.key, item)
    fill(list(distinct.values()))
    for item in items:
        item.extent = placed[item.key]
    if measure:
        _measure_the_rest(items, data, workers.plain)


def _keep_statistics(extent: Extent, original: Extent | None, statistics: ValueStatistics | None) -> None:
    if statistics:
        extent.statistics.CopyFrom(Statistics(**statistics._asdict()))
    elif original and original.HasField("statistics"):
        extent.statistics.CopyFrom(original.statistics)


def _measure_the_rest(items: list[Item], data: DataWriter, workers: Workers) -> None:
    """Extents from a build that took no statistics are converted once more, in memory."""
    lacking = {
        item.extent: item
        for item in items
        if not data.extents[item.extent].HasField("statistics") and not item.is_auxiliary
    }
    results = workers.run([Job(item.label, item.tensor, measure=True) for item in lacking.values()])
    for item, digests in zip(lacking.values(), results, strict=True):
        _learn_fingerprint(item, digests)
        _keep_statistics(data.extents[item.extent], None, digests.statistics)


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
        _keep_statistics(copy, original, None)
        jobs.append(Job(names[original.key], view, data.path.name, copy.offset))
    for job, original, digests in zip(jobs, extents, _write(jobs, data, workers), strict=True):
        _check_copy(job, original, digests)


def _split_lookalikes(things: Iterable[Probed]) -> tuple[list[Probed], list[Probed]]:
    """The first of each probe, and the rest."""
    first: dict[bytes, Probed] = {}
    lookalikes = [thing for thing in things if first.setdefault(thing.probe, thing) is not thing]
    return list(first.values()), lookalikes


def _write(jobs: list[Job], data: DataWriter, workers: Checkpoints) -> list[Digests]:
    if not jobs:
        return []
    data.check_space()
    if workers.plain.executor.IS_REMOTE:
        data.lend()
    return workers.run(jobs, None if data.dry_run else data.path)


def _check_copy(job: Job, original: Extent, digests: Digests) -> None:
    if digests.checksum != original.checksum:
        raise DamagedDataError(
            f"{job.tensor.leaves[0].file.path}: the stored bytes of {job.name!r} are damaged; "
            "build again to mend them"
        )


def _learn_fingerprint(item: Item, digests: Digests) -> None:
    if digests.fingerprint:
        if item.known[0].fingerprint not in (b"", digests.fingerprint):
            raise item.tensor.leaves[0].file.changed()
        item.known[0].fingerprint = digests.fingerprint


def _sample(items: list[Item], workers: Workers) -> None:
    jobs, known = _leaf_jobs(items, attrgetter("sample"), first=SAMPLE)
    for leaf, digests in zip(known, workers.run(jobs), strict=True):
        leaf.sample = digests.fingerprint


def _hash(items: list[Item], workers: Checkpoints | Workers) -> None:
    jobs, known = _leaf_jobs(items, attrgetter("fingerprint"))
    for leaf, digests in zip(known, workers.run(jobs), strict=True):
        leaf.fingerprint = digests.fingerprint


def _leaf_jobs(
    items: list[Item], digest_of: Callable[[Known], bytes], first: int | None = None
) -> tuple[list[Job], list[Known]]:
    """A job for each leaf that lacks this digest. A leaf that several tensors share is read once."""
    jobs: dict[int, Job] = {}
    lacking: dict[int, Known] = {}
    for item in items:
        for leaf, known in zip(item.tensor.leaves, item.known, strict=True):
            if not digest_of(known):
                jobs[id(known)] = Job(item.name, leaf, first=first, is_sample=first is not None)
                lacking[id(known)] = known
    return list(jobs.values()), list(lacking.values())
