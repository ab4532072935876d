"""Running a command, and choosing the exit code."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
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
    settings = config.merged(flags, config_path)
    console.quiet = bool(settings.get("quiet"))
    if settings.pop("watch"):
        return _watch(console, flags, config_path)
    if ready := settings.pop("ready", None):
        console.say(f"building without waiting for {ready}: only --watch does")
    report = streampack.build(progress=console.progress, **settings)
    console.result(report, summaries.of_build(report, settings["output"]))
    return FINDING if settings.get("check") and report.stale else OK


def _watch(console: Console, flags: dict[str, Any], config_path: Path | None) -> int:
    from threading import Event

    from streampack.commands.watching.loop import Listener, Watcher
    from streampack.commands.watching.settings import Settings
    from streampack.pack.single_files import output_of

    here = Path.cwd()
    config_path = config_path and here / config_path
    # Like its paths, a command in the config file starts from that file's folder.
    exec_folder = config_path.parent if config_path and flags["exec"] is None else here

    def load() -> Settings:
        settings = config.merged(flags | {"watch": True}, config_path)
        del settings["watch"]
        console.quiet = bool(settings.get("quiet"))
        return Settings.parse(settings.pop("source"), settings.pop("output"), settings, here, exec_folder)

    def shown(path: Path) -> str:
        return str(path.relative_to(here) if path.is_relative_to(here) else path)

    def built(report: streampack.BuildReport) -> None:
        console.result(report, summaries.of_build(report, shown(output_of(watcher.settings.folder))))

    watcher = Watcher(
        load, config_path, Listener(built, console.error, console.say, console.progress), Event()
    )
    console.say(f"watching {shown(watcher.settings.source)}; Ctrl-C stops")
    for _ in watcher.run():
        pass
    return OK


def _inspect(console: Console, path: str, **reading: Any) -> int:
    inspection = streampack.inspect(path, **reading)
    console.result(inspection, summaries.of_inspection(inspection))
    return OK


def _verify(console: Console, output: str, source: str | None, **files: Any) -> int:
    result = streampack.verify(output, source, progress=console.progress, **files)
    console.result(result, summaries.of_verification(result, output), is_error=not result.ok)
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
