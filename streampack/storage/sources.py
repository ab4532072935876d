"""The files of one source: opening them, and caching what was read from them between builds.

A file's stamp is its size, times and inode. Its memo holds the cached results, which are valid as long as the
stamp is unchanged.
"""

import errno
import json
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath, PureWindowsPath
from typing import TYPE_CHECKING, TypeVar, cast

from streampack.core.blobs import TICK_NS, Blob, Stamp, StampsByPath
from streampack.core.errors import SourceError, os_errors_as
from streampack.core.system import write_back_in_pieces
from streampack.storage import records
from streampack.storage.files import (
    ChunkFolder,
    HeldFile,
    LocalFile,
    chunk_stamps,
    joint_stamp,
    refuse_lfs_pointer,
)
from streampack.storage.records import Memo
from streampack.storage.remote.urls import Url, can_list, path_of

if TYPE_CHECKING:
    from streampack.core.recipes import Reduction

T = TypeVar("T")

_COARSE_TICK_NS = 2_100_000_000
# Syncing a large file that was just saved takes longer than hashing it again next time.
_RECENT_NS = 2_000_000_000
_QUICK_TO_SYNC = 64 << 20
# After this many seconds without a change, a file of any size can be given a reliable stamp.
RESTED_AFTER = max(_COARSE_TICK_NS, _RECENT_NS) / 1e9

_SHARED = ""  # in place of a path
_MOST_HELD = 200  # A process may have as few as 256 open files.


class SourceFiles:
    def __init__(self, earlier: Mapping[str, tuple[Stamp, Memo]] | None = None) -> None:
        """`earlier` has the last build's memos.

        With it, new files are synced to make their stamps reliable.
        """
        self._earlier = earlier
        self._files: dict[str, Blob] = {}
        self._memos: dict[Blob, Memo] = {}
        self._trusted: set[str] = set()
        self._unchanged: set[Blob] = set()
        self._held_places: list[Path] = []
        self._descriptors: list[int] = []
        self.sought: StampsByPath = {}
        # For a format that records checksums: reductions that object to a damaged view, each with its name.
        self.checks: dict[Reduction, str] = {}
        # No stamp vouches for this memo, so each of its topics has to hold a key of its own.
        self.shared_memo: Memo = earlier[_SHARED][1] if earlier and _SHARED in earlier else {}

    @contextmanager
    def holding(self, places: Iterable[Path]) -> Iterator[None]:
        """Within the block, a file in one of these places can still be read after it is deleted."""
        self._held_places = [place.absolute() for place in places]
        try:
            yield
        finally:
            self._held_places = []
            while self._descriptors:
                os.close(self._descriptors.pop())

    def open(self, path: Path, role: str = "") -> Blob:
        """`role` says why the file is needed, should it be missing."""
        key = str(path.absolute())
        if key not in self._files and isinstance(path, Url):
            self._open_remote(path, role)
        elif key not in self._files:
            self.sought[Path(key)] = Stamp.at(path)
            file = self._local_file(path, _stamp_regular_file(path, role))
            if not self._admit(key, file, [file]) and file.size < 1024:
                with file.open() as descriptor:
                    refuse_lfs_pointer(file, descriptor)
        return self._files[key]

    def _open_remote(self, url: Url, role: str) -> None:
        from streampack.storage.remote.blob import RemoteFile

        self.sought[url] = None
        if not (place := url.place()) or not (version := url.version()):
            cure = (
                "end a folder's address with /"
                if url.parts[0].startswith("http")
                else "a folder must be listable"
            )
            advice = f"; {cure}" if not (role or can_list(url.parent)) else ""
            raise SourceError(f"{url} is missing" + (f" ({role})" if role else advice))
        file = self._files[str(url)] = RemoteFile.of(*place, version)
        stamp, memo = (self._earlier or {}).get(str(url), (None, {}))
        self.sought[url], self._memos[file] = file.stamp, {}
        if version.is_strong:
            self._trusted.add(str(url))
        if version.is_strong and stamp == file.stamp:
            self._memos[file] = memo
            self._unchanged.add(file)

    def _local_file(self, path: Path, stamp: Stamp) -> LocalFile:
        if len(self._descriptors) == _MOST_HELD or not any(
            map(path.absolute().is_relative_to, self._held_places)
        ):
            return LocalFile(str(path), stamp)
        file = HeldFile(str(path), stamp)
        with os_errors_as(SourceError, f"cannot read {path}"):
            file.descriptor = os.open(path, os.O_RDONLY)
        self._descriptors.append(file.descriptor)
        return file

    def adopt(self, blob: Blob) -> None:
        """For bytes that no stamp vouches for, and that every build therefore reads again."""
        key = str(Path(blob.path).absolute())
        self._files[key], self._memos[blob], self.sought[Path(key)] = blob, {}, blob.stamp

    def open_array(self, path: Path, *, compressed: bool) -> Blob:
        """Open a folder of chunks. Compressed chunks need no sync, since nobody edits them through mmap."""
        key = str(path.absolute())
        self.sought[Path(key)] = None
        with os_errors_as(SourceError, f"cannot read {path}"):
            parts = chunk_stamps(path)
        folder = ChunkFolder(str(path), joint_stamp(parts))
        mappable = () if compressed else parts.items()
        self._admit(key, folder, (LocalFile(str(path / name), stamp) for name, stamp in mappable))
        return folder

    def _admit(self, key: str, file: Blob, mappable: Iterable[Blob]) -> bool:
        """Register the file, and return whether its stamp is the one that the last build saw."""
        self._files[key], self.sought[Path(key)] = file, file.stamp
        stamp, memo = (self._earlier or {}).get(key, (None, {}))
        self._memos[file] = memo if stamp == file.stamp else {}
        if stamp == file.stamp:
            self._unchanged.add(file)
        if stamp == file.stamp or (self._earlier is not None and _bring_to_rest(file.stamp, mappable)):
            self._trusted.add(key)
        return stamp == file.stamp

    def open_beside(self, owner: Blob, location: str, role: str) -> Blob:
        """A file that `owner` names by a relative path."""
        # A link is not resolved first: in a download cache, its siblings are only found beside it.
        folder = path_of(owner.path).parent
        # A model from Windows has backslashes. Elsewhere they, and colons, can be part of a name.
        relative = PurePath(location) if os.path.lexists(folder / location) else PureWindowsPath(location)
        if not relative.parts or relative.anchor or ".." in relative.parts or "\0" in location:
            raise SourceError(
                f"{owner.path}: the path {location!r} ({role}) escapes the model's folder or names no file; "
                "it must be relative, without '..'"
            )
        return self.open(folder.joinpath(*relative.parts), f"{role}, named in {owner.path}")

    def is_trusted(self, file: Blob) -> bool:
        """False for a source file whose stamp could miss a change."""
        return file not in self._memos or str(path_of(file.path).absolute()) in self._trusted

    def is_unchanged(self, file: Blob) -> bool:
        """Whether it is certain to be as the last build read it."""
        return file in self._unchanged

    def memo(self, file: Blob) -> Memo:
        return self._memos[file]

    def remembered(self, file: Blob, topic: str, read: Callable[[Blob], T]) -> T:
        """Return `read(file)`, from the memo if it is there. The result must consist of JSON values."""
        memo = self._memos[file]
        if topic in memo:
            return cast(T, json.loads(memo[topic]))
        memo[topic] = records.as_json(value := read(file))
        return value

    def opened(self) -> list[Blob]:
        return list(self._files.values())

    def identities(self) -> dict[tuple[int, int], str]:
        return {file.stamp.identity: file.path for file in self._files.values()}

    def check_unchanged(self) -> None:
        local, remote = ([file for file in self.opened() if file.is_remote == side] for side in (False, True))
        answers = [file.is_unchanged() for file in local]
        if remote:
            from streampack.storage.remote.requests import in_parallel

            answers += in_parallel(lambda file: file.is_unchanged(), remote)
        for file, is_unchanged in zip((*local, *remote), answers, strict=True):
            if not is_unchanged:
                raise file.changed()

    def stamps(self) -> dict[str, list[int] | None]:
        return {key: list(file.stamp) if key in self._trusted else None for key, file in self._files.items()}

    def memos(self) -> dict[str, tuple[Stamp, Memo]]:
        shared = {_SHARED: (Stamp(0, 0, 0, 0, 0), self.shared_memo)} if self.shared_memo else {}
        return shared | {
            key: (file.stamp, self._memos[file]) for key, file in self._files.items() if key in self._trusted
        }


def _stamp_regular_file(path: Path, role: str) -> Stamp:
    with os_errors_as(SourceError, f"cannot read {path}"):
        try:
            status = path.stat()
        except FileNotFoundError:
            cause = f"it is a link to {os.readlink(path)}" if path.is_symlink() else role
            raise SourceError(f"{path} is missing" + (f" ({cause})" if cause else "")) from None
    if not stat.S_ISREG(status.st_mode):
        raise SourceError(f"{path} is not a regular file")
    return Stamp.of(status)


def _bring_to_rest(stamp: Stamp, mappable: Iterable[Blob]) -> bool:
    """Wait and sync, so that any later write changes the stamp. False if the file is too new for that."""
    age = time.time_ns() - stamp.ctime_ns
    tick = TICK_NS if stamp.ctime_ns % 10**9 else _COARSE_TICK_NS
    if 0 <= age < tick == TICK_NS:
        time.sleep((tick - age) / 1e9)
        age = tick
    if age < tick or (age < _RECENT_NS and stamp.size > _QUICK_TO_SYNC):
        return False
    return all(map(_sync, mappable))


def _sync(file: Blob) -> bool:
    """Flush the file, since a write through mmap only updates the times if its page was clean."""
    with file.open() as descriptor:
        write_back_in_pieces(descriptor, file.size)
        try:
            os.fsync(descriptor)
        except OSError as error:
            return error.errno in (errno.EINVAL, errno.EROFS)  # read-only file systems
    return True
