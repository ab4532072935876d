"""Only hashes a file, on all cores: the least that finding a change can cost."""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from xxhash import xxh3_128_digest

WINDOW = 16 << 20


def main(path: str) -> None:
    descriptor, size = os.open(path, os.O_RDONLY), os.path.getsize(path)

    def digest(offset: int) -> bytes:
        with mmap.mmap(
            descriptor, min(WINDOW, size - offset), access=mmap.ACCESS_READ, offset=offset
        ) as window:
            return xxh3_128_digest(window)

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        print(xxh3_128_digest(b"".join(executor.map(digest, range(0, size, WINDOW)))).hex())


if __name__ == "__main__":
    main(sys.argv[1])
