"""Writing the generated files that are as large as the weights in them."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from streampack.core.errors import OutputError, size_text
from streampack.pack.folder import start_writeback, sync, temporary_path, write_at

_WRITEBACK_BYTES = 8 << 20
# Each sync waits for the one before. So dirty pages stay few, and Ctrl-C never waits for many.
_SYNC_BYTES = 64 << 20


class Copy(NamedTuple):
    """The content of a large file, which is streamed from the data file."""

    pieces: Callable[[Path], Iterable[bytes | memoryview]]
    size: int  # roughly
    # Stands for the content, unless the file's name does.
    key: bytes = b""


def write_copies(
    folder: Path, data_file: Path, copies: Mapping[str, Copy], progress: Callable[[int, int], None]
) -> dict[str, bytes]:
    """Under temporary names, not yet wholly synced. Returns their checksums."""
    due, done, synced = sum(copy.size for copy in copies.values()), 0, 0
    if due and (disk := shutil.disk_usage(folder)).total and due > disk.free:
        raise OutputError(
            f"not enough space in {folder}: the target's files need {size_text(due)}, and "
            f"{size_text(disk.free)} is free; the previous build stays until the new one is whole"
        )
    checksums = {}
    syncing: Future[None] | None = None
    with ThreadPoolExecutor(1, "streampack-sync") as background:
        for name, copy in copies.items():
            path, digest, position, started = temporary_path(folder, name), xxh3_128(), 0, 0
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                for piece in copy.pieces(data_file):
                    digest.update(piece)
                    write_at(descriptor, memoryview(piece), position)
                    position, done = position + len(piece), done + len(piece)
                    if position - started >= _WRITEBACK_BYTES:
                        start_writeback(descriptor, started, position)
                        started = position
                        progress(min(done, due), due)
                    if done - synced >= _SYNC_BYTES:
                        if syncing:
                            syncing.result()
                        syncing, synced = background.submit(sync, path), done
                start_writeback(descriptor, started, position)
            finally:
                os.close(descriptor)
            checksums[name] = digest.digest()
    if syncing:
        syncing.result()
    return checksums
