"""Files for what is needed during one pass, and may be too large for memory."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streampack.errors import OutputError, os_errors_as, size_text
from streampack.model.files import InputFile, Stamp
from streampack.pack.folder import TEMPORARY_PREFIX, write_at


class Scratch(InputFile):
    """Has no name, so no kill can leave it behind. Its last reference closes it."""

    descriptor: int

    @contextmanager
    def open(self) -> Iterator[int]:
        with os_errors_as(OutputError, f"cannot use {self.path}"):
            yield self.descriptor

    def write(self, content: memoryview, offset: int) -> None:
        with self.open() as descriptor:
            write_at(descriptor, content.cast("B"), offset)

    def __del__(self) -> None:
        os.close(self.descriptor)


def new_scratch(folder: Path | None, name: str, size: int) -> Scratch:
    """`size` zeros, for the tensor `name`. Without a folder, in the system's temporary one."""
    place = folder or tempfile.gettempdir()
    with os_errors_as(OutputError, f"cannot create a scratch file in {place}"):
        disk = shutil.disk_usage(place)
        if disk.total and size > disk.free:
            raise OutputError(
                f"not enough space in {place}: reading {name!r} takes a scratch file of {size_text(size)}, "
                f"and {size_text(disk.free)} is free" + ("" if folder else "; TMPDIR chooses another folder")
            )
        with tempfile.TemporaryFile(dir=place, prefix=TEMPORARY_PREFIX) as file:
            file.truncate(size)
            stamp, descriptor = Stamp.of(os.fstat(file.fileno())), os.dup(file.fileno())
    scratch = Scratch(f"a scratch file in {place}", stamp)
    scratch.descriptor = descriptor
    return scratch
