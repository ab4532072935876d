"""The journal, from which a killed build goes on. Losing it only costs time.

Its first line identifies the build. The others give the digests of finished chunks, whose bytes
were synced first. Workers touch it before each write, so a file with a later change time
has been changed by someone else.
"""

import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from streampack.core.blobs import Stamp
from streampack.core.errors import is_resumable
from streampack.pack.folder import can_append, journal_path, write_file
from streampack.storage import records

# Of the lines' layout. `compact` identifies its build without the release.
_VERSION = 2
# From a worker's touch to its write, with a tick of the file system's clock in between.
_WRITE_DELAY_NS = 10_000_000


class Entry(NamedTuple):
    job: str
    position: int  # of these digests among the job's
    source: str  # hex
    output: str  # empty if the job only hashes
    # False if those bytes may have changed since, and must be hashed again.
    source_trusted: bool
    output_trusted: bool
    file: str  # that holds the output


@dataclass
class Work:
    """The first chunks of a job."""

    source: bytearray = field(default_factory=bytearray)
    output: bytearray = field(default_factory=bytearray)
    source_trusted: bool = True
    output_trusted: bool = True
    file: str = ""


class _Destination(NamedTuple):
    start: int  # of the bytes that this build writes
    inode: int


class Journal:
    """Leaving the block removes the file, unless an interruption is the cause."""

    def __init__(self, folder: Path, build: object, *, dry_run: bool) -> None:
        """`build` is a JSON value that is equal only for builds that write the same bytes."""
        self.path = journal_path(folder)
        self.work: dict[str, Work] = {}
        self.dry_run = dry_run
        self._folder = folder
        self._header = records.encode([_VERSION, build])
        # By name: the files that hold finished work, and where this build starts in each file that it writes.
        self._destinations: dict[str, _Destination] = {}
        self._starts: dict[str, int] = {}
        self._is_started = False

    def __enter__(self) -> Self:
        if not self.dry_run:
            with suppress(OSError):
                self._load()
            self._rewrite()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self.dry_run and not is_resumable(kind):
            with suppress(OSError):
                self.path.unlink()

    @property
    def files(self) -> Collection[str]:
        """The names of those that hold finished work."""
        return self._destinations.keys()

    def was_left_behind(self) -> bool:
        """Whether a killed run of this same build has left the file. A power cut may have cut it short."""
        with suppress(OSError), self.path.open("rb") as file:
            return self._header.startswith(file.readline())
        return False

    def record_start(self, file: str, *, appends: bool) -> None:
        """For a run that resumes nothing. If it `appends`, the next run learns where it began."""
        self.append([Entry("start", 0, "", "00" if appends else "", False, False, file)])

    def unfinished_start(self, path: Path) -> int | None:
        """Where the killed build began to write in this file, if it did."""
        return found.start if (found := self._destinations.get(path.name)) else None

    def write_to(self, starts: Mapping[str, int]) -> None:
        """Name the files that this build writes, and where it starts in each. Work elsewhere is forgotten."""
        if stale := {name for name, found in self._destinations.items() if starts.get(name) != found.start}:
            self._forget(stale)
            self._rewrite()
        self._starts = dict(starts)

    def append(self, entries: Collection[Entry]) -> None:
        if self.dry_run:
            return
        with suppress(OSError):
            destinations = {
                name: self._destinations.get(name)
                or _Destination(self._starts[name], (self._folder / name).stat().st_ino)
                for name in {entry.file for entry in entries if entry.output}
            }
            self._destinations |= destinations
            line = records.encode([destinations, list(entries)])
            if self._is_started:
                write_file(self.path, [line], append=True)
            else:
                self._is_started = True
                self.path.parent.mkdir(exist_ok=True)
                write_file(self.path, [self._header + line])

    def _rewrite(self) -> None:
        """A new file has no torn line and no second link, and it records our doubts."""
        if os.path.lexists(self.path):
            self.path.unlink()
        self._is_started = False
        if self.work:
            self.append(
                [
                    Entry(
                        job,
                        0,
                        work.source.hex(),
                        work.output.hex(),
                        work.source_trusted,
                        work.output_trusted,
                        work.file,
                    )
                    for job, work in self.work.items()
                ]
            )

    def _load(self) -> None:
        with self.path.open("rb") as file:
            touched = os.fstat(file.fileno()).st_mtime_ns
            lines = file.readlines() if file.readline() == self._header else []
        for line in lines:
            if (text := records.checked_json(line)) is None:
                break
            destinations, entries = json.loads(text)
            self._destinations |= {name: _Destination(*fields) for name, fields in destinations.items()}
            for entry in entries:
                self._take(Entry(*entry))
        self._check_destinations(touched)

    def _take(self, entry: Entry) -> None:
        if entry.position == 0:
            self.work[entry.job] = Work(file=entry.file)
        work = self.work.get(entry.job)
        if work and len(work.source) == entry.position:
            work.source += bytes.fromhex(entry.source)
            work.output += bytes.fromhex(entry.output)
            work.source_trusted &= entry.source_trusted
            work.output_trusted &= entry.output_trusted

    def _check_destinations(self, touched: int) -> None:
        lost, doubted = set(), set()
        for name, (start, inode) in self._destinations.items():
            stamp = Stamp.at(self._folder / name)
            if not stamp or stamp.size < start or not can_append(self._folder / name):
                lost.add(name)
            elif stamp.inode != inode or stamp.ctime_ns > touched + _WRITE_DELAY_NS:
                doubted.add(name)
                self._destinations[name] = _Destination(start, stamp.inode)
        self._forget(lost)
        for work in self.work.values():
            work.output_trusted &= not (work.output and work.file in doubted)

    def _forget(self, names: Collection[str]) -> None:
        self._destinations = {name: found for name, found in self._destinations.items() if name not in names}
        self.work = {job: work for job, work in self.work.items() if not (work.output and work.file in names)}
