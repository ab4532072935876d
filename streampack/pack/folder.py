"""An output folder: its lock, and the names that are reserved in it."""

import fcntl
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from streampack.core.errors import FolderBusyError, OutputError, UsageError, os_errors_as, size_text
from streampack.core.option import is_url
from streampack.core.system import drop_cached, sync_to_disk
from streampack.pack.single_files import ABOVE
from streampack.storage.remote.urls import Url

CACHE_FOLDER = ".streampack"
MANIFEST_SUFFIX = ".manifest"
DATA_NAME = re.compile(r"(.+)\.[0-9a-f]{16}\.data")
TEMPORARY_PREFIX = ".streampack-tmp-"


def as_path(path: str | os.PathLike[str], what: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{what} is not a path, but of type {type(path).__name__}")
    if is_url(os.fspath(path)):
        raise UsageError(f"{what} has to be on this machine, and not a URL")
    # Path("") would silently mean the current folder.
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise UsageError(f"{what} {os.fspath(path)!r} is not a path")
    return Path(path)


def as_source(path: str | os.PathLike[str], what: str) -> Path:
    """Like `as_path`, for a model that may be on a server."""
    if isinstance(path, Url):
        return path
    if isinstance(path, str) and is_url(path):
        from streampack.storage.remote.addresses import remember

        return Url(remember(path))
    return as_path(path, what)


def temporary_path(folder: Path, name: str) -> Path:
    if "/" in name:
        from xxhash import xxh3_128_hexdigest

        name = xxh3_128_hexdigest(os.fsencode(name))
    return folder / (TEMPORARY_PREFIX + name)


def check_encodable(names: Iterable[str]) -> None:
    """A manifest's names are UTF-8. In another locale they would name other files, or none."""
    if sys.getfilesystemencoding() != "utf-8" and (odd := next((n for n in names if not n.isascii()), None)):
        raise OutputError(f"the file name {odd!a} needs a UTF-8 locale; set PYTHONUTF8=1")


def check_space(folder: Path, what: str, needed: int) -> None:
    """Fail now, and not at the end of a long write."""
    import shutil

    disk = shutil.disk_usage(folder)
    # Some network file systems report no size at all.
    if disk.total and needed > disk.free:
        raise OutputError(
            f"not enough space in {folder}: {what} {size_text(needed)} more, "
            f"and {size_text(disk.free)} is free; the previous build stays until the new one is whole"
        )


def subfolders(name: str) -> list[str]:
    """Those that a generated file is in, the innermost first."""
    return [str(parent) for parent in PurePath(name).parents[:-1]] if "/" in name.removeprefix(ABOVE) else []


def stamps_path(folder: Path) -> Path:
    return folder / CACHE_FOLDER / "stamps"


def memos_path(folder: Path) -> Path:
    return folder / CACHE_FOLDER / "memos"


def journal_path(folder: Path) -> Path:
    return folder / CACHE_FOLDER / "journal"


def is_temporary(name: str) -> bool:
    return name.startswith(TEMPORARY_PREFIX)


def is_data_name(name: str, tag: str) -> bool:
    return (match := DATA_NAME.fullmatch(name)) is not None and match[1] == tag


def listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def can_append(path: Path) -> bool:
    """Through a link, an append would reach a file that another folder counts on."""
    return not path.is_symlink() and path.stat().st_nlink == 1 and os.access(path, os.W_OK)


def write_at(descriptor: int, content: memoryview, offset: int) -> None:
    while len(content):
        written = os.pwrite(descriptor, content, offset)
        content, offset = content[written:], offset + written


def write_file(path: Path, parts: Iterable[bytes] = (), *, append: bool = False) -> None:
    """Create the file, or with `append` add to it. Never overwrites."""
    descriptor = os.open(path, os.O_WRONLY | (0 if append else os.O_CREAT | os.O_EXCL), 0o666)
    try:
        for part in parts:
            write_at(descriptor, memoryview(part), os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)


def start_writeback(descriptor: int, start: int, end: int) -> None:
    """Let the disk work while we go on, and keep the output from crowding out the page cache."""
    # The advice starts writing dirty pages and drops clean ones, so it reaches back over both kinds.
    drop_cached(descriptor, start, end)
    earlier = max(0, start - 8 * (end - start))
    drop_cached(descriptor, earlier, earlier + end - start)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_to_disk(descriptor)
    finally:
        os.close(descriptor)


def remove_temporaries(folder: Path, spare: Collection[str] = ()) -> None:
    for name in filter(is_temporary, listing(folder)):
        if name not in spare:
            (folder / name).unlink()


@contextmanager
def locked(folder: Path, *, write: bool) -> Iterator[None]:
    """Hold the folder's lock. A writer creates the folder, and takes it back if it stays empty."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise OutputError(f"{folder} exists and is not a folder; choose another output folder")
    if not write and not folder.exists():
        yield
        return
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with os_errors_as(OutputError, f"cannot use the folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        with os_errors_as(OutputError, f"cannot lock {folder}"):
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_EX if write else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderBusyError(
                    f"{folder} is locked: another streampack build or check is running in it; "
                    "wait for it, or use another folder"
                ) from None
        try:
            yield
        except BaseException:
            with suppress(OSError):
                for path in created:
                    path.rmdir()
            raise
    finally:
        os.close(descriptor)


def manifest_candidates(folder: Path) -> list[Path]:
    return [folder / name for name in listing(folder) if name.endswith(MANIFEST_SUFFIX) and name[0] != "."]


def is_output(names: list[str]) -> bool:
    """Whether a folder with these names in it looks like a build's."""
    return CACHE_FOLDER in names or any(map(DATA_NAME.fullmatch, names)) or _has_own_manifest(names)


def _has_own_manifest(names: list[str]) -> bool:
    """Other tools use the suffix too, but a build's manifest shares its stem with one of its files."""
    stems = tuple(
        name.removesuffix(MANIFEST_SUFFIX) + "." for name in names if name.endswith(MANIFEST_SUFFIX)
    )
    return bool(stems) and sum(name.startswith(stems) for name in names) > len(stems)
