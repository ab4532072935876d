"""The append-only data file: where extents go, the marks that end commits, and its name."""

import os
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from threading import Event

from xxhash import xxh3_64_hexdigest, xxh3_128

from streampack.errors import PackError, os_errors_as
from streampack.model.dtypes import DType
from streampack.pack.folder import temporary_path
from streampack.pack.manifest_pb2 import Commit, Extent, Manifest

_MAGIC = b"SPACKEND"
_MARK = struct.Struct("<8sQ16s")
MARK_SIZE = _MARK.size
_SYNC_INTERVAL = 0.05  # seconds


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
                raise PackError(f"{path} is damaged or belongs to another build: its mark does not match")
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


def can_append(path: Path) -> bool:
    """Through a link, an append would reach a file that another folder counts on."""
    return not path.is_symlink() and path.stat().st_nlink == 1 and os.access(path, os.W_OK)


class DataWriter:
    """One commit to a data file: `base`'s, or a new one. Workers fill the extents through `path`."""

    def __init__(self, folder: Path, base: Manifest | None, align: int, *, dry_run: bool) -> None:
        self.is_new = base is None
        self.path = folder / base.data_file if base else temporary_path(folder, "data")
        self.dry_run = dry_run
        self.extents = list(base.extents) if base else []
        self.commits = list(base.commits) if base else []
        self._first_new = len(self.extents)
        self._align = align
        # Whatever follows the last commit stays: a reader may know it from a manifest that we lost.
        self._start = self._end = self.path.stat().st_size if base else 0
        self._descriptor: int | None = None

    @property
    def appended(self) -> int:
        return self._end - self._start

    def reserve(self, dtype: DType, shape: tuple[int, ...]) -> int:
        """Add an extent, and return its index."""
        self._open()
        align = max(self._align, dtype.bits // 8)
        offset = -(-self._end // align) * align
        extent = Extent(offset=offset, length=dtype.shape_nbytes(shape), dtype=dtype.name, shape=shape)
        self.extents.append(extent)
        self._end = offset + extent.length
        return len(self.extents) - 1

    def seal(self) -> None:
        """End the commit with its mark, unless it adds nothing."""
        added = self.extents[self._first_new :]
        if not added and not self.is_new:
            return
        digest = xxh3_128(self.commits[-1].digest if self.commits else b"")
        for extent in added:
            digest.update(struct.pack("<QQ", extent.offset, extent.length) + extent.checksum)
        commit = Commit(start=self._start, end=self._end + MARK_SIZE, digest=digest.digest())
        self._open()
        if self._descriptor is not None:
            write_at(self._descriptor, memoryview(mark(commit)), self._end)
        self.commits.append(commit)
        self._end = commit.end

    def final_name(self, tag: str, previous: Manifest | None) -> str:
        """A name that is free, or whose file has these very bytes."""
        if not self.is_new:
            return self.path.name
        digest = self.commits[0].digest
        if previous and last_commit_digest(self.path.with_name(previous.data_file)) == digest:
            return previous.data_file
        paths = (self.path.with_name(f"{tag}.{xxh3_64_hexdigest(digest, seed=n)}.data") for n in count())
        return next(p.name for p in paths if not os.path.lexists(p) or last_commit_digest(p) == digest)

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Sync all through the block, so that the disk works meanwhile. Afterwards every byte is on it."""
        done = Event()

        def keep_syncing() -> None:
            while not done.wait(_SYNC_INTERVAL):
                self._sync()

        with ThreadPoolExecutor(1, "streampack-sync") as executor:
            background = executor.submit(keep_syncing)
            try:
                yield
            finally:
                done.set()
        # The system reports a failed write only once, and that may have been in the background.
        background.result()
        self._sync()

    def _sync(self) -> None:
        if self._descriptor is not None:
            os.fsync(self._descriptor)

    def close(self, *, keep: bool) -> None:
        if self._descriptor is not None:
            if not keep:
                with suppress(OSError):
                    os.ftruncate(self._descriptor, self._start)
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> None:
        if self._descriptor is None and not self.dry_run:
            flags = os.O_WRONLY | (os.O_CREAT | os.O_EXCL if self.is_new else 0)
            self._descriptor = os.open(self.path, flags, 0o666)


def write_at(descriptor: int, content: memoryview, offset: int) -> None:
    while len(content):
        written = os.pwrite(descriptor, content, offset)
        content, offset = content[written:], offset + written
