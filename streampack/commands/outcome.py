"""What a build tells its user once the folder is written: notes, side files, and the result."""

from pathlib import Path
from typing import NamedTuple

from streampack import native
from streampack.commands import side_files
from streampack.commands.comparison import compare_builds
from streampack.commands.describe import Description, missing_chunks
from streampack.commands.explain import explain
from streampack.commands.reporting.statistics import statistics_of
from streampack.commands.reports import BuildReport, Statistics
from streampack.commands.request import Request
from streampack.core import registry
from streampack.core.dtypes import F16
from streampack.core.errors import name_some
from streampack.core.options import Options, keyed_hash
from streampack.engine.items import Item
from streampack.formats.sources import is_named_like_a_model
from streampack.pack.commit import Changes
from streampack.pack.folder import listing
from streampack.pack.manifest import has_data_file, options_of
from streampack.pack.manifest_pb2 import Manifest

_LARGE_BUILD = 256 << 20  # bytes read


class Finished(NamedTuple):
    description: Description
    items: list[Item]
    manifest: Manifest
    changes: Changes
    previous: Manifest | None
    reused: Manifest | None  # the previous one, if this build went on from it


def report_of(
    request: Request, build: Finished, bytes_read: int, bytes_resumed: int, bytes_appended: int
) -> BuildReport:
    description, items, manifest, changes, previous, reused = build
    options, notes = request.options, description.model.notes
    if manifest.obfuscated and previous and not previous.obfuscated:
        notes += _stale_objects(request.folder)
    if not previous and is_named_like_a_model(request.folder.name):
        notes.append(
            f"{request.folder} is a folder, although it is named like a file; --target chooses what it holds"
        )
    if _newly_narrows_storage_only(build, options):
        notes.append("--dtype f16 narrows storage only; --compute f16 also does the arithmetic in f16")
    if (
        previous
        and has_data_file(previous)
        and not has_data_file(manifest)
        and options_of(previous)["target"] == options.target
    ):
        notes.append(f"--target {options.target} no longer keeps a data file, so this folder's is dropped")
    notes += changes.notes(dry_run=options.dry_run)
    if options.name_map and description.obfuscator and not options.dry_run:
        side_files.write_name_map(Path(options.name_map), description.obfuscator.originals)
    converted = sum(item.converted for item in items)
    if converted and bytes_read >= _LARGE_BUILD and (why := native.why_inactive()):
        notes.append(f"this build could be faster: {why}")
    return BuildReport(
        tensors=len(items),
        converted=converted,
        reused=len(items) - converted,
        bytes_read=bytes_read,
        bytes_resumed=bytes_resumed,
        bytes_appended=bytes_appended,
        data_file=manifest.data_file,
        files_written=list(changes.written),
        files_removed=changes.removed,
        seconds=0,
        dry_run=options.dry_run,
        stale=bool(changes.written),
        difference=compare_builds(reused, manifest) if reused and changes.written else None,
        reasons=explain(items, description, reused, changes, options) if options.explain else [],
        skipped=description.model.skipped,
        missing_chunks=missing_chunks(description.model),
        statistics=_write_report(Path(options.report), request, build) if options.report else None,
        notes=notes,
    )


def _stale_objects(folder: Path) -> list[str]:
    compiled = [name for name in listing(folder) if name.endswith((".o", ".a"))]
    return [f"{name_some(compiled)} still hold the original names; compile again"] if compiled else []


def _newly_narrows_storage_only(build: Finished, options: Options) -> bool:
    """Not said again by each rebuild."""
    if (
        options.dtype != "f16"
        or options.compute
        or Options.compute not in registry.target(options.target).writing_options
        or not build.manifest.graph
    ):
        return False
    before = options_of(build.reused) if build.reused else {}
    was_said = before.get("dtype") == "f16" and not before.get("compute")
    return not was_said and any(item.tensor.dtype == F16 != item.tensor.source.dtype for item in build.items)


def _write_report(path: Path, request: Request, build: Finished) -> Statistics:
    from streampack.commands.reporting.page import render

    users = build.description.model.users
    if key := request.options.obfuscate:
        users = {name: [keyed_hash(key, node) for node in nodes] for name, nodes in users.items()}
    statistics = statistics_of(build.manifest, build.items, users)
    if request.options.dry_run:
        build.description.model.notes.append(
            f"a dry run writes no {path}; --json prints the report's figures"
        )
    else:
        name = request.source.absolute().name if isinstance(request.source, Path) else "a mapping"
        side_files.REPORT.write(path, render(statistics, name, request.options))
    return statistics
