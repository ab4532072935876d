"""The journal, from which a killed build goes on. Losing it only costs time.

Its first line identifies the build. The others give the digests of finished chunks, whose bytes
were synced first. Workers touch it before each write, so a data file with a later change time
has been changed by someone else.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from streampack.pack.folder import can_append, journal_path, write_file
from streampack.storage import records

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


@dataclass
class Work:
    """The first chunks of a job."""

    source: bytearray = field(default_factory=bytearray)
    output: bytearray = field(default_factory=bytearray)
    source_trusted: bool = True
    output_trusted: bool = True


class _Destination(NamedTuple):
    name: str
    start: int  # of the unfinished commit
    inode: int


class Journal:
    """Leaving the block removes the file, unless an interruption is the cause."""

    def __init__(self, folder: Path, build: object, *, dry_run: bool) -> None:
        """`build` is a JSON value that is equal only for builds that write the same bytes."""
        self.path = journal_path(folder)
        self.work: dict[str, Work] = {}
        self._folder = folder
        self._header = records.encode(build)
        self.dry_run = dry_run
        self._destination: _Destination | None = None
        self._writing: tuple[Path, int] | None = None
        self._is_started = False

    def __enter__(self) -> Self:
        if not self.dry_run:
            with suppress(OSError):
                self._load()
            self._rewrite()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self.dry_run and kind is not KeyboardInterrupt:
            with suppress(OSError):
                self.path.unlink()

    @property
    def holds_output(self) -> bool:
        return self._destination is not None

    def unfinished_start(self, data_file: Path) -> int | None:
        """Where the killed build began to write in this file, if it did."""
        destination = self._destination
        return destination.start if destination and destination.name == data_file.name else None

    def write_to(self, data_file: Path, start: int) -> None:
        if self._destination and self.unfinished_start(data_file) != start:
            self._forget_output()
            self._rewrite()
        self._writing = data_file, start

    def append(self, entries: Iterable[Entry]) -> None:
        if self.dry_run:
            return
        with suppress(OSError):
            if self._writing:
                path, start = self._writing
                self._destination = _Destination(path.name, start, path.stat().st_ino)
            line = records.encode([self._destination, list(entries)])
            if self._is_started:
                write_file(self.path, line, append=True)
            else:
                self._is_started = True
                self.path.parent.mkdir(exist_ok=True)
                write_file(self.path, self._header + line)

    def _rewrite(self) -> None:
        """A new file has no torn line and no second link, and it records our doubts."""
        if os.path.lexists(self.path):
            self.path.unlink()
        self._is_started = False
        if self.work:
            self.append(
                Entry(job, 0, work.source.hex(), work.output.hex(), work.source_trusted, work.output_trusted)
                for job, work in self.work.items()
            )

    def _load(self) -> None:
        with self.path.open("rb") as file:
            touched = os.fstat(file.fileno()).st_mtime_ns
            lines = file.readlines() if file.readline() == self._header else []
        for line in lines:
            if (text := records.checked_json(line)) is None:
                break
            destination, entries = json.loads(text)
            self._destination = destination and _Destination(*destination)
            for entry in entries:
                self._take(Entry(*entry))
        if self._destination and not self._check_destination(self._destination, touched):
            self._forget_output()

    def _take(self, entry: Entry) -> None:
        if entry.position == 0:
            self.work[entry.job] = Work()
        work = self.work.get(entry.job)
        if work and len(work.source) == entry.position:
            work.source += bytes.fromhex(entry.source)
            work.output += bytes.fromhex(entry.output)
            work.source_trusted &= entry.source_trusted
            work.output_trusted &= entry.output_trusted

    def _check_destination(self, destination: _Destination, touched: int) -> bool:
        path = self._folder / destination.name
        try:
            status = path.stat()
            if not can_append(path) or status.st_size < destination.start:
                return False
        except OSError:
            return False
        if status.st_ino != destination.inode or status.st_ctime_ns > touched + _WRITE_DELAY_NS:
            for work in self.work.values():
                work.output_trusted = not work.output
        return True

    def _forget_output(self) -> None:
        self._destination = None
        self.work = {job: work for job, work in self.work.items() if not work.output}
