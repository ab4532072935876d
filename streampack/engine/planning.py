"""Telling the tensors that are stored already from the new ones, and recording what a job has stored.

An extent's place must be known before its tensor is converted, but whether it needs one depends
on its key, which takes a full read. Probes break that circle: a tensor whose probe is unknown is
certainly new, so it is hashed and converted in the same pass. Only the others are hashed first.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from operator import attrgetter

from xxhash import xxh3_128_digest

from streampack.core.blobs import Blob
from streampack.core.fingerprints import SAMPLE, fingerprint_of
from streampack.core.tensors import Tensor, View
from streampack.engine.checking import StoredPack
from streampack.engine.excerpts import excerpts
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
    if b"" not in probes:
        # A remote leaf is left for later, since hashing it now would fetch it twice.
        with_side_inputs = [item for item in unknown if len(item.known) > 1]
        side_inputs = _lacking(with_side_inputs, attrgetter("fingerprint"), skips_hashed=True)
        _hash([found for found in side_inputs if not found[1].file.is_remote], checkpoints)
        unknown = [
            item
            for item in unknown
            if (probes and item.probe in probes)
            or (item.must_be_hashed_first and not item.tensor.leaves[0].file.is_remote)
        ]
    hash_leaves(unknown, checkpoints)
    return items


def hash_other_leaves(items: Iterable[Item], checkpoints: Checkpoints) -> None:
    """After their jobs: the leaves that those did not hash. Most remote ones have been hashed in passing."""
    rest = [item for item in items if len(item.known) > 1 or item.must_be_hashed_first]
    lacking = []
    for name, leaf, known in _lacking(rest, attrgetter("fingerprint"), skips_hashed=True):
        known.fingerprint = checkpoints.passing_fingerprint(leaf)
        lacking += [] if known.fingerprint else [(name, leaf, known)]
    _hash(lacking, checkpoints)


def hashed_items(tensors: Mapping[str, Tensor], workers: Workers) -> list[Item]:
    """With the fingerprints of all their leaves, read afresh."""
    items = recall(tensors, lambda file: {})
    hash_leaves(items, workers)
    return items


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
    plain: list[View] = []
    plain_known: list[Known] = []
    jobs, job_known = [], []
    for name, leaf, known in _lacking(items, attrgetter("sample")):
        if leaf.layout is None and 0 not in leaf.shape:
            plain.append(leaf)
            plain_known.append(known)
        else:
            jobs.append(Job(name, leaf, limit=SAMPLE, is_sample=True))
            job_known.append(known)
    for indexes, size, content in excerpts(plain, SAMPLE, workers.executor):
        for index, start in zip(indexes, count(0, size), strict=False):
            digest = xxh3_128_digest(content[start : start + size])
            plain_known[index].sample = fingerprint_of(plain[index], digest)
    for known, digests in zip(job_known, workers.run(jobs), strict=True):
        known.sample = digests.fingerprint


def hash_leaves(items: list[Item], workers: Checkpoints | Workers) -> None:
    _hash(list(_lacking(items, attrgetter("fingerprint"))), workers)


def _hash(lacking: list[tuple[str, View, Known]], workers: Checkpoints | Workers) -> None:
    results = workers.run(Job(name, leaf) for name, leaf, _ in lacking)
    for (_, _, known), digests in zip(lacking, results, strict=True):
        known.fingerprint = digests.fingerprint


def _lacking(
    items: list[Item], digest_of: Callable[[Known], bytes], *, skips_hashed: bool = False
) -> Iterator[tuple[str, View, Known]]:
    """Each leaf that lacks this digest, with its tensor's name. One that several tensors share comes once.

    `skips_hashed` leaves out those that their tensors' own jobs hash.
    """
    seen: set[Known] = set()
    for item in items:
        for index, known in enumerate(item.known):
            if (
                not digest_of(known)
                and known not in seen
                and (index or not skips_hashed or item.must_be_hashed_first)
            ):
                seen.add(known)
                yield item.name, item.tensor.leaves[index], known


def job_for(
    item: Item, file: str, offset: int, old: StoredPack | None, original: Extent | None, measure: bool
) -> Job:
    """One that copies the `original` extent of the old pack, or without one computes the tensor."""
    if old and original:
        return Job(item.label, old.view(original), file, offset)
    return Job(item.label, item.tensor, file, offset, measure=measure)


def record(
    item: Item, extent: Extent, old: StoredPack | None, original: Extent | None, digests: Digests
) -> None:
    """Complete the item and its extent with the result of its job."""
    if old is None or original is None:
        _learn_fingerprint(item, digests)
        item.converted = not digests.resumed
    elif digests.checksum != original.checksum:
        raise DamagedDataError(
            f"{old.view(original).file.path}: the stored bytes of {item.label!r} are damaged; "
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
        items.append(Item(row.name, old.view(extent), (known,), stored_probe=extent.probe, _key=extent.key))
    return items
