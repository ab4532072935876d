"""What to watch, and how."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from streampack.core.errors import UsageError
from streampack.core.options import PATH_OPTIONS, WATCH_OPTIONS, Options, flag
from streampack.formats import targets
from streampack.pack.folder import MANIFEST_SUFFIX, as_path

DEFAULT_QUIET_PERIOD = 0.3


class Settings(NamedTuple):
    source: Path
    folder: Path
    options: Options
    quiet_period: float
    ready: Path | None
    exec: str | None
    exec_folder: Path
    poll: bool

    @property
    def manifest(self) -> Path:
        return self.folder / (self.options.tag + MANIFEST_SUFFIX)

    @classmethod
    def parse(cls, source: Any, output: Any, given: Mapping[str, Any], here: Path, exec_folder: Path) -> Self:
        """Paths start from `here`, which a trainer may delete and create again."""
        options = Options.parse(given, WATCH_OPTIONS)
        paths: dict[str, Any] = {
            key: str(here / path) for key in PATH_OPTIONS if (path := getattr(options, key))
        }
        options = options._replace(**paths)
        if options.dry_run:
            raise UsageError("--watch cannot be combined with --dry-run or --check")
        # No save can mend these, so they should not wait for one.
        targets.load(options).index_files(options)
        quiet_period, ready, command, poll = map(given.get, WATCH_OPTIONS)
        if command is not None and (not isinstance(command, str) or "\0" in command):
            raise UsageError(f"--exec: expected a shell command as one string, not {command!r}")
        return cls(
            here / as_path(source, "the source"),
            here / as_path(output, "the output folder"),
            # A trainer may truncate the source at any time, which would kill a reader with a mapping.
            options._replace(incremental=True, no_mmap=True),
            DEFAULT_QUIET_PERIOD if quiet_period is None else _seconds(quiet_period),
            None if ready is None else here / as_path(ready, "--ready"),
            command,
            exec_folder,
            flag("--poll", poll or False),
        )


def _seconds(value: object) -> float:
    try:
        seconds = float(str(value).removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UsageError(f"--quiet-period: {value!r} is not a number of seconds, such as 0.3")
    return seconds
