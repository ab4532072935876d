"""Running a command, and choosing the exit code."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import streampack
from streampack.cli import config, summaries
from streampack.cli.arguments import parse
from streampack.cli.compatibility import COMPATIBILITY_COMMANDS
from streampack.cli.console import Console
from streampack.cli.signals import exit_on_bus_error

OK, FINDING, FAILED, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    console = Console(as_json=False, quiet=False)
    try:
        if words and words[0] in COMPATIBILITY_COMMANDS:
            _prepare_process()
            import_module(f"streampack.cli.compatibility.{words[0].replace('-', '_')}").run(
                console, words[1:]
            )
            return OK
        arguments = parse(words)
        name = arguments.pop("command")
        # For a build it is an option like the others, which the config file can set too.
        quiet = arguments["quiet"] if name == "build" else arguments.pop("quiet")
        console = Console(as_json=arguments.pop("json"), quiet=bool(quiet))
        _prepare_process()
        return _COMMANDS[name](console, **arguments)
    except streampack.StreampackError as error:
        console.error(error)
        return FAILED
    except KeyboardInterrupt:
        console.say("interrupted")
        return INTERRUPTED


def _prepare_process() -> None:
    # We never multiply matrices, and OpenBLAS's idle threads slow numpy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A model's description lives to the end, so looking for garbage in it only takes time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    exit_on_bus_error()


def _build(console: Console, **flags: Any) -> int:
    config_path = config.config_path(flags)
    builds = config.builds(flags, config_path)
    console.quiet = all(settings.get("quiet") for settings in builds.values())
    if any(settings["watch"] for settings in builds.values()):
        from streampack.cli.watching import Watchers

        return OK if Watchers(console, flags, config_path).run() else FAILED
    return max(_build_one(console.for_model(name), settings) for name, settings in builds.items())


def _build_one(console: Console, settings: dict[str, Any]) -> int:
    """A failure ends only this model's build."""
    console.quiet = bool(settings.get("quiet"))
    del settings["watch"]
    if ready := settings.pop("ready", None):
        console.say(f"building without waiting for {ready}: only --watch does")
    try:
        report = streampack.build(progress=console.progress, **settings)
    except streampack.StreampackError as error:
        console.error(error)
        return FAILED
    console.result(report, summaries.of_build(report, settings["output"]))
    return FINDING if settings.get("check") and report.stale else OK


def _inspect(console: Console, path: str, **reading: Any) -> int:
    inspection = streampack.inspect(path, **reading)
    console.result(inspection, summaries.of_inspection(inspection))
    return OK


def _verify(console: Console, output: str, source: str | None, **files: Any) -> int:
    result = streampack.verify(output, source, progress=console.progress, **files)
    lines = summaries.of_verification(result, output, has_source=source is not None)
    console.result(result, lines, is_error=not result.ok)
    return OK if result.ok else FINDING


def _diff(console: Console, before: str, after: str, **reading: Any) -> int:
    difference = streampack.diff(before, after, progress=console.progress, **reading)
    console.result(difference, summaries.of_difference(difference))
    return OK if difference.equal else FINDING


def _compact(console: Console, output: str) -> int:
    result = streampack.compact(output, progress=console.progress)
    console.result(result, summaries.of_compaction(result, output))
    return OK


def _delta(console: Console, old: str, new: str, output: str) -> int:
    result = streampack.delta(old, new, output, progress=console.progress)
    console.result(result, summaries.of_delta(result, output))
    return OK


def _apply(console: Console, file: str, output: str) -> int:
    result = streampack.apply(file, output, progress=console.progress)
    console.result(result, summaries.of_update(result, output))
    return OK


_COMMANDS: dict[str, Callable[..., int]] = {
    "build": _build,
    "inspect": _inspect,
    "verify": _verify,
    "diff": _diff,
    "compact": _compact,
    "delta": _delta,
    "apply": _apply,
}
