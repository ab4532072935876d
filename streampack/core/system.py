"""The calls that differ between systems. Most are Linux's alone, and the other systems do without them.

STREAMPACK_SYSTEM=portable takes the portable paths on Linux too, so that they can be tested there.
"""

import fcntl
import mmap
import os
import sys
from contextlib import suppress

USES_LINUX_CALLS = sys.platform == "linux" and os.environ.get("STREAMPACK_SYSTEM") != "portable"

_WRITE_BACK_PIECE = 32 << 20
_WRITE_AND_WAIT = 7  # all three flags of sync_file_range


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if USES_LINUX_CALLS else os.cpu_count() or 1


def direct_flag() -> int:
    """The flag that opens a file for writes past the page cache, or 0 if there is none."""
    return os.O_DIRECT if USES_LINUX_CALLS else 0


def ask_for_huge_pages(memory: mmap.mmap) -> None:
    if USES_LINUX_CALLS:
        with suppress(OSError):  # A kernel may lack them.
            memory.madvise(mmap.MADV_HUGEPAGE)


def drop_cached(descriptor: int, start: int, end: int) -> None:
    """Start writing the dirty pages of this range, and drop the clean ones from the page cache."""
    if start < end and USES_LINUX_CALLS:
        os.posix_fadvise(descriptor, start, end - start, os.POSIX_FADV_DONTNEED)


def write_back_in_pieces(descriptor: int, size: int) -> None:
    """Do most of a sync's work in short steps, between which Ctrl-C gets a turn."""
    if size > _WRITE_BACK_PIECE and USES_LINUX_CALLS:
        from ctypes import CDLL, c_int64

        sync_range = CDLL(None).sync_file_range
        for offset in range(0, size, _WRITE_BACK_PIECE):
            sync_range(descriptor, c_int64(offset), c_int64(_WRITE_BACK_PIECE), _WRITE_AND_WAIT)


def sync_to_disk(descriptor: int) -> None:
    """What has been written to the file then survives a power cut."""
    # On macOS, fsync leaves the bytes in the drive's cache, which may write them in any order.
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        with suppress(OSError):  # A network file system may lack it.
            fcntl.fcntl(descriptor, full_sync)
    os.fsync(descriptor)
