"""`build`: source files -> Model -> passes -> stream -> pack -> target files."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from streampack import __file__ as package_file
from streampack import __version__
from streampack.commands.reports import BuildReport
from streampack.core.blobs import Stamp, StampsByPath
from streampack.core.errors import OutputError, os_errors_as
from streampack.core.options import Options, keyed_hash
from streampack.formats.huggingface.locate import entry_files
from streampack.formats.targets import override_files, template_files
from streampack.pack.folder import MANIFEST_SUFFIX, as_path, locked
from streampack.pack.stamps import Stamps

DEFAULT_OUTPUT = "streampack-out"


class Request(NamedTuple):
    source: Path
    folder: Path
    options: Options
    progress: Callable[[int, int], None] | None = None
    # Told the source's files before any weight is read. It may raise to stop the build.
    admit: Callable[[StampsByPath], None] = lambda files: None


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
    paths = as_path(source, "the source"), as_path(output, "the output folder")
    return run(Request(*paths, Options.parse(options), progress))


def run(request: Request) -> BuildReport:
    started = time.perf_counter()
    folder, options = request.folder, request.options
    entries = entry_files(request.source)
    fresh = Stamps(setup=setup_of(options), entries=[str(path.absolute()) for path in entries])

    with os_errors_as(OutputError, f"cannot write to {folder}"), locked(folder, write=not options.dry_run):
        stamps = Stamps.load(folder)
        is_valid = stamps.setup == fresh.setup and stamps.output_unchanged(
            folder, options.tag + MANIFEST_SUFFIX
        )
        if not (options.incremental and is_valid):
            stamps = stamps.names_only()
        # No stamp vouches for these two files.
        if not (options.name_map or options.report) and stamps.nothing_changed(
            folder, fresh.entries, options.tag
        ):
            report = _up_to_date(request, stamps)
        else:
            # Everything above runs without numpy, protobuf or Jinja2.
            from streampack.commands.rebuild import rebuild

            report = rebuild(request, entries, stamps, fresh)
    report.seconds = time.perf_counter() - started
    return report


def setup_of(options: Options) -> dict[str, Any]:
    """Everything besides the source that decides the output."""
    overrides = {path.name: list(Stamp.at(path) or ()) for path in override_files(options)}
    return {
        "release": release(),
        "options": options.for_output(),
        "overrides": overrides if options.templates else None,
        "ranges": options.ranges and list(Stamp.at(Path(options.ranges)) or ()),
        # One more hashed name, which says no more about the key than those in the output.
        "key": options.obfuscate and keyed_hash(options.obfuscate, ""),
    }


def release() -> list[Any]:
    """A reinstall changes the package's stamp."""
    return [__version__, *(list(Stamp.at(path) or ()) for path in (Path(package_file), *template_files()))]


def _up_to_date(request: Request, stamps: Stamps) -> BuildReport:
    request.admit({Path(path): Stamp(*stamp) for path, stamp in stamps.sources.items() if stamp})
    return BuildReport(
        tensors=stamps.tensors,
        converted=0,
        reused=stamps.tensors,
        bytes_read=0,
        bytes_resumed=0,
        bytes_appended=0,
        data_file=stamps.data_file,
        files_written=[],
        files_removed=[],
        seconds=0,
        dry_run=request.options.dry_run,
        stale=False,
        difference=None,
        reasons=[],
        skipped={},
        missing_chunks=stamps.missing_chunks,
        statistics=None,
        notes=[],
    )
