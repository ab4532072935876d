"""Results go to stdout; progress and messages go to stderr."""

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streampack.cli.progress import ProgressBar
from streampack.errors import OutputError, printable


class Console:
    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self.progress = ProgressBar()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def result(self, result: object, lines: Iterable[str]) -> None:
        self.progress.clear()
        for note in getattr(result, "notes", ()):
            self.say(note)
        with _printing():
            for line in [json.dumps(result, default=vars)] if self._as_json else lines:
                print(printable(line))

    def copy(self, path: Path) -> None:
        with _printing(), path.open("rb") as file:
            while piece := file.read(1 << 20):
                sys.stdout.buffer.write(piece)

    def say(self, message: str) -> None:
        self.progress.clear()
        # A log that is full or closed must not end the work.
        with suppress(OSError):
            print(f"streampack: {printable(message)}", file=sys.stderr)

    def error(self, error: Exception) -> None:
        self.say(f"error: {error}")


@contextmanager
def _printing() -> Iterator[None]:
    if sys.stdout is None:
        raise OutputError("cannot print the result: the standard output is closed")
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        # Without this, Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise OutputError(f"cannot print the result: {error.strerror}") from error
