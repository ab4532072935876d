"""Deciding which tensors need an extent, and filling those extents.

An extent's place must be known before its tensor is converted, but whether it needs one depends
on its key, which takes a full read. Probes break that circle: a tensor whose probe is unknown is
certainly new, so it is hashed and converted in the same pass. Only the others are hashed first.
"""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import TypeVar

from streampack.core.blobs import InputFile
from streampack.core.statistics import Figures
from streampack.core.tensors import Scales, Tensor
from streampack.engine.checking import StoredPack
from streampack.engine.fingerprints import SAMPLE
from streampack.engine.items import Item, recall
from streampack.engine.resume import Checkpoints
from streampack.engine.spans import Job
from streampack.engine.workers import Digests, Workers
from streampack.pack.datafile import DamagedDataError, DataWriter
from streampack.pack.manifest_pb2 import Extent, Manifest, Statistics
from streampack.pack.stamps import Memo

Probed = TypeVar("Probed", Item, Extent)


def identify(
    tensors: Mapping[str, Tensor],
    memo_of: Callable[[InputFile], Memo],
    stored: Iterable[Extent],
    workers: Checkpoints,
) -> list[Item]:
    """Learn enough to tell the stored tensors from the new ones. Writes nothing."""
    items = recall(tensors, memo_of)
    unknown = [item for item in items if item.key is None]
    _sample(unknown, workers.plain)
    probes = set(map(attrgetter("probe"), stored)) if unknown else ()
    # Beside an extent without a probe, no tensor is certainly new.
    _hash([item for item in unknown if item.probe in probes or b"" in probes or item.is_derived], workers)
    return items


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
                Job(item.label, tensor, data.extents[item.extent].offset, measure=measure and not original)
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
            _keep_statistics(extent, original, digests.figures)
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


def _learn_fingerprint(item: Item, digests: Digests) -> None:
    if digests.fingerprint and not item.is_derived:
        if item.key and digests.fingerprint != item.fingerprint:
            raise item.tensor.source.file.changed()
        item.known.fingerprint = digests.fingerprint


def _keep_statistics(extent: Extent, original: Extent | None, figures: Figures | None) -> None:
    if figures:
        extent.statistics.CopyFrom(Statistics(**figures._asdict()))
    elif original and original.HasField("statistics"):
        extent.statistics.CopyFrom(original.statistics)


def _measure_the_rest(items: list[Item], data: DataWriter, workers: Workers) -> None:
    """Extents from a build that took no statistics are converted once more, in memory."""
    lacking = {
        item.extent: item
        for item in items
        if not data.extents[item.extent].HasField("statistics") and not isinstance(item.tensor, Scales)
    }
    results = workers.run([Job(item.label, item.tensor, measure=True) for item in lacking.values()])
    for item, digests in zip(lacking.values(), results, strict=True):
        _learn_fingerprint(item, digests)
        _keep_statistics(data.extents[item.extent], None, digests.figures)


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
        jobs.append(Job(names[original.key], view, copy.offset))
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
            f"{job.tensor.source.file.path}: the stored bytes of {job.name!r} are damaged; "
            "build again to mend them"
        )


def _sample(items: list[Item], workers: Workers) -> None:
    unknown = _sharing_nothing(item for item in items if not item.known.sample)
    jobs = [Job(item.name, item.tensor.source.origin, first=SAMPLE, is_sample=True) for item in unknown]
    for item, digests in zip(unknown, workers.run(jobs), strict=True):
        item.known.sample = digests.fingerprint


def _sharing_nothing(items: Iterable[Item]) -> list[Item]:
    """Names that share their bytes in the source share `known`, and are read once."""
    return list({id(item.known): item for item in items}.values())


def _hash(items: list[Item], workers: Checkpoints) -> None:
    unknown = _sharing_nothing(item for item in items if item.key is None)
    results = workers.run([Job(item.name, item.tensor.source.origin) for item in unknown])
    for item, digests in zip(unknown, results, strict=True):
        item.known.fingerprint = digests.fingerprint
