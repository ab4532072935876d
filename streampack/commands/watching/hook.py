"""--exec: the user's command, after a commit."""

import os
import signal
import subprocess
from contextlib import ExitStack, suppress

from streampack.commands.watching.settings import Settings
from streampack.errors import StreampackError, os_errors_as
from streampack.interrupts import uninterrupted
from streampack.pack.folder import MANIFEST_SUFFIX

_GRACE = 0.4  # seconds
_STDERR = 2


def run_hook(command: str, settings: Settings, data_file: str) -> None:
    """Paths go in the environment, so that the shell never parses them."""
    folder = settings.folder.absolute()
    environment = os.environ | {
        "STREAMPACK_SOURCE": str(settings.source.absolute()),
        "STREAMPACK_OUTPUT": str(folder),
        "STREAMPACK_MANIFEST": str(folder / (settings.options.tag + MANIFEST_SUFFIX)),
        "STREAMPACK_DATA_FILE": str(folder / data_file),
    }
    with ExitStack() as cleanup:
        with os_errors_as(StreampackError, "cannot run the --exec command"), uninterrupted():
            # Our stdout is for results. In a group of its own, the command can be stopped with its children.
            process = subprocess.Popen(
                command,
                shell=True,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                process_group=0,
            )
            cleanup.callback(_stop, process)
        status = process.wait()
    if status:
        how = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
        raise StreampackError(f"the --exec command {how}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.returncode is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE)
