"""Writing the generated files that are too large to hold, such as weights as C text, on the workers."""

import os
from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path
from threading import Event

from xxhash import xxh3_128

from streampack.core.system import sync_to_disk
from streampack.engine.workers import Workers
from streampack.pack.folder import check_space, start_writeback, temporary_path, write_at
from streampack.pack.generated import Streamed

_WRITEBACK_BYTES = 8 << 20
# Syncing this often keeps dirty pages few, so that Ctrl-C never waits for many.
_SYNC_BYTES = 64 << 20
_PROGRESS_SECONDS = 0.1


def render_files(workers: Workers, data_file: Path, files: Mapping[str, Streamed]) -> dict[str, bytes]:
    """Beside the data file under temporary names, not yet wholly synced. Returns their checksums."""
    if due := sum(content.size for content in files.values()):
        check_space(data_file.parent, "the target's files need", due)
    done, stop = dict.fromkeys(files, 0), Event()

    def render(name: str) -> bytes:
        digest, started, synced = xxh3_128(), 0, 0
        descriptor = os.open(
            temporary_path(data_file.parent, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666
        )
        try:
            for piece in files[name].pieces(data_file):
                if stop.is_set():
                    break
                digest.update(piece)
                write_at(descriptor, memoryview(piece), done[name])
                done[name] += len(piece)
                if done[name] - started >= _WRITEBACK_BYTES:
                    start_writeback(descriptor, started, started := done[name])
                if done[name] - synced >= _SYNC_BYTES:
                    sync_to_disk(descriptor)
                    synced = done[name]
            start_writeback(descriptor, started, done[name])
        finally:
            os.close(descriptor)
        return digest.digest()

    tasks = {name: workers.executor.threads.submit(render, name) for name in files}
    try:
        running = set(tasks.values())
        while running:
            finished, running = wait(running, _PROGRESS_SECONDS, FIRST_EXCEPTION)
            for task in finished:
                task.result()
            if due:
                workers.show_rendered(min(sum(done.values()), due), due)
    finally:
        stop.set()
        wait([task for task in tasks.values() if not task.cancel()])
    return {name: task.result() for name, task in tasks.items()}
