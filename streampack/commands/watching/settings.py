"""What to watch, and how."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from streampack.commands.request import parse_output
from streampack.commands.watching.options import WATCH_OPTIONS
from streampack.core.errors import UsageError
from streampack.core.option import is_url
from streampack.core.option_table import parse_options
from streampack.core.options import Options
from streampack.formats.writing import writer_for
from streampack.pack.folder import MANIFEST_SUFFIX, as_path, as_source
from streampack.storage.remote.urls import Url


class Settings(NamedTuple):
    source: Path
    folder: Path
    options: Options
    quiet_period: float
    ready: Path | None
    exec: str | None
    exec_folder: Path
    poll: bool
    poll_interval: float

    @property
    def manifest(self) -> Path:
        return self.folder / (self.options.tag + MANIFEST_SUFFIX)

    @property
    def inputs(self) -> list[Path]:
        """The paths as they were given. New checkpoints appear in or near them."""
        return [
            self.source,
            *(Path(text) for text in (*self.options.average, *self.options.lora) if not is_url(text)),
        ]

    @classmethod
    def parse(cls, source: Any, output: Any, given: Mapping[str, Any], here: Path, exec_folder: Path) -> Self:
        """Paths are joined to `here`, since a trainer may delete and recreate the working directory."""
        as_path(output, "the output folder")
        folder, given = parse_output(os.path.join(here, output), given)
        options = parse_options(given, [option.name for option in WATCH_OPTIONS])
        paths = (option for option in options.declared if option.is_path and options[option])
        options = options.replace(
            **{option.name: option.relative_to(here, options[option]) for option in paths}
        )
        if options.dry_run:
            raise UsageError("--watch cannot be combined with --dry-run or --check")
        # The writer checks its options. No later save can mend bad ones, so they fail now.
        writer_for(options)
        quiet_period, ready, command, poll_interval, poll = (
            option.default if (value := given.get(option.name)) is None else option.parse(option.flag, value)
            for option in WATCH_OPTIONS
        )
        return cls(
            path if isinstance(path := as_source(source, "the source"), Url) else here / path,
            folder,
            # A trainer may truncate the source at any time, which would kill a reader with a mapping.
            options.replace(incremental=True, no_mmap=True),
            quiet_period,
            None if ready is None else here / ready,
            command,
            exec_folder,
            poll,
            poll_interval,
        )
