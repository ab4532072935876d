"""An output folder: its lock, and the names that are reserved in it."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streampack.errors import FolderBusyError, OutputError, UsageError, os_errors_as

CACHE_FOLDER = ".streampack"
MANIFEST_SUFFIX = ".manifest"
_TEMPORARY_PREFIX = ".streampack-tmp-"


def as_path(path: str | os.PathLike[str], what: str) -> Path:
    # Path("") would silently mean the current folder.
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise UsageError(f"{what} {os.fspath(path)!r} is not a path")
    return Path(path)


def temporary_path(folder: Path, name: str) -> Path:
    return folder / (_TEMPORARY_PREFIX + name)


def is_temporary(name: str) -> bool:
    return name.startswith(_TEMPORARY_PREFIX)


def is_data_name(name: str, tag: str) -> bool:
    return re.fullmatch(re.escape(tag) + r"\.[0-9a-f]{16}\.data", name) is not None


def listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_temporaries(folder: Path) -> None:
    for name in filter(is_temporary, listing(folder)):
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
