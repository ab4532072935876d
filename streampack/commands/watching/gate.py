"""Keeping a build from converting a save that is not finished."""

import json
import math
import re
import time
from contextlib import suppress
from pathlib import Path

from streampack.commands.inputs import Inputs
from streampack.commands.watching.settings import Settings
from streampack.core.blobs import Stamp, StampsByPath
from streampack.formats.checkpoints import written_last
from streampack.formats.sources import (
    Source,
    is_asset,
    is_listing,
    is_standard,
    is_weights_only,
    weight_files,
)
from streampack.pack.folder import listing
from streampack.pack.stamps import Stamps
from streampack.storage.files import current_stamp
from streampack.storage.remote.urls import Url, path_of

# A temporary file as Rust's tempfile names it, or one of the usual ones that are named after their target.
_TEMPORARY = re.compile(r"\.tmp[A-Za-z0-9]{6}|\.?(?P<target>.+?)\.(tmp\w*|partial|incomplete)")
# Seconds to wait for a new graph file after its data file was replaced by one of the same size.
GRAPH_GRACE = 10.0
# Seconds after which a checkpoint that shows no sign of a trainer's state is taken to get none.
# An asset gets as long to become valid.
STATE_GRACE = 10.0


class IncompleteSaveError(Exception):
    """The writer has not finished. The message says what we wait for."""

    def __init__(self, message: str, retry_after: float = math.inf) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnsettledError(Exception):
    """Some of the source's files have not yet stayed unchanged for the quiet period."""


class Gate:
    """Checks that a save is complete, before any weight is read.

    If a file changes after the check, the build fails.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # A change to one of these calls for another attempt.
        self.files: StampsByPath = {}
        # The files of the last save that passed the check, and the stamp of its --ready marker.
        earlier = Stamps.load(settings.folder).sources
        self._admitted = _without_assets(
            {path_of(path): Stamp(*stamp) for path, stamp in earlier.items() if stamp}
        )
        self._marker: Stamp | None = None
        # Weight files in the source folder that were not part of that save.
        self._passed_over: StampsByPath = {}
        # For each series of checkpoints, the state file of the first one that was seen without it.
        self._first_unmarked: dict[Path | None, Path] = {}

    def admit(self, inputs: Inputs, files: StampsByPath, settled: StampsByPath) -> None:
        """Raise unless the save is complete.

        The first of `files` is the one that the reader opened first. `settled` has the stamps that have
        lasted for the quiet period.
        """
        self.files = dict(files)
        unseen = [stamp for path, stamp in files.items() if stamp and settled.get(path) != stamp]
        if any(abs(_age(stamp)) < self._settings.quiet_period for stamp in unseen):
            raise UnsettledError
        self._await_assets(files)
        # Beyond that, assets have no say in whether the weights are of one save.
        files = _without_assets(files)
        self._await_weights(files)
        if self._settings.ready:
            self._await_marker(self._settings.ready, files)
        else:
            self._await_temporaries(files, is_folder=any(source.path.is_dir() for source in inputs.all))
            for source in inputs.all:
                self._await_last_file(source, files)
            if len(inputs.all) == 1:
                self._await_graph(files)
        if all(files.values()):
            self._admitted = dict(files)
            others = (
                path.absolute() for path in weight_files(inputs.source.path) if not isinstance(path, Url)
            )
            self._passed_over = {path: Stamp.at(path) for path in others if path not in files}

    def _await_assets(self, files: StampsByPath) -> None:
        """Wait for JSON that does not parse. One that has been like that for a while is only damaged."""
        for path, stamp in files.items():
            if stamp and is_asset(path) and path.suffix == ".json" and 0 <= _age(stamp) < STATE_GRACE:
                try:
                    json.loads(path.read_bytes())
                except OSError:
                    continue
                except (ValueError, RecursionError):
                    raise IncompleteSaveError(
                        f"waiting for the rest of {path}", STATE_GRACE - _age(stamp)
                    ) from None

    def _await_weights(self, files: StampsByPath) -> None:
        """Wait for deleted weights to return, or a side file or an older copy would pass for the model."""
        first = next(iter(files), None)
        gone = [path for path in self._admitted if path not in files and not path.exists()]
        if not first or not gone or first not in self._passed_over:
            return
        if files[first] == self._passed_over[first] or not is_standard(first.name):
            raise IncompleteSaveError(
                f"waiting for {gone[0]} to come back; restart to convert {first.name} instead"
            )

    def _await_marker(self, ready: Path, files: StampsByPath) -> None:
        marker = Stamp.at(ready)
        # A deleted file has no time to compare with the marker's, so deletions have their own check. A
        # deleted chunk shows only as a smaller size of its array.
        lost_a_file = marker == self._marker and any(
            (now := files.get(path) or current_stamp(path)) is None or (old and now.size < old.size)
            for path, old in self._admitted.items()
        )
        if marker is None or marker.ctime_ns < newest_change(files) or lost_a_file:
            raise IncompleteSaveError(
                f"waiting for {ready} to be written after the last change to the source's files"
            )
        self._marker = marker

    def _await_temporaries(self, files: StampsByPath, *, is_folder: bool) -> None:
        """Wait for temporary files: while the writer fills one, the source's own files look finished."""
        if len(files) == 1 and not is_folder:
            return
        newest = newest_change(files)
        for folder in {path.parent for path in files}:
            with suppress(OSError):
                for match in filter(None, map(_TEMPORARY.fullmatch, listing(folder))):
                    path, target = folder / match[0], match["target"]
                    is_ours = (
                        not target or folder / target in files or (is_folder and is_weights_only(target))
                    )
                    if (
                        is_ours
                        and path not in files
                        and (stamp := Stamp.at(path))
                        and stamp.ctime_ns >= newest
                    ):
                        self.files[path] = stamp
                        raise IncompleteSaveError(
                            f"waiting for the writer of {path}; delete it if there is none"
                        )

    def _await_last_file(self, source: Source, files: StampsByPath) -> None:
        """Wait for the file that ends a save. An older one stays while a checkpoint is overwritten."""
        if not (last := written_last(source)):
            return
        own = {
            path: stamp
            for path, stamp in files.items()
            if stamp and path.is_relative_to(last.absolute().parent)
        }
        if marker := Stamp.at(last):
            changed = (stamp for path, stamp in own.items() if self._admitted.get(path, stamp) != stamp)
            if any(stamp.mtime_ns > marker.mtime_ns for stamp in changed):
                raise IncompleteSaveError(
                    f"waiting for {last} to follow the weights; touch it if the save is done"
                )
        elif self._first_unmarked.setdefault(source.series, last) != last:
            return  # The writer has gone on to another checkpoint without one.
        elif 0 <= (age := min(map(_age, own.values()), default=math.inf)) < STATE_GRACE:
            raise IncompleteSaveError(f"waiting up to {STATE_GRACE:g} s for {last}", STATE_GRACE - age)

    def _await_graph(self, files: StampsByPath) -> None:
        """Wait for a new graph file: exporters replace the data first, and the old offsets may not fit it."""
        if not files:
            return
        graph, *others = files
        if files[graph] != self._admitted.get(graph) or is_listing(graph.name):
            return
        for path in others:
            old, new = self._admitted.get(path), files[path]
            if not old or not new or is_weights_only(path.name):
                continue
            message = f"waiting for {graph} to follow its data file {path.name}; touch it if it still fits"
            if new.size != old.size:
                raise IncompleteSaveError(message)
            if new.identity != old.identity and 0 <= _age(new) < GRAPH_GRACE:
                raise IncompleteSaveError(message, GRAPH_GRACE - _age(new))


def _without_assets(files: StampsByPath) -> StampsByPath:
    return {path: stamp for path, stamp in files.items() if not is_asset(path)}


def newest_change(files: StampsByPath) -> int:
    return max((stamp.ctime_ns for stamp in files.values() if stamp), default=0)


def _age(stamp: Stamp) -> float:
    return (time.time_ns() - stamp.ctime_ns) / 1e9
