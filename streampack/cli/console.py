"""Results go to stdout; progress and messages go to stderr."""

import copy
import io
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streampack.cli.progress import ProgressBar
from streampack.core.errors import OutputError, printable, shortened

_LONGEST_MESSAGE = 22 * 80


class Console:
    def __init__(self, *, as_json: bool, quiet: bool) -> None:
        self._as_json = as_json
        # Then only errors are printed, and the JSON that was asked for.
        self.quiet = quiet
        self._bar = ProgressBar()
        self._model = ""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def for_model(self, name: str) -> "Console":
        """One whose messages and JSON name this model of the config file, unless the name is empty."""
        console = copy.copy(self)
        console._model = name
        return console

    def progress(self, done: int, due: int) -> None:
        if not self.quiet:
            self._bar(done, due)

    def result(
        self,
        result: object,
        lines: Iterable[str],
        *,
        is_error: bool = False,
        known_notes: Collection[str] = (),
    ) -> None:
        self._bar.clear()
        for note in getattr(result, "notes", ()):
            if note not in known_notes or note.startswith("warning"):
                self.say(note)
        if self.quiet and not (self._as_json or is_error):
            return
        if self._model:
            result = {"model": self._model, **vars(result)}
        with _printing():
            for line in [json.dumps(result, default=vars)] if self._as_json else lines:
                print(printable(line))

    def copy(self, path: Path) -> None:
        with _printing(), path.open("rb") as file:
            while piece := file.read(1 << 20):
                sys.stdout.buffer.write(piece)

    def say(self, message: str) -> None:
        if not self.quiet:
            self._print(self._named(message))

    def error(self, error: Exception) -> None:
        self._print(f"error: {self._named(str(error))}")
        # Among several results, a program could not tell otherwise which one is missing, and why.
        if self._model and self._as_json:
            with suppress(OutputError), _printing():
                print(json.dumps({"model": self._model, "error": str(error)}))

    def _named(self, message: str) -> str:
        return f"{self._model}: {message}" if self._model else message

    def _print(self, message: str) -> None:
        self._bar.clear()
        # A log that is full or closed must not end the work.
        with suppress(OSError):
            print(f"streampack: {shortened(printable(message), _LONGEST_MESSAGE)}", file=sys.stderr)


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
