"""`compact`: copy the live extents to a new data file, laid out as by a clean build. Needs no source."""

import os
import time
from contextlib import suppress
from pathlib import Path

from streampack.commands.build import release
from streampack.commands.reports import Compaction
from streampack.commands.storing import Storing, into_containers, into_data_file
from streampack.core.errors import OutputError, UsageError, os_errors_as
from streampack.core.option_table import parse_options
from streampack.core.options import Options
from streampack.engine.appending import clean_order
from streampack.engine.checking import StoredPack
from streampack.engine.planning import stored_items
from streampack.engine.resume import Checkpoints
from streampack.engine.reuse import check_containers
from streampack.engine.workers import Progress, Workers
from streampack.formats.writing import ContainerWriter, writer_for
from streampack.pack import git_files
from streampack.pack import manifest as manifests
from streampack.pack.commit import Changes
from streampack.pack.container_commit import finish_renames
from streampack.pack.datafile import DamagedDataError
from streampack.pack.folder import as_path, locked
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.ownership import Ownership, survey
from streampack.pack.stamps import Stamps, distrust


def compact(output: str | os.PathLike[str], *, progress: Progress | None = None) -> Compaction:
    """Drop the dead bytes of an output folder. Each live tensor's checksum is verified on the way."""
    started = time.perf_counter()
    manifest_path = manifests.find(as_path(output, "the output folder"))
    folder = manifest_path.parent
    with os_errors_as(OutputError, f"cannot write to {folder}"), locked(folder, write=True):
        finish_renames(manifest_path)
        old = StoredPack.open(folder, manifests.load(manifest_path))
        options = parse_options(manifests.options_of(old.manifest))
        if manifest_path.stem != options.tag:
            raise UsageError(f"{manifest_path} was renamed; its tag is {options.tag!r}")
        stamps = Stamps.load(folder)
        stamps_hold = (stamps.setup or {}).get("release") == release() and stamps.output_unchanged(
            folder, manifest_path.name
        )
        try:
            manifest, changes = _rewrite(folder, old, options, stamps if stamps_hold else Stamps(), progress)
        except DamagedDataError:
            distrust(folder)
            raise
        notes = changes.notes(dry_run=False) + git_files.update(folder, manifest)
        if stamps_hold:
            with suppress(OSError):
                stamps = stamps._replace(data_file=manifest.data_file)
                stamps.with_outputs(folder, manifests.file_names(manifest)).save(folder, stamps.memos(folder))
    data_size = manifest.commits[-1].end if manifests.has_data_file(manifest) else 0
    return Compaction(
        tensors=len(manifest.tensors),
        bytes_freed=max(0, old.size - data_size) if manifests.has_data_file(old.manifest) else 0,
        data_file=manifest.data_file,
        files_written=list(changes.written),
        files_removed=changes.removed,
        notes=notes,
        seconds=time.perf_counter() - started,
    )


def _rewrite(
    folder: Path, old: StoredPack, options: Options, stamps: Stamps, progress: Progress | None
) -> tuple[Manifest, Changes]:
    writer = writer_for(options)
    owned = survey(folder, options.tag, writer.files_in(folder), stamps)
    items = stored_items(old)
    heading = Manifest()
    heading.CopyFrom(old.manifest)
    for field in ("commits", "extents", "tensors", "files", "obsolete"):
        heading.ClearField(field)

    def add_tensors(manifest: Manifest) -> None:
        manifest.tensors.extend(old.manifest.tensors)
        for row, item in zip(manifest.tensors, items, strict=True):
            row.extent = item.extent

    with Workers(options, progress) as workers, Journal(folder, old.identity, dry_run=False) as journal:
        assets = _stored_assets(folder, old.manifest, owned)
        storing = Storing(
            heading,
            items,
            str,
            add_tensors,
            options,
            owned,
            old,
            journal,
            Checkpoints(workers, journal),
            assets,
        )
        if isinstance(writer, ContainerWriter):
            _check_containers(old, owned, workers)
            writing = into_containers(storing, writer)
        else:
            keys = [extent.key for extent in old.manifest.extents]
            is_one_commit = [commit.end for commit in old.manifest.commits] == [old.size]
            is_compact = is_one_commit and keys == clean_order(items)
            # Otherwise each extent is checked as it is copied.
            if is_compact and (faults := old.faults(workers)):
                raise DamagedDataError(f"{faults[0]}; build again to mend it")
            writing = into_data_file(storing, writer, appends=is_compact)
        with writing as (manifest, transaction, _):
            transaction.stage()
            transaction.commit()
    return manifest, transaction.changes


def _stored_assets(folder: Path, manifest: Manifest, owned: Ownership) -> dict[str, bytes]:
    """Only the source has another copy of them."""
    names = [file.name for file in manifest.files if file.is_asset]
    for name in names:
        if not owned.is_as_recorded(name):
            raise DamagedDataError(f"{folder / name} is missing or was edited; build again")
    return {name: (folder / name).read_bytes() for name in names}


def _check_containers(old: StoredPack, owned: Ownership, workers: Workers) -> None:
    """They are the only copy of their tensors, unless the folder still has a data file."""
    if not manifests.has_data_file(old.manifest):
        owned.checksums.clear()
        if damaged := old.files.keys() - check_containers(owned, owned.recorded, workers).keys():
            raise DamagedDataError(f"{old.files[min(damaged)].path} is damaged; build again to mend it")
