"""How machines that share a file write to it. Each unit writes one range of one file.

A worker that was given up for lost may wake at any time. It writes only what it read while the build's
lease file existed, and so only the bytes that the build planned for that range. No other plan ever gets
the range: a data file is extended past it for good, and an abandoned temporary file is unlinked.

Network file systems write whole pages. So a unit leaves the ends of its range, whose pages it shares with
its neighbours, in the lease file, and the client copies them.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from streampack.core.errors import ClusterError, OutputError, os_errors_as
from streampack.core.system import drop_cached, sync_to_disk
from streampack.engine.output import writer
from streampack.engine.spans import Outcome
from streampack.engine.units import Unit, run_spans
from streampack.pack.folder import temporary_path, write_at, write_file

PAGE = 64 << 10  # the largest that Linux commonly has


class Lease(NamedTuple):
    path: str
    # The unit's two pages in that file.
    number: int


@contextmanager
def lease_file(folder: Path) -> Iterator[Path]:
    """If the client is killed, the next build removes it with the other temporaries."""
    path = temporary_path(folder.absolute(), f"lease-{os.urandom(16).hex()}")
    write_file(path)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _ranges(unit: Unit) -> list[range]:
    """What it writes, in order."""
    return [part for job, _, start, stop in unit.spans for part in job.output_ranges(start, stop)]


class _Zones:
    """The pages that are a unit's alone, and its seams before and after them."""

    def __init__(self, ranges: list[range], lease: Lease) -> None:
        start, stop = (ranges[0].start, ranges[-1].stop) if ranges else (0, 0)
        first = min(-(-start // PAGE) * PAGE, stop)
        self.own = range(first, max(stop // PAGE * PAGE, first))
        slot = 2 * PAGE * lease.number
        self._seams = (range(start, first), slot), (range(self.own.stop, stop), slot + PAGE)

    def seams(self, part: range) -> Iterator[tuple[range, int]]:
        """Those within `part`, each with its offset in the lease file."""
        for seam, slot in self._seams:
            if shared := _overlap(seam, part):
                yield shared, slot + shared.start - seam.start


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def run_leased(unit: Unit, lease: Lease) -> tuple[list[Outcome], bytes]:
    """Also the digest of its seams. What it wrote is synced."""
    assert unit.destination
    zones, digest = _Zones(_ranges(unit), lease), xxh3_128()
    action = f"cannot write the weights in {os.path.dirname(lease.path)}"

    def write(chunk: memoryview, file: str, offset: int) -> None:
        part = range(offset, offset + len(chunk))
        with os_errors_as(OutputError, action):
            # Opening, unlike stat, asks a network file system's server.
            os.close(os.open(lease.path, os.O_RDONLY))
            if own := _overlap(zones.own, part):
                write_at(data, chunk[own.start - offset : own.stop - offset], own.start)
            for seam, slot in zones.seams(part):
                digest.update(content := chunk[seam.start - offset : seam.stop - offset])
                write_at(seams, content, slot)

    with ExitStack() as opened, os_errors_as(OutputError, action):
        data, seams = (
            _open(opened, path)
            for path in (os.path.join(unit.destination.folder, unit.spans[0].job.file), lease.path)
        )
        outcomes = run_spans(unit, write)
        sync_to_disk(data)
        drop_cached(data, zones.own.start, zones.own.stop)
    return outcomes, digest.digest()


def _open(opened: ExitStack, path: str) -> int:
    opened.callback(os.close, descriptor := os.open(path, os.O_WRONLY))
    return descriptor


def copy_seams(unit: Unit, lease: Lease, expected: bytes) -> None:
    zones, digest = _Zones(ranges := _ranges(unit), lease), xxh3_128()
    with open(lease.path, "rb", buffering=0) as file, writer(unit.destination, writes_back=False) as write:
        # Reading an earlier unit's may have cached these pages while they were empty.
        drop_cached(file.fileno(), 2 * PAGE * lease.number, 2 * PAGE * (lease.number + 1))
        for seam, slot in (found for part in ranges for found in zones.seams(part)):
            digest.update(content := os.pread(file.fileno(), len(seam), slot))
            write(memoryview(content), unit.spans[0].job.file, seam.start)
    if digest.digest() != expected:
        raise ClusterError(
            f"what a worker wrote in {os.path.dirname(lease.path)} does not show here; "
            "the file system must show a closed file's bytes to whoever opens it next"
        )
