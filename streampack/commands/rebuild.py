"""A build that has something to look at, step by step."""

import json
from pathlib import Path

from streampack.commands import side_files
from streampack.commands.build import Request
from streampack.commands.describe import Description, describe, missing_chunks, source_checksum
from streampack.commands.outcome import Finished, conclude
from streampack.commands.reports import BuildReport
from streampack.core.errors import OutputError, SourceError, StreampackError
from streampack.core.options import Options
from streampack.core.tensors import SCALE_SUFFIX
from streampack.engine.items import TOPIC, Item, remember
from streampack.engine.planning import identify, store
from streampack.engine.reducing import UnfitValuesError
from streampack.engine.resume import Checkpoints
from streampack.engine.reuse import intact_pack, reason_to_compact
from streampack.engine.workers import Workers
from streampack.formats import targets
from streampack.formats.c.overrides import read_overrides
from streampack.formats.huggingface.locate import entry_files
from streampack.pack.commit import Transaction
from streampack.pack.datafile import DamagedDataError, DataWriter
from streampack.pack.journal import Journal
from streampack.pack.manifest import file_names
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.ownership import Ownership, survey
from streampack.pack.stamps import Stamps
from streampack.storage.sources import SourceFiles
from streampack.weights.screening import Screen


def rebuild(request: Request, entries: list[Path], stamps: Stamps, new_stamps: Stamps) -> BuildReport:
    try:
        return _rebuild_any_range(request, entries, stamps, new_stamps)
    except DamagedDataError:
        # The stamps vouched for bytes that have decayed. Without them, the build finds that first.
        return _rebuild_any_range(request, entries, stamps.names_only(), new_stamps)


def _rebuild_any_range(
    request: Request, entries: list[Path], stamps: Stamps, new_stamps: Stamps
) -> BuildReport:
    """Few models have a tensor that is too wide for int8, so only those pay for finding all of them first."""
    try:
        return _rebuild(request, entries, stamps, new_stamps, expects_wide=False)
    except UnfitValuesError:
        return _rebuild(request, entries, stamps, new_stamps, expects_wide=True)


def _rebuild(
    request: Request, entries: list[Path], stamps: Stamps, new_stamps: Stamps, *, expects_wide: bool
) -> BuildReport:
    folder, options = request.folder, request.options
    target = targets.load(options)
    index_files = target.index_files(options)
    overrides = read_overrides(options)
    side_files.check_places(options, folder)
    owned = survey(folder, options.tag, index_files, stamps)
    files = SourceFiles(stamps.memos(folder))
    # The engine does not look at a tensor that it reuses, and an earlier release may have ruined one.
    expects_wide |= bool(options.incremental and owned.previous and not stamps.all_fit_int8)
    screen = Screen(files, options, None if options.dry_run else folder, expects_wide)
    try:
        description = describe(request.source, entries, files, options, screen)
    except StreampackError:
        request.admit(files.sought)  # a save in progress may be the cause
        raise
    request.admit(files.sought)
    _refuse_early(owned, index_files, files)
    if target.COPIES_WEIGHTS and folder.exists() and request.source.samefile(folder):
        raise OutputError(f"the copy would become part of the source {folder}; choose another output folder")
    tensors, notes = description.model.tensors, description.model.notes

    with _workers(request, files) as workers:
        old = intact_pack(owned, stamps, workers, notes) if options.incremental else None
        inputs = [
            new_stamps.setup,
            {str(path): stamp for path, stamp in files.sought.items()},
            old and old.identity,
        ]
        with Journal(folder, inputs, dry_run=options.dry_run) as journal:
            checkpoints = Checkpoints(workers, journal, files.is_trusted)
            items = identify(tensors, files.memo, old.manifest.extents if old else (), checkpoints)
            compaction = reason_to_compact(old, items, options, journal) if old else None
            data = DataWriter(
                folder, old.manifest if old and not compaction else None, options.align, journal
            )

            with Transaction(owned, data, journal) as transaction:
                store(items, data, old, checkpoints, measure=bool(options.report))
                remember(items, files.memo)
                data.seal()
                manifest = _manifest(description, items, data, owned, options)
                manifest.templates.update(overrides)
                changes = transaction.plan(manifest, target.emit(manifest, options.tag), workers.count_copied)
                if not options.dry_run:
                    transaction.stage()
                _check_unchanged(request.source, entries, files)
                if not options.dry_run:
                    transaction.commit()

    if compaction:
        changes.written[manifest.data_file] = f"new data file: {compaction}"
    if not options.dry_run:
        has_unchecked = not stamps.all_fit_int8 and _has_dead_int8(manifest)
        new_stamps = new_stamps._replace(
            missing_chunks=missing_chunks(description.model),
            all_fit_int8=not screen.found_wide and not has_unchecked,
        )
        _save_stamps(new_stamps, folder, manifest, files, notes)
    finished = Finished(description, items, manifest, changes, owned.previous, old.manifest if old else None)
    return conclude(request, finished, workers.bytes_read, checkpoints.bytes_resumed, data.appended)


def _has_dead_int8(manifest: Manifest) -> bool:
    """A later build can bring such an extent back to life."""
    live = {tensor.extent for tensor in manifest.tensors}
    return any(extent.dtype == "int8" and index not in live for index, extent in enumerate(manifest.extents))


def _workers(request: Request, files: SourceFiles) -> Workers:
    options, cluster = request.options, None
    folder = None if options.dry_run else request.folder
    if options.scheduler:
        from streampack.engine.cluster.client import Cluster

        cluster = Cluster(options, files.opened(), folder)
    return Workers(options, request.progress, folder, cluster)


def _refuse_early(owned: Ownership, index_files: list[str], files: SourceFiles) -> None:
    """Before the long part, as far as the names are known."""
    fixed_names = [owned.manifest_name, *index_files]
    owned.refuse_sources(fixed_names, files.identities())
    # With the manifest lost, a file of ours may only be known by the content that we would give it.
    for name in fixed_names if owned.previous or not owned.names else ():
        owned.refuse_foreign(name)
    for name in fixed_names:
        owned.refuse_foreign_tree(name)


def _check_unchanged(source: Path, entries: list[Path], files: SourceFiles) -> None:
    files.check_unchanged()
    if entry_files(source) != entries:
        raise SourceError(f"{source}: its files changed while it was being read; try again once it is saved")


def _manifest(
    description: Description, items: list[Item], data: DataWriter, owned: Ownership, options: Options
) -> Manifest:
    heading = Manifest(
        options=json.dumps(options.for_output()),
        data_file=data.final_name(options.tag, owned.previous),
        obfuscated=description.obfuscator is not None,
        graph=description.lowered_graph,
        metadata=description.model.metadata
        if targets.load(options).COPIES_WEIGHTS and not description.lowered_graph
        else None,
        source_checksum=source_checksum(
            description.source_graph_digest,
            {item.name: item.fingerprint for item in items if not item.is_auxiliary},
        ),
        source_graph_checksum=description.source_graph_digest if description.lowered_graph else None,
    )
    manifest = data.manifest
    manifest.MergeFrom(heading)
    rows = {item.name: row for row, item in enumerate(items) if item.is_auxiliary}
    add, stored_name = manifest.tensors.add, description.stored_name
    for item in items:
        row = add(name=stored_name(item.name), extent=item.extent, fingerprint=item.fingerprint)
        if (axis := item.tensor.scale_axis) is not None:
            row.scales, row.scale_axis = rows[item.name + SCALE_SUFFIX], axis
    return manifest


def _save_stamps(
    stamps: Stamps, folder: Path, manifest: Manifest, files: SourceFiles, notes: list[str]
) -> None:
    stamps = stamps._replace(
        sources=files.stamps(), tensors=len(manifest.tensors), data_file=manifest.data_file
    )
    memos = files.memos()
    if manifest.obfuscated:
        # The other topics hold headers, and so names.
        memos = {path: (stamp, {TOPIC: memo.get(TOPIC, "{}")}) for path, (stamp, memo) in memos.items()}
    try:
        stamps.with_outputs(folder, file_names(manifest)).save(folder, memos)
    except OSError as error:
        notes.append(f"cannot save the stamps ({error.strerror}); the next build will read the source again")
