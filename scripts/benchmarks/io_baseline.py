"""Reads a file, and writes and syncs so many of its bytes, with no conversion.

Usage: io_baseline.py FILE BYTES
It is the quickest way through the page cache that we know: a thread for each core, and early write-back.
"""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor

WINDOW, CHUNK = 16 << 20, 1 << 20


def main(path: str, total: int) -> None:
    os.mkdir("out")
    source, output = os.open(path, os.O_RDONLY), os.open("out/bytes", os.O_WRONLY | os.O_CREAT)
    size = os.fstat(source).st_size
    part = min(CHUNK, -(-total * CHUNK // size // mmap.PAGESIZE) * mmap.PAGESIZE)

    def copy(window: int) -> None:
        chunks = range(window // CHUNK, -(-min(window + WINDOW, size) // CHUNK))
        buffer = memoryview(mmap.mmap(-1, CHUNK, mmap.MAP_PRIVATE))
        for chunk in chunks:
            os.preadv(source, [buffer], chunk * CHUNK)
            os.pwrite(output, buffer[: max(0, min(part, total - chunk * part))], chunk * part)
        for start in (chunks.start, max(0, chunks.start - 8 * len(chunks))):
            os.posix_fadvise(output, start * part, len(chunks) * part, os.POSIX_FADV_DONTNEED)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(copy, range(0, size, WINDOW)))
    os.fsync(output)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
