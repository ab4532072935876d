"""Cutting a sequence of ops into shards by content-defined chunking, so that an insertion changes few.

Each gap between two ops has a rank: the hash of the ops just before it. A gap is a cut if it has the lowest
rank within `_REACH` on both sides. So cuts are further apart than that, and an inserted op only moves those
near it. Gaps that repeat a recent rank do not compete, which puts a cut where a pattern is broken.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from xxhash import xxh3_64_intdigest

_CONTEXT = 4  # ops
# In bytes of source text.
_REACH = 4 << 10
LARGEST_SHARD = 20 << 10


def cut(ops: Sequence[bytes], sizes: Sequence[int]) -> list[slice]:
    """The sizes of a shard's ops add up to at most `LARGEST_SHARD`, unless it has only one."""
    positions = list(accumulate(sizes, initial=0))
    ranks = [xxh3_64_intdigest(b"".join(ops[max(0, gap - _CONTEXT) : gap])) for gap in range(len(ops))]
    cuts = [0]
    for stop in (*_local_minima(ranks, positions), len(ops)):
        while positions[stop] - positions[cuts[-1]] > LARGEST_SHARD and stop - cuts[-1] > 1:
            cuts.append(_forced_cut(ranks, positions, cuts[-1]))
        cuts.append(stop)
    return [slice(start, stop) for start, stop in pairwise(cuts) if start < stop]


def _novel_gaps(ranks: list[int], positions: list[int]) -> Iterator[int]:
    last_seen: dict[int, int] = {}
    for gap, rank in enumerate(ranks):
        if rank not in last_seen or positions[gap] - last_seen[rank] > _REACH:
            yield gap
        last_seen[rank] = positions[gap]


def _local_minima(ranks: list[int], positions: list[int]) -> list[int]:
    """In order. Both ends of the sequence beat every gap."""
    # The gaps that no later one has beaten yet, with the distance to the last one before that beats them.
    unbeaten: list[tuple[int, int]] = []
    found = []
    for gap in (*_novel_gaps(ranks, positions), len(ranks)):
        while unbeaten and (gap == len(ranks) or ranks[gap] < ranks[unbeaten[-1][0]]):
            beaten, distance = unbeaten.pop()
            if min(distance, positions[gap] - positions[beaten]) > _REACH:
                found.append(beaten)
        unbeaten.append((gap, positions[gap] - positions[unbeaten[-1][0] if unbeaten else 0]))
    return sorted(found)


def _forced_cut(ranks: list[int], positions: list[int], start: int) -> int:
    """This is mostly for a short block that repeats, where no gap competes.

    The lowest rank always falls at the same place in the block. So each shard holds whole repeats, and those
    after an insertion have the content that they had before.
    """
    first = bisect_right(positions, positions[start] + LARGEST_SHARD // 2)
    last = bisect_right(positions, positions[start] + LARGEST_SHARD) - 1
    return min(range(last, first - 1, -1), key=ranks.__getitem__, default=max(last, start + 1))
