"""--watch: a watcher for each model, which follows the models that the config file gains and loses."""

from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

from streampack.cli import config, summaries
from streampack.cli.console import Console
from streampack.commands.reports import BuildReport
from streampack.commands.watching.loop import Listener, Watcher, take_turns
from streampack.commands.watching.settings import Settings
from streampack.core.blobs import Stamp
from streampack.core.errors import StreampackError, UsageError
from streampack.pack.single_files import output_of


class Watchers:
    def __init__(self, console: Console, flags: dict[str, Any], config_path: Path | None) -> None:
        self._console, self._flags = console, flags | {"watch": True}
        self._here = Path.cwd()
        self._config = config_path and self._here / config_path
        self._stop = Event()
        self._by_model: dict[str, Watcher] = {}
        self._stamp: Stamp | None = None

    def run(self) -> bool:
        """Returns False at once if no model can be watched."""
        self._stamp = Stamp.at(self._config) if self._config else None
        if not (started := self._start(config.builds(self._flags, self._config))):
            return False
        self._by_model = started
        for _ in take_turns(self._current, self._stop):
            pass
        return True

    def _current(self) -> list[Watcher]:
        if self._config and (stamp := Stamp.at(self._config)) != self._stamp:
            self._stamp = stamp
            # While the file is unusable the watchers stay. They say what is wrong once it is at rest.
            with suppress(UsageError):
                self._by_model = self._start(config.builds(self._flags, self._config)) or self._by_model
        return list(self._by_model.values())

    def _start(self, builds: config.Builds) -> dict[str, Watcher]:
        """Those that run already go on."""
        watchers = {}
        for name in builds:
            console = self._console.for_model(name)
            try:
                watchers[name] = self._by_model.get(name) or self._watcher(name, console)
            except StreampackError as error:
                console.error(error)
        return watchers

    def _watcher(self, name: str, console: Console) -> Watcher:
        here = self._here
        # Like its paths, a command in the config file starts from that file's folder.
        exec_folder = self._config.parent if self._config and self._flags["exec"] is None else here

        def load() -> Settings:
            if (settings := config.builds(self._flags, self._config).get(name)) is None:
                raise UsageError(f"{self._config} no longer has this model")
            del settings["watch"]
            console.quiet = bool(settings.get("quiet"))
            return Settings.parse(settings.pop("source"), settings.pop("output"), settings, here, exec_folder)

        def shown(path: Path) -> str:
            return str(path.relative_to(here) if path.is_relative_to(here) else path)

        def built(report: BuildReport) -> None:
            lines = summaries.of_build(report, shown(output_of(watcher.settings.folder)))
            console.result(report, lines, known_notes=last_notes)
            last_notes[:] = report.notes

        last_notes: list[str] = []
        listener = Listener(built, console.error, console.say, console.progress)
        watcher = Watcher(load, self._config, listener, self._stop)
        console.say(f"watching {', '.join(map(shown, watcher.settings.inputs))}; Ctrl-C stops")
        return watcher
