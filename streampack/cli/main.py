"""Running a command, printing its result, and choosing the exit code."""

import io
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import streampack
from streampack.cli import summaries
from streampack.cli.arguments import parser
from streampack.cli.progress import progress_bar
from streampack.cli.signals import exit_on_bus_error

OK, FINDING, FAILED, INTERRUPTED = 0, 1, 2, 130


class _Outcome(NamedTuple):
    result: Any
    lines: Iterable[str]
    exit_code: int = OK


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(parser().parse_args(argv))
    command, as_json = _COMMANDS[arguments.pop("command")], arguments.pop("json")
    _prepare_process()
    try:
        outcome = command(**arguments)
        _print([json.dumps(outcome.result, default=vars)] if as_json else outcome.lines)
    except streampack.StreampackError as error:
        _say(f"error: {error}")
        return FAILED
    except KeyboardInterrupt:
        _say("interrupted")
        return INTERRUPTED
    return outcome.exit_code


def _prepare_process() -> None:
    # We never multiply matrices, and OpenBLAS's idle threads slow numpy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    exit_on_bus_error()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _print(lines: Iterable[str]) -> None:
    try:
        for line in lines:
            print(summaries.printable(line))
        sys.stdout.flush()
    except OSError as error:
        # Without this, Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise streampack.OutputError(f"cannot print the result: {error.strerror}") from error


def _say(message: str) -> None:
    print(f"streampack: {summaries.printable(message)}", file=sys.stderr)


def _build(source: str, output: str, **options: Any) -> _Outcome:
    with progress_bar() as progress:
        report = streampack.build(source, output, progress=progress, **options)
    for note in report.notes:
        _say(note)
    return _Outcome(
        report, summaries.of_build(report, output), FINDING if options["check"] and report.stale else OK
    )


def _inspect(path: str) -> _Outcome:
    inspection = streampack.inspect(path)
    return _Outcome(inspection, summaries.of_inspection(inspection))


def _verify(output: str, source: str | None) -> _Outcome:
    with progress_bar() as progress:
        result = streampack.verify(output, source, progress=progress)
    return _Outcome(result, summaries.of_verification(result, output), OK if result.ok else FINDING)


_COMMANDS: dict[str, Callable[..., _Outcome]] = {"build": _build, "inspect": _inspect, "verify": _verify}
