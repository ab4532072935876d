"""The append-only data file: where extents go, the marks that end commits, and its name."""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_128

from streampack.core.dtypes import DType
from streampack.core.errors import PackError, os_errors_as
from streampack.core.system import sync_to_disk
from streampack.pack.folder import check_space, temporary_path, write_at
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import Commit, Manifest

_MAGIC = b"SPACKEND"
_MARK = struct.Struct("<8sQ16s")
MARK_SIZE = _MARK.size


class DamagedDataError(PackError):
    """Stored bytes differ from their checksum."""


def mark(commit: Commit) -> bytes:
    return _MARK.pack(_MAGIC, commit.end, commit.digest)


def open_checked(folder: Path, manifest: Manifest) -> int:
    """A descriptor of the manifest's data file, once its size and its mark are right."""
    path, commit = folder / manifest.data_file, manifest.commits[-1]
    with os_errors_as(PackError, f"cannot read the data file {path}"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            size = os.fstat(descriptor).st_size
            if size < commit.end:
                raise PackError(f"{path} is truncated: it has {size} bytes of {commit.end}")
            if os.pread(descriptor, MARK_SIZE, commit.end - MARK_SIZE) != mark(commit):
                raise PackError(f"{path} is damaged or belongs to another build: its end mark does not match")
        except BaseException:
            os.close(descriptor)
            raise
    return descriptor


def last_commit_digest(path: Path) -> bytes | None:
    """None unless the file ends with a mark, which shows that we wrote it."""
    if not path.is_file() or (size := path.stat().st_size) < MARK_SIZE:
        return None
    with path.open("rb") as file:
        file.seek(size - MARK_SIZE)
        magic, end, digest = _MARK.unpack(file.read(MARK_SIZE))
    return digest if (magic, end) == (_MAGIC, size) else None


class DataWriter:
    """One commit to a data file: `base`'s, or a new one. Workers fill the extents through `path`."""

    def __init__(self, folder: Path, base: Manifest | None, align: int, journal: Journal) -> None:
        self.is_new = base is None
        self.path = folder / base.data_file if base else temporary_path(folder, "data")
        self.dry_run = journal.dry_run
        # The start of the next manifest. Inside one message, an extent takes a fraction of the memory.
        self.manifest = Manifest(extents=base.extents, commits=base.commits) if base else Manifest()
        self.extents, self.commits = self.manifest.extents, self.manifest.commits
        self._first_new = len(self.extents)
        self._align = align
        unfinished = journal.unfinished_start(self.path)
        self.is_resumed = unfinished is not None
        self._found_size = self.path.stat().st_size if base or self.is_resumed else 0
        # Other bytes after the last commit stay: a reader may know them from a manifest that we lost.
        self._start = self._end = self._found_size if unfinished is None else unfinished
        self._lent = 0
        self._descriptor: int | None = None
        journal.write_to({self.path.name: self._start})

    @property
    def has_content(self) -> bool:
        return self._end > self._start

    @property
    def appended(self) -> int:
        return max(0, self._end - self._found_size)

    def reserve(self, dtype: DType, shape: tuple[int, ...]) -> int:
        """Add an extent, and return its offset."""
        self._open()
        align = max(self._align, dtype.block_bytes)
        offset = -(-self._end // align) * align
        length = dtype.shape_nbytes(shape)
        self.extents.add(offset=offset, length=length, dtype=dtype.name, shape=shape)
        if self._end < self._found_size and self._descriptor is not None:
            # The journal does not vouch for padding.
            write_at(self._descriptor, memoryview(bytes(offset - self._end)), self._end)
        self._end = offset + length
        return offset

    def check_space(self) -> None:
        if self._descriptor is not None:
            check_space(
                self.path.parent, "the data file needs", self._end - os.fstat(self._descriptor).st_size
            )

    def lend(self) -> None:
        """Make the reserved extents part of the file for good, before other machines write to them.

        One of those may still write after this build has failed, so the next build has to append behind them.
        """
        if self._descriptor is not None:
            os.ftruncate(self._descriptor, max(self._end, os.fstat(self._descriptor).st_size))
            self._lent = self._end
            self.sync()

    def seal(self) -> None:
        """End the commit with its mark, unless it adds nothing."""
        added = range(self._first_new, len(self.extents))
        if not added and not self.is_new:
            return
        digest = xxh3_128(self.commits[-1].digest if self.commits else b"")
        for extent in map(self.extents.__getitem__, added):
            digest.update(struct.pack("<QQ", extent.offset, extent.length) + extent.checksum)
        commit = Commit(start=self._start, end=self._end + MARK_SIZE, digest=digest.digest())
        self._open()
        if self._descriptor is not None:
            write_at(self._descriptor, memoryview(mark(commit)), self._end)
        self.commits.append(commit)
        self._end = commit.end

    def replay(self, commits: Sequence[Commit]) -> None:
        """In place of `reserve` and `seal`: add commits that were made elsewhere, but not their extents."""
        if not commits:
            return
        self._open()
        assert self._descriptor is not None
        # The padding must be zero, whatever an earlier attempt left.
        os.ftruncate(self._descriptor, self._start)
        self._found_size, self._end = self._start, commits[-1].end
        self.check_space()
        for commit in commits:
            write_at(self._descriptor, memoryview(mark(commit)), commit.end - MARK_SIZE)
        self.commits.extend(commits)

    def final_name(self, tag: str, previous: Manifest | None) -> str:
        """A name that is free, or whose file has these very bytes."""
        if not self.is_new:
            return self.path.name
        digest = self.commits[0].digest
        if previous and last_commit_digest(self.path.parent / previous.data_file) == digest:
            return previous.data_file
        paths = (self.path.with_name(f"{tag}.{xxh3_64_hexdigest(digest, seed=n)}.data") for n in count())
        return next(p.name for p in paths if not os.path.lexists(p) or last_commit_digest(p) == digest)

    def sync(self) -> None:
        if self._descriptor is not None:
            sync_to_disk(self._descriptor)

    def close(self, *, keep: bool) -> None:
        if self._descriptor is not None:
            if not keep and not self.is_new:
                with suppress(OSError):
                    os.ftruncate(self._descriptor, max(self._found_size, self._lent))
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> None:
        if self._descriptor is None and not self.dry_run:
            flags = os.O_WRONLY | (os.O_CREAT | os.O_EXCL if self.is_new and not self.is_resumed else 0)
            self._descriptor = os.open(self.path, flags, 0o666)
