"""--exec: the user's command, after a commit."""

import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from threading import Event

from streampack.commands.reports import BuildReport
from streampack.commands.watching.settings import Settings
from streampack.core.blobs import Stamp
from streampack.core.errors import StreampackError, os_errors_as
from streampack.core.interrupts import uninterrupted
from streampack.pack.folder import CACHE_FOLDER
from streampack.pack.single_files import output_of

_GRACE = 0.4  # seconds
_STOP_CHECK = 0.1
_STDERR = 2


class Hook:
    def __init__(self, settings: Settings, stop: Event) -> None:
        self._settings = settings
        self._stop = stop
        self._announced: Stamp | None = None
        # This file remains if watching stops while the command runs, so the next watch runs it again.
        self._pending = settings.folder / CACHE_FOLDER / "exec-pending"

    def run_if_due(self, report: BuildReport) -> None:
        if not self._settings.exec:
            return
        announced, self._announced = self._announced, Stamp.at(self._settings.manifest)
        # Another process may have made the commit.
        if not (report.stale or self._pending.exists() or announced not in (None, self._announced)):
            return
        with suppress(OSError):
            self._pending.touch()
        status = self._run(self._settings.exec, report.data_file)
        if status is not None:
            with suppress(OSError):
                self._pending.unlink()
        if status:
            how = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
            raise StreampackError(f"the --exec command {how}")

    def _run(self, command: str, data_file: str) -> int | None:
        """Returns the command's exit status, or None if watching was stopped first."""
        settings = self._settings
        output = output_of(settings.folder)
        # Paths go in the environment, so that the shell never parses them.
        environment = os.environ | {
            "STREAMPACK_SOURCE": str(settings.source),
            "STREAMPACK_OUTPUT": str(output),
            "STREAMPACK_MANIFEST": str(settings.manifest),
            "STREAMPACK_DATA_FILE": str((output if output == settings.folder else output.parent) / data_file),
        }
        with ExitStack() as cleanup:
            with os_errors_as(StreampackError, "cannot run the --exec command"), uninterrupted():
                process = subprocess.Popen(
                    command,
                    shell=True,
                    cwd=settings.exec_folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=_STDERR,  # our stdout is only for results
                    process_group=0,  # so that it can be stopped with its children
                )
                cleanup.callback(_end, process)
            while not self._stop.is_set():
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(_STOP_CHECK)
        return None


def _end(process: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.returncode is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE)
