"""Files for what is needed during one pass, and may be too large for memory."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from streampack.core.blobs import Stamp
from streampack.core.errors import OutputError, os_errors_as, size_text
from streampack.pack.folder import TEMPORARY_PREFIX, temporary_path, write_at
from streampack.storage.files import LocalFile


class Scratch(LocalFile):
    """Unless other machines read it, it has no name, so no kill can leave it behind.

    Its last reference closes it.
    """

    descriptor: int
    location: str | None
    # Called instead of closing one that is only lent.
    give_back: Callable[[], None] | None = None

    @contextmanager
    def open(self) -> Iterator[int]:
        with os_errors_as(OutputError, f"cannot use {self.path}"):
            yield self.descriptor

    def write(self, content: memoryview, offset: int) -> None:
        with self.open() as descriptor:
            write_at(descriptor, content.cast("B"), offset)

    def publish(self) -> None:
        if self.location:
            with self.open() as descriptor:
                os.fsync(descriptor)

    def __del__(self) -> None:
        if self.give_back:
            self.give_back()
            return
        os.close(self.descriptor)
        if self.location:
            with suppress(OSError):
                os.unlink(self.location)


def new_scratch(folder: Path | None, name: str, size: int, *, shared: bool = False) -> Scratch:
    """`size` zeros, for the tensor `name`. Without a folder, in the system's temporary one."""
    place = folder or tempfile.gettempdir()
    with os_errors_as(OutputError, f"cannot create a scratch file in {place}"):
        disk = shutil.disk_usage(place)
        if disk.total and size > disk.free:
            raise OutputError(
                f"not enough space in {place}: reading {name!r} takes a scratch file of {size_text(size)}, "
                f"and {size_text(disk.free)} is free" + ("" if folder else "; TMPDIR chooses another folder")
            )
        location = str(temporary_path(folder.absolute(), os.urandom(16).hex())) if shared and folder else None
        with (
            open(location, "x+b")
            if location
            else tempfile.TemporaryFile(dir=place, prefix=TEMPORARY_PREFIX) as file
        ):
            file.truncate(size)
            stamp, descriptor = Stamp.of(os.fstat(file.fileno())), os.dup(file.fileno())
    scratch = Scratch(f"a scratch file in {place}", stamp)
    scratch.descriptor, scratch.location = descriptor, location
    return scratch


class Recycler:
    """Scratch files for one tensor. Overwriting cached pages is much quicker than getting new ones."""

    def __init__(self, folder: Path | None, name: str) -> None:
        self._folder, self._name = folder, name
        self._spares: list[Scratch] = []

    def lend(self, size: int) -> Scratch:
        """At least `size` bytes, of any content. It is lent again once its last reference is gone."""
        file = self._spares.pop() if self._spares else None
        if not file or file.stamp.size < size:
            file = new_scratch(self._folder, self._name, size)
        loan = Scratch(file.path, file.stamp)
        loan.descriptor, loan.location = file.descriptor, None
        loan.give_back = partial(self._spares.append, file)
        return loan
