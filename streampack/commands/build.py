"""`build`: finding out whether anything has changed. If so, rebuild.py takes over."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from streampack import __file__ as package_file
from streampack import __version__
from streampack.commands.inputs import Inputs
from streampack.commands.reports import BuildReport
from streampack.commands.request import Request, parse_output
from streampack.core import registry
from streampack.core.blobs import Stamp
from streampack.core.errors import OutputError, SourceError, UsageError, os_errors_as
from streampack.core.option_table import parse_options
from streampack.core.options import Options, keyed_hash
from streampack.pack.folder import MANIFEST_SUFFIX, as_source, locked
from streampack.pack.single_files import ABOVE
from streampack.pack.stamps import Stamps
from streampack.storage.remote.urls import Url, path_of

DEFAULT_OUTPUT = "streampack-out"


def build(
    source: str | os.PathLike[str] | Mapping[str, Any],
    output: str | os.PathLike[str] = DEFAULT_OUTPUT,
    *,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> BuildReport:
    """Convert `source` into `output`, which is a folder unless its name is that of a target's one file.

    `source` is a path, or a mapping of names to numpy arrays or torch tensors, such as a `state_dict()`.
    The keywords are the command line's options, with underscores: `dtype="f16"`, `incremental=True`,
    `rule=["head.*=keep"]`. `progress` is called with the bytes done and the bytes due.
    """
    given = source if isinstance(source, Mapping) else as_source(source, "the source")
    folder, options = parse_output(output, options)
    return run(Request(given, folder, parse_options(options), progress))


def run(request: Request) -> BuildReport:
    """A trainer may delete a checkpoint before all its files are open. Then the build takes the next one."""
    inputs = request.find_inputs()
    while True:
        try:
            return _run(request, inputs)
        except SourceError:
            if not any(source.series for source in inputs.all):
                raise
            tried, inputs = inputs, request.find_inputs()
            if inputs.identity() == tried.identity():
                raise


def _run(request: Request, inputs: Inputs) -> BuildReport:
    started = time.perf_counter()
    folder, options = request.folder, request.options
    if options.scheduler and any(
        source.arrays is not None or isinstance(source.path, Url) for source in inputs.all
    ):
        raise UsageError("--scheduler needs files that its workers share, and not a URL or a mapping")
    new_stamps = Stamps(setup=setup_of(options), entries=inputs.identity())

    with os_errors_as(OutputError, f"cannot write to {folder}"), locked(folder, write=not options.dry_run):
        if depfile_path := None if options.dry_run else options.depfile:
            from streampack.commands import depfile

            depfile.check_place(depfile_path)
        stamps = Stamps.load(folder)
        is_valid = stamps.setup == new_stamps.setup and stamps.output_unchanged(
            folder, options.tag + MANIFEST_SUFFIX
        )
        if not (options.incremental and is_valid):
            stamps = stamps.names_only()
        # The name map and the report lie outside the folder, and no stamp shows that they are current.
        if not (options.name_map or options.report) and stamps.nothing_changed(
            folder, new_stamps.entries, options.tag
        ):
            report = _up_to_date(request, inputs, stamps)
        else:
            # Everything above runs without numpy, protobuf or Jinja2.
            from streampack.commands.rebuild import rebuild

            report = rebuild(request, inputs, stamps, new_stamps)
        if depfile_path:
            depfile.write(depfile_path, inputs, options, folder)
    report.data_file = report.data_file.removeprefix(ABOVE)
    for names in (report.files_written, report.files_removed):
        names[:] = [name.removeprefix(ABOVE) for name in names]
    report.seconds = time.perf_counter() - started
    return report


def setup_of(options: Options) -> dict[str, Any]:
    """Everything besides the inputs that decides the output."""
    files = registry.target(options.target).setup_files(options)
    return {
        "release": release(),
        "options": options.for_output(),
        "files": [[path.name, *(Stamp.at(path) or ())] for path in files],
        # This shows a change of the obfuscation key, and says no more about it than the output's names do.
        "key": options.obfuscate and keyed_hash(options.obfuscate, ""),
    }


def release() -> list[Any]:
    """A reinstall changes the package's stamp."""
    return [__version__, list(Stamp.at(package_file) or ())]


def _up_to_date(request: Request, inputs: Inputs, stamps: Stamps) -> BuildReport:
    request.admit(inputs, {path_of(path): Stamp(*stamp) for path, stamp in stamps.sources.items() if stamp})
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
