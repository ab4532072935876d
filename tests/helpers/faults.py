"""A file system that fails, or whose machine dies, at a chosen operation."""

import errno
import io
import os
import stat
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

CHANGING = ["mkdir", "rmdir", "pwrite", "ftruncate", "fsync", "replace", "unlink", "utime", "open"]
READING = ["preadv", "pread", "listdir"]


class Killed(BaseException):
    pass


class FaultyDisk:
    """Operation number `at` raises `fault`. After Killed, so does every later one: nothing can clean up.

    It also keeps what a power cut would: each file and the folder as they were at their last sync.
    """

    def __init__(self, folder, at, fault, renames_are_atomic=False):
        """Journaling file systems keep or lose both names of a rename. Otherwise each goes its own way."""
        self.folder, self.at, self.fault = folder, at, fault
        self._renames_are_atomic = renames_are_atomic
        self.operations = []
        self._lock = threading.RLock()
        self._inside = False
        # Open descriptors keep inodes readable, and their numbers from being reused.
        self._held = {}
        self.synced_names = self._names(folder)
        self._synced = {
            inode: self._content(inode) for inode in self._names(folder, everything=True).values()
        }

    @property
    def has_struck(self):
        return len(self.operations) > self.at

    @contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch:
            for module, name in [*((os, name) for name in CHANGING + READING), (io, "open")]:
                patch.setattr(module, name, self._wrap(name, getattr(module, name)))
            yield

    def _wrap(self, name, real):
        def operation(*arguments, **keywords):
            with self._lock:
                if self._inside:
                    return real(*arguments, **keywords)
                creates = name == "open" and isinstance(arguments[1], int) and arguments[1] & os.O_CREAT
                # A kill before a read leaves the same as a kill before the next change.
                counts = self.fault is not Killed or creates or name in CHANGING[:-1]
                if self.fault is Killed and self.has_struck:
                    raise Killed
                if counts:
                    self.operations.append(name)
                    if len(self.operations) == self.at + 1:
                        raise (
                            self.fault
                            if self.fault is Killed
                            else OSError(self.fault, os.strerror(self.fault))
                        )
                self._inside = True
                try:
                    return self._sync(*arguments) if name == "fsync" else real(*arguments, **keywords)
                finally:
                    self._inside = False

        return operation

    def _sync(self, descriptor):
        status = os.fstat(descriptor)
        names = self._names(self.folder)
        if stat.S_ISDIR(status.st_mode):
            folders = {path.parent for path in names.keys() | self.synced_names}
            synced = {
                folder for folder in folders if folder.is_dir() and os.path.samestat(status, folder.stat())
            }
            self.synced_names = {
                **{path: inode for path, inode in self.synced_names.items() if path.parent not in synced},
                **{path: inode for path, inode in names.items() if path.parent in synced},
            }
        elif status.st_ino in self._held:
            self._synced[status.st_ino] = self._content(status.st_ino)

    def _names(self, folder, everything=False):
        names = {
            Path(path): os.stat(path).st_ino
            for parent, _, files in os.walk(folder)
            if everything or not parent.endswith(".streampack")
            for path in (f"{parent}/{name}" for name in files)
            if os.path.exists(path)  # A link may be made before its target.
        }
        for path, inode in names.items():
            if inode not in self._held:
                self._held[inode] = os.open(path, os.O_RDONLY)
        return names

    def _content(self, inode):
        return os.pread(self._held[inode], 1 << 30, 0)

    def lose(self, what):
        """Change the folder to what a power cut might have left of it."""
        names = self._names(self.folder)
        # Files keep their new length, with zeros in it, as on some file systems. The journal survives.
        for path, inode in names.items():
            content, synced = self._content(inode), self._synced.get(inode, b"")
            if content != synced:
                path.write_bytes(synced.ljust(len(content), b"\0") if what == "contents" else synced)
        changed = sorted(
            path for path in {*names, *self.synced_names} if names.get(path) != self.synced_names.get(path)
        )
        # Changes to a folder can reach the disk in any order.
        reverted = {
            "contents": [],
            "names": changed,
            "some names": changed[::2],
            "other names": changed[1::2],
        }[what]
        if self._renames_are_atomic:
            inodes = {known.get(path) for path in reverted for known in (names, self.synced_names)} - {None}
            reverted = [path for path in changed if {names.get(path), self.synced_names.get(path)} & inodes]
        for path in reverted:
            path.unlink(missing_ok=True)
            if path in self.synced_names:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._synced.get(self.synced_names[path], b""))

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)


FAULTS = {
    "disk full": (errno.ENOSPC, None),
    "killed": (Killed, None),
    **{
        f"power cut, {what} lost": (Killed, what)
        for what in ("contents", "names", "some names", "other names")
    },
}
