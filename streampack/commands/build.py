"""`build`: source files -> Model -> passes -> stream -> pack -> target files."""

import os
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from streampack import __file__ as package_file
from streampack import __version__
from streampack.commands.reports import BuildReport
from streampack.errors import OutputError, os_errors_as
from streampack.model.files import Stamp
from streampack.options import Options
from streampack.pack.folder import MANIFEST_SUFFIX, as_path, locked
from streampack.pack.stamps import Stamps
from streampack.sources.locate import entry_files

DEFAULT_OUTPUT = "streampack-out"


def build(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] = DEFAULT_OUTPUT,
    *,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> BuildReport:
    """Convert `source` into the folder `output`.

    The keywords are the command line's options, with underscores: `dtype="f16"`, `incremental=True`,
    `rule=["head.*=keep"]`. `progress` is called with the bytes done and the bytes due.
    """
    started = time.perf_counter()
    settings = Options.parse(options)
    folder = as_path(output, "the output folder")
    entries = entry_files(as_path(source, "the source"))
    fresh = Stamps(setup=_setup(settings), entries=[str(path.absolute()) for path in entries])

    with os_errors_as(OutputError, f"cannot write to {folder}"), locked(folder, write=not settings.dry_run):
        stamps = Stamps.load(folder)
        is_valid = stamps.setup == fresh.setup and stamps.output_unchanged(
            folder, settings.tag + MANIFEST_SUFFIX
        )
        if not (settings.incremental and is_valid):
            # The names alone still say which files are ours.
            stamps = Stamps(outputs={name: [] for name in stamps.outputs})
        elif stamps.nothing_changed(folder, fresh.entries, settings.tag):
            return BuildReport(
                tensors=stamps.tensors,
                converted=0,
                reused=stamps.tensors,
                bytes_read=0,
                bytes_appended=0,
                data_file=stamps.data_file,
                files_written=[],
                files_removed=[],
                seconds=time.perf_counter() - started,
                dry_run=settings.dry_run,
                stale=False,
                reasons=[],
                notes=[],
            )
        # Everything above runs without numpy, protobuf or Jinja2.
        from streampack.commands.rebuild import rebuild

        return rebuild(entries, folder, settings, stamps, fresh, progress, started)


def _setup(options: Options) -> dict[str, Any]:
    """Everything besides the source that decides the output. A reinstall changes the package's stamp."""
    templates = Path(import_module("streampack.templates").__path__[0])
    installed = [Path(package_file), *sorted(templates.glob("*/*.j2"))]
    return {
        "version": __version__,
        "installed": [list(Stamp.at(path) or ()) for path in installed],
        "options": options.for_output(),
    }
