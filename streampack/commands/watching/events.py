"""Sleeping until a file may have changed. Events are only hints: the caller compares the files' stamps."""

import os
import time
from collections.abc import Generator, Iterable
from pathlib import Path
from threading import Event

from streampack.core.blobs import Stamp
from streampack.storage.remote.urls import Url

# Writes through mmap, or from another machine, raise no event, so every wait has a timeout.
_LONGEST_WAIT_MS = 1000
_POLL_MS = 300
_STEP_MS = 10


class Events:
    def __init__(self, stop: Event) -> None:
        self._stop = stop
        self._watched: object = None
        self._events: Generator[object, None, None] | None = None

    def wait(self, paths: Iterable[Path], *, poll: bool) -> None:
        import watchfiles

        if not (folders := _folders_of(paths)):
            self._stop.wait(_POLL_MS / 1000)
            return
        if self._events is None or self._watched != (folders, poll):
            self.close()
            self._watched = folders, poll
            self._events = watchfiles.watch(
                *folders,
                watch_filter=None,
                recursive=False,
                step=_STEP_MS,
                debounce=5 * _STEP_MS,
                stop_event=self._stop,
                force_polling=poll or None,
                poll_delay_ms=_POLL_MS,
                rust_timeout=_POLL_MS if poll else _LONGEST_WAIT_MS,
                yield_on_timeout=True,
            )
        try:
            next(self._events, None)
        except (OSError, RuntimeError, UnicodeError):
            # A folder has gone, the system has no watch left, or a name in it is not Unicode.
            self.close()
            time.sleep(_POLL_MS / 1000)

    def close(self) -> None:
        if self._events:
            self._events.close()
        self._events = None


def _folders_of(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    """The folders to watch, each with its device and inode.

    We watch folders because writers replace files, and note their inodes because writers replace folders too.
    """
    folders = {}
    for path in (path for path in paths if not isinstance(path, Url)):
        for start in {path, Path(os.path.realpath(path))}:
            nearest = next(filter(os.path.isdir, (start, *start.parents)))
            if stamp := Stamp.at(nearest):
                folders[nearest] = stamp.identity
    return folders
