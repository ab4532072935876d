"""The options that only watch mode has."""

import math
from typing import Any

from streampack.core.errors import UsageError
from streampack.core.option import Option, boolean, path_text


def _seconds(option: str, value: object) -> float:
    try:
        seconds = float(str(value).removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UsageError(f"{option}: {value!r} is not a number of seconds, such as 0.3")
    return seconds


def _command(option: str, value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise UsageError(f"{option}: expected a shell command as one string, not {value!r}")
    return value


WATCH_OPTIONS: tuple[Option[Any], ...] = (
    Option("quiet_period", 0.3, _seconds, "how long the source must rest first (default: 0.3)", "SECONDS"),
    Option("ready", None, path_text, "wait for this marker, which the trainer writes last", "FILE"),
    Option("exec", None, _command, "a shell command to run after each commit", "COMMAND"),
    Option("poll_interval", 60.0, _seconds, "between two looks at a URL (default: 60)", "SECONDS"),
    Option("poll", False, boolean, "for network file systems, which send no events"),
)
