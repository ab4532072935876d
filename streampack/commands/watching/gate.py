"""Keeping a build from converting a save that is not finished."""

import re
import time
from contextlib import suppress

from streampack.commands.watching.settings import Settings
from streampack.model.files import Stamp, StampsByPath
from streampack.pack.folder import listing

# The safetensors library's temporary file, or the usual ones that are named after their target.
_TEMPORARY = re.compile(r"\.tmp[A-Za-z0-9]{6}|\.?(?P<target>.+?)\.(tmp\w*|partial|incomplete)")


class NotYetError(Exception):
    """The writer has not finished. The message says what we wait for."""


class UnsettledError(Exception):
    """The source has files that we have not yet seen at rest."""


class Gate:
    """Sees the source's files before any weight is read. The build fails if one changes after that."""

    def __init__(self, settings: Settings, settled: StampsByPath) -> None:
        self._settings = settings
        self._settled = settled
        # A change to one of these calls for another attempt.
        self.files: StampsByPath = {}

    def admit(self, files: StampsByPath) -> None:
        self.files = dict(files)
        unseen = [stamp for path, stamp in files.items() if stamp and self._settled.get(path) != stamp]
        if any(abs(time.time_ns() - stamp.ctime_ns) / 1e9 < self._settings.quiet_period for stamp in unseen):
            raise UnsettledError
        newest = newest_change(files)
        if ready := self._settings.ready:
            marker = Stamp.at(ready)
            if marker is None or marker.ctime_ns < newest:
                raise NotYetError(f"waiting for {ready} to be written after the source's files")
        elif len(files) > 1:
            # While the next shard is written under another name, all of the source's files look quiet.
            for path, stamp in _temporaries_beside(files).items():
                if stamp and stamp.ctime_ns >= newest:
                    self.files[path] = stamp
                    raise NotYetError(f"waiting for the writer of {path}; delete it if there is none")


def newest_change(files: StampsByPath) -> int:
    return max((stamp.ctime_ns for stamp in files.values() if stamp), default=0)


def _temporaries_beside(files: StampsByPath) -> StampsByPath:
    found = {}
    for folder in {path.parent for path in files}:
        with suppress(OSError):
            for match in filter(None, map(_TEMPORARY.fullmatch, listing(folder))):
                if folder / match[0] not in files and (
                    not match["target"] or folder / match["target"] in files
                ):
                    found[folder / match[0]] = Stamp.at(folder / match[0])
    return found
