"""Telling the tensors that are stored already from the new ones, and recording what a job has stored.

An extent's place must be known before its tensor is converted, but whether it needs one depends
on its key, which takes a full read. Probes break that circle: a tensor whose probe is unknown is
certainly new, so it is hashed and converted in the same pass. Only the others are hashed first.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

from streampack.core.blobs import Blob
from streampack.core.fingerprints import SAMPLE
from streampack.core.tensors import Tensor
from streampack.engine.checking import StoredPack
from streampack.engine.items import Item, Known, recall
from streampack.engine.resume import Checkpoints
from streampack.engine.spans import Digests, Job
from streampack.engine.workers import Workers
from streampack.pack.datafile import DamagedDataError
from streampack.pack.manifest_pb2 import Extent, Statistics
from streampack.storage.records import Memo


def identify(
    tensors: Mapping[str, Tensor],
    memo_of: Callable[[Blob], Memo],
    stored: Iterable[Extent],
    checkpoints: Checkpoints,
) -> list[Item]:
    """Learn enough to tell the stored tensors from the new ones. Writes nothing."""
    items = recall(tensors, memo_of)
    unknown = [item for item in items if item.key is None]
    _sample(unknown, checkpoints.workers)
    probes = set(map(attrgetter("probe"), stored)) if unknown else ()
    # Beside an extent without a probe, no tensor is certainly new.
    hash_leaves(
        [item for item in unknown if item.probe in probes or b"" in probes or item.must_be_hashed_first],
        checkpoints,
    )
    return items


def source_fingerprints(tensors: Mapping[str, Tensor], workers: Workers) -> list[bytes]:
    """Each tensor's fingerprint as a manifest records it, read afresh."""
    items = recall(tensors, lambda file: {})
    hash_leaves(items, workers)
    return [item.fingerprint for item in items]


def split_lookalikes(items: Iterable[Item]) -> tuple[list[Item], list[Item]]:
    """The first of each probe, and the rest: the lookalikes, which may turn out equal to an earlier item."""
    first: dict[bytes, Item] = {}
    lookalikes = [item for item in items if first.setdefault(item.probe, item) is not item]
    return list(first.values()), lookalikes


def _learn_fingerprint(item: Item, digests: Digests) -> None:
    if digests.fingerprint:
        if item.known[0].fingerprint not in (b"", digests.fingerprint):
            raise item.tensor.leaves[0].file.changed()
        item.known[0].fingerprint = digests.fingerprint


def _sample(items: list[Item], workers: Workers) -> None:
    jobs, known = _leaf_jobs(items, attrgetter("sample"), limit=SAMPLE)
    for leaf, digests in zip(known, workers.run(jobs), strict=True):
        leaf.sample = digests.fingerprint


def hash_leaves(items: list[Item], workers: Checkpoints | Workers) -> None:
    jobs, known = _leaf_jobs(items, attrgetter("fingerprint"))
    for leaf, digests in zip(known, workers.run(jobs), strict=True):
        leaf.fingerprint = digests.fingerprint


def _leaf_jobs(
    items: list[Item], digest_of: Callable[[Known], bytes], limit: int | None = None
) -> tuple[list[Job], list[Known]]:
    """A job for each leaf that lacks this digest. A leaf that several tensors share is read once."""
    jobs: dict[int, Job] = {}
    lacking: dict[int, Known] = {}
    for item in items:
        for leaf, known in zip(item.tensor.leaves, item.known, strict=True):
            if not digest_of(known):
                jobs[id(known)] = Job(item.name, leaf, limit=limit, is_sample=limit is not None)
                lacking[id(known)] = known
    return list(jobs.values()), list(lacking.values())


def job_for(
    item: Item, file: str, offset: int, old: StoredPack | None, original: Extent | None, measure: bool
) -> Job:
    """One that copies the `original` extent of the old pack, or without one computes the tensor."""
    if old and original:
        return Job(item.label, old.view(original), file, offset)
    return Job(item.label, item.tensor, file, offset, measure=measure)


def record(item: Item, extent: Extent, job: Job, original: Extent | None, digests: Digests) -> None:
    """Complete the item and its extent with the result of its job."""
    if original is None:
        _learn_fingerprint(item, digests)
        item.converted = not digests.resumed
    elif digests.checksum != original.checksum:
        raise DamagedDataError(
            f"{job.tensor.leaves[0].file.path}: the stored bytes of {job.name!r} are damaged; "
            "build again to mend them"
        )
    elif original.HasField("statistics"):
        extent.statistics.CopyFrom(original.statistics)
    extent.key, extent.probe, extent.checksum = item.key or b"", item.probe, digests.checksum
    if digests.statistics:
        extent.statistics.CopyFrom(Statistics(**digests.statistics._asdict()))


def measure_the_rest(items: list[Item], extents: Sequence[Extent], workers: Workers) -> None:
    """Extents from a build that took no statistics are converted once more, in memory."""
    lacking = {
        item.extent: item
        for item in items
        if not extents[item.extent].HasField("statistics") and not item.is_auxiliary
    }
    results = workers.run([Job(item.label, item.tensor, measure=True) for item in lacking.values()])
    for item, digests in zip(lacking.values(), results, strict=True):
        _learn_fingerprint(item, digests)
        if digests.statistics:
            extents[item.extent].statistics.CopyFrom(Statistics(**digests.statistics._asdict()))


def stored_items(old: StoredPack) -> list[Item]:
    """Its tensors as items that need no source, for moving them to other files."""
    items = []
    for row in old.manifest.tensors:
        extent = old.manifest.extents[row.extent]
        known = Known(fingerprint=row.fingerprint)
        items.append(Item(row.name, old.view(extent), (known,), _probe=extent.probe, _key=extent.key))
    return items
