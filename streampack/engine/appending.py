"""Storing tensors in the data file: one extent for each new key."""

from array import array

from streampack.engine.checking import StoredPack
from streampack.engine.items import Item
from streampack.engine.planning import hash_leaves, hash_other_leaves, job_for, record, split_lookalikes
from streampack.engine.resume import Checkpoints
from streampack.pack.datafile import DataWriter


def append(
    items: list[Item], data: DataWriter, old: StoredPack | None, checkpoints: Checkpoints, *, measure: bool
) -> None:
    """Give each item an extent. The layout depends on the tensors alone, not on what was known before."""
    # Both have extents' numbers by key. A new data file starts empty, and copies what the old files hold.
    to_copy = old.numbers() if old and data.is_new else {}
    placed = old.numbers() if old and not data.is_new else {}
    first, lookalikes = split_lookalikes(item for item in items if item.key not in placed)

    def fill(new: list[Item]) -> None:
        if not new:
            return
        offsets = array("q")
        for item in new:
            item.extent = len(data.extents)
            offsets.append(data.reserve(item.tensor.dtype, item.tensor.shape))
        data.check_space()
        if checkpoints.workers.executor.IS_REMOTE:
            data.lend()
        originals = [
            old.manifest.extents[to_copy[item.key]] if old and item.key in to_copy else None for item in new
        ]
        file = data.path.name
        jobs = (
            job_for(item, file, offset, old, original, measure)
            for item, offset, original in zip(new, offsets, originals, strict=True)
        )
        results = checkpoints.run(jobs, None if data.dry_run else data.path.parent)
        hash_other_leaves(new, checkpoints)
        for item, original, digests in zip(new, originals, results, strict=True):
            record(item, data.extents[item.extent], old, original, digests)
            placed[item.key] = item.extent

    fill(first)
    hash_leaves(lookalikes, checkpoints)
    distinct: dict[bytes | None, Item] = {}
    for item in lookalikes:
        if item.key not in placed:
            distinct.setdefault(item.key, item)
    fill(list(distinct.values()))
    for item in items:
        item.extent = placed[item.key]


def clean_order(items: list[Item]) -> list[bytes | None]:
    """The items' keys, in the order that `append` gives their extents in a new file."""
    first, lookalikes = split_lookalikes(items)
    return list(dict.fromkeys(item.key for item in (*first, *lookalikes)))
