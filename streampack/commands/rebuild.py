"""A build that has something to look at, step by step."""

import json
from functools import partial
from pathlib import Path

from streampack.commands import assets, side_files
from streampack.commands.describe import Description, describe, missing_chunks, source_checksum
from streampack.commands.inputs import Inputs
from streampack.commands.outcome import Finished, report_of
from streampack.commands.reports import BuildReport
from streampack.commands.request import Request
from streampack.commands.storing import Storing, into_containers, into_data_file
from streampack.core.blobs import Stamp
from streampack.core.errors import OutputError, SourceError, StreampackError
from streampack.engine.items import DIGESTS_TOPIC, Item, remember
from streampack.engine.planning import identify
from streampack.engine.reducing import UnfitValuesError
from streampack.engine.resume import Checkpoints
from streampack.engine.reuse import intact_pack, reason_to_compact
from streampack.engine.source_checks import check_sources
from streampack.engine.workers import Workers
from streampack.formats.sources import Source, locate
from streampack.formats.writing import ContainerWriter, DataFileWriter, Writer, writer_for
from streampack.pack import git_files
from streampack.pack.container_commit import finish_renames
from streampack.pack.datafile import DamagedDataError
from streampack.pack.folder import MANIFEST_SUFFIX
from streampack.pack.journal import Journal
from streampack.pack.manifest import file_names
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.ownership import Ownership, survey
from streampack.pack.stamps import Stamps
from streampack.storage.sources import SourceFiles
from streampack.weights.screening import Screen


def rebuild(request: Request, inputs: Inputs, stamps: Stamps, new_stamps: Stamps) -> BuildReport:
    try:
        return _rebuild_with_retry(request, inputs, stamps, new_stamps)
    except DamagedDataError:
        # The stamps vouched for bytes that have decayed. Without them, the build finds that first.
        return _rebuild_with_retry(request, inputs, stamps.names_only(), new_stamps)


def _rebuild_with_retry(request: Request, inputs: Inputs, stamps: Stamps, new_stamps: Stamps) -> BuildReport:
    """Finding out beforehand whether int8 can span each tensor takes a read of all, and it nearly always can.

    So the first attempt finds out as it quantizes. If one does not fit, the second checks before it chooses.
    """

    def attempt(*, checks_int8_first: bool) -> BuildReport:
        files = SourceFiles(stamps.memos(request.folder))
        with files.holding(source.path for source in inputs.all if source.series):
            return _rebuild(request, inputs, files, stamps, new_stamps, checks_int8_first)

    try:
        return attempt(checks_int8_first=False)
    except UnfitValuesError:
        return attempt(checks_int8_first=True)


def _rebuild(
    request: Request,
    inputs: Inputs,
    files: SourceFiles,
    stamps: Stamps,
    new_stamps: Stamps,
    checks_int8_first: bool,
) -> BuildReport:
    folder, options = request.folder, request.options
    writer = writer_for(options)
    templates = writer.templates() if isinstance(writer, DataFileWriter) else {}
    side_files.check_places(options, folder)
    if not options.dry_run:
        finish_renames(folder / (options.tag + MANIFEST_SUFFIX))
    # `owned` knows which files in the folder are ours to replace, and has the previous manifest.
    owned = survey(folder, options.tag, writer.files_in(folder), stamps)

    # Read the source's headers, and describe each tensor as a tree of recipes.
    # A reused tensor is not quantized again, and an earlier release stored int8 without checking its range.
    checks_int8_first |= bool(options.incremental and owned.previous and not stamps.all_fit_int8)
    screen = Screen(files, options, None if options.dry_run else folder, checks_int8_first)
    try:
        description = describe(inputs, writer, screen, owned.previous.graph if owned.previous else b"")
    except StreampackError:
        request.admit(inputs, files.sought)  # A save in progress may be the cause.
        raise
    request.admit(inputs, files.sought)
    _refuse_early(owned, writer, inputs.source, files)
    notes = description.model.notes
    placed = assets.place(description.model, writer, owned)
    notes += placed.notes

    with _workers(request, files) as workers:
        if files.checks:
            # A translation may have folded any tensor into the graph or into another.
            used = {leaf for tensor in description.model.tensors.values() for leaf in tensor.leaves}
            check_sources(files, None if description.is_translated else used, workers)
        old = intact_pack(owned, stamps, workers, notes) if options.incremental else None
        build = [
            new_stamps.setup,
            new_stamps.entries,
            {str(path): stamp for path, stamp in files.sought.items()},
            old and old.identity,
        ]
        with Journal(folder, build, dry_run=options.dry_run) as journal:
            # Tell the stored tensors from the new ones.
            checkpoints = Checkpoints(workers, journal, files.is_trusted)
            items = identify(
                description.model.tensors, files.memo, old.manifest.extents if old else (), checkpoints
            )

            # Compute and write the new ones, and then publish the build.
            storing = Storing(
                heading=_heading(description, inputs, writer, templates),
                items=items,
                stored_name=description.stored_name,
                add_tensors=partial(_add_tensors, description, items),
                options=options,
                owned=owned,
                old=old,
                journal=journal,
                checkpoints=checkpoints,
                assets=placed.to_write,
            )
            compaction = None
            if isinstance(writer, ContainerWriter):
                writing = into_containers(storing, writer)
            else:
                compaction = old and reason_to_compact(old, items, options, journal, writer.MAX_DATA_BYTES)
                writer.memo = files.shared_memo
                writing = into_data_file(storing, writer, appends=not compaction)
            with writing as (manifest, transaction, bytes_written):
                if not options.dry_run:
                    transaction.stage()
                _check_source(inputs, files, description, items)
                if not options.dry_run:
                    transaction.commit()

    changes = transaction.changes
    if compaction:
        changes.written[manifest.data_file] = f"new data file: {compaction}"
    if not options.dry_run:
        has_unchecked = not stamps.all_fit_int8 and _has_dead_int8(manifest)
        new_stamps = new_stamps._replace(
            # Deleting a file of the user's that stands in for an asset calls for a build.
            sources={
                str(path.absolute()): list(stamp) for path in placed.users_own if (stamp := Stamp.at(path))
            },
            missing_chunks=missing_chunks(description.model),
            all_fit_int8=not screen.found_unfit_for_int8 and not has_unchecked,
        )
        remember(items, files.memo)
        notes += git_files.update(folder, manifest, is_first_build=not owned.previous)
        _save_stamps(new_stamps, folder, manifest, files, notes)
    finished = Finished(description, items, manifest, changes, owned.previous, old.manifest if old else None)
    return report_of(request, finished, workers.bytes_read, checkpoints.bytes_resumed, bytes_written)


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


def _refuse_early(owned: Ownership, writer: Writer, source: Source, files: SourceFiles) -> None:
    """Before the long part, as far as the names are known."""
    fixed_names = [owned.manifest_name, *writer.files_in(owned.folder)]
    owned.refuse_sources(fixed_names, files.identities())
    # With the manifest lost, a file of ours may only be known by the content that we would give it.
    if owned.previous or not (owned.names or isinstance(writer, ContainerWriter)):
        for name in fixed_names:
            owned.refuse_foreign(name)
    output = Stamp.at(owned.folder)
    places = (Stamp.at(path) for path in (source.path, source.series) if path and source.arrays is None)
    if (
        writer.STANDS_ALONE
        and output
        and any(place and place.identity == output.identity for place in places)
    ):
        raise OutputError(
            f"the copy would become part of the source {owned.folder}; choose another output folder"
        )


def _check_source(inputs: Inputs, files: SourceFiles, description: Description, items: list[Item]) -> None:
    files.check_unchanged()
    for source in (inputs.source, *(source for source, _ in inputs.others)):
        if source.arrays is None and not source.series and locate(source.path).entries != source.entries:
            raise SourceError(
                f"{source.path}: its files changed while it was being read; try again once it is saved"
            )
    for item in items if (recorded := description.model.fingerprints) else ():
        for leaf, known in zip(item.tensor.leaves, item.known, strict=True):
            if recorded.get(leaf, known.fingerprint) != known.fingerprint:
                raise SourceError(
                    f"{leaf.file.path}: tensor {item.label!r} is damaged; build that folder again"
                )


def _heading(description: Description, inputs: Inputs, writer: Writer, templates: dict[str, str]) -> Manifest:
    return Manifest(
        options=json.dumps(writer.options.for_output() | inputs.record(writer.options)),
        obfuscated=description.obfuscator is not None,
        graph=description.lowered_graph,
        metadata=description.model.metadata
        if writer.STANDS_ALONE and not description.lowered_graph
        else None,
        source_graph_checksum=description.source_graph_digest if description.lowered_graph else None,
        templates=templates,
    )


def _add_tensors(description: Description, items: list[Item], manifest: Manifest) -> None:
    fingerprints = {item.name: item.fingerprint for item in items if not item.is_auxiliary}
    manifest.source_checksum = source_checksum(description.source_graph_digest, fingerprints)
    rows = {item.name: row for row, item in enumerate(items) if item.is_auxiliary}
    add, stored_name = manifest.tensors.add, description.stored_name
    for item in items:
        row = add(name=stored_name(item.name), extent=item.extent, fingerprint=item.fingerprint)
        if (axis := item.tensor.scale_axis) is not None:
            row.scales, row.scale_axis = rows[item.tensor.scales_name(item.name)], axis


def _save_stamps(
    stamps: Stamps, folder: Path, manifest: Manifest, files: SourceFiles, notes: list[str]
) -> None:
    stamps = stamps._replace(
        sources={**files.stamps(), **stamps.sources},
        tensors=len(manifest.tensors),
        data_file=manifest.data_file,
    )
    memos = files.memos()
    if manifest.obfuscated:
        # The other topics hold headers, and so names.
        memos = {
            path: (stamp, {DIGESTS_TOPIC: memo.get(DIGESTS_TOPIC, "{}")})
            for path, (stamp, memo) in memos.items()
        }
    try:
        stamps.with_outputs(folder, file_names(manifest)).save(folder, memos)
    except OSError as error:
        notes.append(f"cannot save the stamps ({error.strerror}); the next build will read the source again")
