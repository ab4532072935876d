"""`compact`: copy the live extents to a new data file, laid out as by a clean build. Needs no source."""

import os
import time
from contextlib import suppress
from pathlib import Path

from streampack.commands.build import release
from streampack.commands.reports import Compaction
from streampack.core.errors import OutputError, UsageError, os_errors_as
from streampack.core.options import Options
from streampack.engine.checking import StoredPack
from streampack.engine.planning import clean_order, copy_extents
from streampack.engine.resume import Checkpoints
from streampack.engine.workers import Progress, Workers
from streampack.formats import targets
from streampack.pack import manifest as manifests
from streampack.pack.commit import Changes, Transaction
from streampack.pack.datafile import DamagedDataError, DataWriter
from streampack.pack.folder import as_path, locked
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.ownership import survey
from streampack.pack.stamps import Stamps, distrust


def compact(output: str | os.PathLike[str], *, progress: Progress | None = None) -> Compaction:
    """Drop the dead bytes of an output folder. Each live tensor's checksum is verified on the way."""
    started = time.perf_counter()
    manifest_path = manifests.find(as_path(output, "the output folder"))
    folder = manifest_path.parent
    with os_errors_as(OutputError, f"cannot write to {folder}"), locked(folder, write=True):
        old = StoredPack.open(folder, manifests.load(manifest_path))
        options = Options.parse(manifests.options_of(old.manifest))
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
        if stamps_hold:
            with suppress(OSError):
                stamps = stamps._replace(data_file=manifest.data_file)
                stamps.with_outputs(folder, manifests.file_names(manifest)).save(folder, stamps.memos(folder))
    return Compaction(
        tensors=len(manifest.tensors),
        bytes_freed=max(0, old.file.size - manifest.commits[-1].end),
        data_file=manifest.data_file,
        files_written=list(changes.written),
        files_removed=changes.removed,
        notes=changes.notes(dry_run=False),
        seconds=time.perf_counter() - started,
    )


def _rewrite(
    folder: Path, old: StoredPack, options: Options, stamps: Stamps, progress: Progress | None
) -> tuple[Manifest, Changes]:
    target = targets.load(options)
    owned = survey(folder, options.tag, target.index_files(options), stamps)
    live = clean_order(old.manifest)
    (first, *later) = old.manifest.commits
    is_compact = not later and first.end == old.file.size and live == list(old.manifest.extents)

    with Workers(options, progress) as workers, Journal(folder, old.identity, dry_run=False) as journal:
        data = DataWriter(folder, old.manifest if is_compact else None, options.align, journal)
        with Transaction(owned, data, journal) as transaction:
            if not is_compact:
                copy_extents(old, live, data, Checkpoints(workers, journal))
            elif faults := old.faults(workers):
                raise DamagedDataError(f"{faults[0]}; build again to mend it")
            data.seal()
            manifest = _moved(old.manifest, data)
            manifest.data_file = data.final_name(options.tag, old.manifest)
            changes = transaction.plan(manifest, target.emit(manifest, options.tag))
            transaction.stage()
            transaction.commit()
    return manifest, changes


def _moved(old: Manifest, data: DataWriter) -> Manifest:
    manifest = Manifest()
    manifest.CopyFrom(old)
    del manifest.commits[:], manifest.extents[:], manifest.files[:], manifest.obsolete[:]
    manifest.commits.extend(data.commits)
    manifest.extents.extend(data.extents)
    places = {extent.key: index for index, extent in enumerate(data.extents)}
    for tensor in manifest.tensors:
        tensor.extent = places[old.extents[tensor.extent].key]
    return manifest
