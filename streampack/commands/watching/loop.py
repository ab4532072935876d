"""The watch loop: wait for a change, wait for quiet, build."""

import logging
import math
import os
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from streampack.commands import build
from streampack.commands.reports import BuildReport
from streampack.commands.request import Request
from streampack.commands.watching.events import Events
from streampack.commands.watching.gate import Gate, IncompleteSaveError, UnsettledError, newest_change
from streampack.commands.watching.hook import Hook
from streampack.commands.watching.settings import Settings
from streampack.core import registry
from streampack.core.blobs import Stamp, StampsByPath
from streampack.core.errors import (
    NoCheckpointError,
    OutputError,
    SourceError,
    StreampackError,
    UnreachableError,
    UsageError,
)
from streampack.core.option import is_url
from streampack.formats.checkpoints import written_last
from streampack.pack.stamps import Stamps
from streampack.storage.files import current_stamp
from streampack.storage.remote.urls import Url
from streampack.storage.sources import RESTED_AFTER

_LOG = logging.getLogger("streampack")
_LONGEST_RETRY = 60  # seconds
_STAMPS_PER_QUIET_PERIOD = 10


class Listener(NamedTuple):
    built: Callable[[BuildReport], None]
    failed: Callable[[StreampackError], None]
    waiting: Callable[[str], None]
    progress: Callable[[int, int], None] | None


class _State(NamedTuple):
    """All that a build depends on. Equal states give equal results."""

    entries: StampsByPath | str  # or the error message, if no model was found
    files: StampsByPath  # the files that the last attempt opened
    others: StampsByPath  # the config file, the markers, the templates and the assets
    has_output: bool

    @property
    def sources(self) -> StampsByPath:
        return self.files if isinstance(self.entries, str) else self.entries | self.files


def _own_stamp(path: Path) -> Stamp | None:
    """Unlike `current_stamp`, it does not look inside a folder."""
    return path.stamp() if isinstance(path, Url) else Stamp.at(path)


def watch(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] = build.DEFAULT_OUTPUT,
    *,
    stop: Event | None = None,
    on_error: Callable[[StreampackError], None] = _LOG.error,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Generator[BuildReport, None, None]:
    """Build now and after each change, and yield each report, until `stop` is set.

    The keywords are those of `build`, and `quiet_period`, `ready`, `exec`, `poll` and `poll_interval`.
    A failure goes to `on_error`, and watching goes on.
    """
    settings = Settings.parse(source, output, options, Path.cwd(), Path.cwd())
    waiting = _LOG.debug if settings.options.quiet else _LOG.warning
    listener = Listener(lambda report: None, on_error, waiting, progress)
    watcher = Watcher(lambda: settings, None, listener, stop := stop or Event())
    return take_turns(lambda: [watcher], stop)


def take_turns(current: "Callable[[], Sequence[Watcher]]", stop: Event) -> Generator[BuildReport, None, None]:
    """One build runs at a time, so the memory stays that of one. `current` is asked before each round."""
    with closing(Events(stop)) as events:
        while not stop.is_set():
            for watcher in (watchers := current()):
                if not stop.is_set() and (report := watcher.step()):
                    yield report
            if pauses := [watcher.pause for watcher in watchers if watcher.pause is not None]:
                stop.wait(min(pauses))
            else:
                paths = [path for watcher in watchers for path in watcher.paths]
                events.wait(paths, poll=any(watcher.settings.poll for watcher in watchers))


class Watcher:
    def __init__(
        self, load: Callable[[], Settings], config: Path | None, listener: Listener, stop: Event
    ) -> None:
        """`load` returns the current settings, which may change when the file `config` does."""
        self._load = load
        self._config = config
        self._listener = listener
        self._stop = stop
        self._adopt(load())
        self._attempted: _State | None = None
        # A state that has yet to last for the quiet period, and when it began.
        self._settling: tuple[_State, float] | None = None
        # The seconds until the next step is due, or None if only a change to one of `paths` calls for it.
        self.pause: float | None = 0
        self.paths: list[Path] = []
        self._repeat_at = math.inf
        self._retry_delay = 1.0
        self._last_message = ""

    def _adopt(self, settings: Settings) -> None:
        self.settings = settings
        self._gate = Gate(settings)
        self._hook = Hook(settings, self._stop)

    def step(self) -> BuildReport | None:
        """Look at the files once, and build if a change has lasted for the quiet period. It never sleeps."""
        state, period = self._state(), self.settings.quiet_period
        if self._settling is None and state == self._attempted and time.monotonic() < self._repeat_at:
            self.pause, self.paths = None, [*self.settings.inputs, *state.sources, *state.others]
            return None
        if self._settling is None or self._settling[0] != state:
            since = time.monotonic()
            if self._settling is None and self._attempted in (None, state):
                # We did not see the last change happen, so the files' times must tell its age. Changes that
                # we do see are timed by our own clock, since a file server's may differ.
                since -= max(0, time.time_ns() - newest_change(state.sources)) / 1e9
            self._settling = state, since
        if (left := self._settling[1] + period - time.monotonic()) > 0:
            self.pause = min(left, period / _STAMPS_PER_QUIET_PERIOD)
            return None
        self._settling, self.pause = None, 0
        return self._attempt(state)

    def _request(self) -> Request:
        settings = self.settings
        return Request(
            settings.source,
            settings.folder,
            settings.options,
            self._listener.progress,
            max_age=settings.poll_interval,
        )

    def _state(self) -> _State:
        def stamped(
            paths: Iterable[Path | None], stamp_of: Callable[[Path], Stamp | None] = _own_stamp
        ) -> StampsByPath:
            return {path: stamp_of(path) for path in paths if path}

        entries: StampsByPath | str
        options, assets = self.settings.options, []
        try:
            inputs = self._request().find_inputs()
            entries, assets = stamped(inputs.entries), [*inputs.assets, *map(written_last, inputs.all)]
        except (SourceError, UsageError) as error:
            entries = str(error)
        setup_files = registry.target(options.target).setup_files(options)
        others = stamped([self._config, self.settings.ready, *setup_files, *assets])
        return _State(
            entries,
            stamped(self._gate.files, current_stamp),
            others,
            os.path.exists(self.settings.manifest),
        )

    def _attempt(self, state: _State) -> BuildReport | None:
        is_repeat = state == self._attempted
        self._attempted, self._repeat_at = state, math.inf
        try:
            report = self._build(state)
        except UnsettledError:
            self._attempted = None
        except IncompleteSaveError as reason:
            self._repeat_at = time.monotonic() + reason.retry_after
            if self._is_new_message(reason):
                self._listener.waiting(str(reason))
        except StreampackError as error:
            if self._is_new_message(error) or not is_repeat:
                self._listener.failed(error)
            # A lock, a full disk or a file server may recover without any change to the source.
            if isinstance(error, OutputError | UnreachableError) or isinstance(error.__cause__, OSError):
                self._retry_delay = min(2 * self._retry_delay, _LONGEST_RETRY) if is_repeat else 1
                self._repeat_at = time.monotonic() + self._retry_delay
        else:
            was_stuck, self._last_message = bool(self._last_message), ""
            if report.stale or was_stuck or not is_repeat:
                sources = Stamps.load(self.settings.folder).sources
                if any(stamp is None and not is_url(path) for path, stamp in sources.items()):
                    # A file was too new to be synced, and until it is, writes through mmap may not change its
                    # stamp. So build again when it is old enough.
                    self._repeat_at = time.monotonic() + RESTED_AFTER
                self._announce(report)
                return report
        return None

    def _build(self, state: _State) -> BuildReport:
        if (settings := self._load()) != self.settings:
            self._adopt(settings)
            raise UnsettledError
        admit = partial(self._gate.admit, settled=state.sources)
        self._gate.files = {}
        try:
            return build.run(self._request()._replace(admit=admit))
        except NoCheckpointError as error:
            raise IncompleteSaveError(f"waiting: {error}") from None
        finally:
            self._attempted = state._replace(
                files=self._gate.files, has_output=os.path.exists(settings.manifest)
            )

    def _is_new_message(self, error: Exception) -> bool:
        last, self._last_message = self._last_message, str(error)
        return last != self._last_message

    def _announce(self, report: BuildReport) -> None:
        for step in (self._listener.built, self._hook.run_if_due):
            try:
                step(report)
            except StreampackError as error:
                self._listener.failed(error)
