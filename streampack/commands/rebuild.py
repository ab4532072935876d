"""A build that has something to look at, step by step."""

import json
import time
from pathlib import Path

from streampack import targets
from streampack.commands.describe import Description, describe
from streampack.commands.explain import explain
from streampack.commands.reports import BuildReport
from streampack.errors import name_some
from streampack.model.files import Stamp
from streampack.options import Options
from streampack.pack.commit import Transaction
from streampack.pack.datafile import DataWriter
from streampack.pack.manifest_pb2 import Manifest, Tensor
from streampack.pack.ownership import Ownership, survey
from streampack.pack.stamps import Stamps
from streampack.sources.files import SourceFiles
from streampack.stream.planning import Item, identify, store
from streampack.stream.reuse import intact_pack, reason_to_compact
from streampack.stream.workers import Progress, Workers


def rebuild(
    entries: list[Path],
    folder: Path,
    options: Options,
    stamps: Stamps,
    new_stamps: Stamps,
    progress: Progress | None,
    started: float,
) -> BuildReport:
    target = targets.load(options.target)
    index_files = target.index_files(options)
    owned = survey(folder, options.tag, index_files, stamps.outputs)
    files = SourceFiles(stamps.memos(folder))
    description = describe(entries, files, options)
    _refuse_early(owned, index_files, files)
    notes = description.model.notes

    with Workers(options, progress) as workers:
        old = intact_pack(owned, stamps, workers, notes) if options.incremental else None
        items = identify(description.model.tensors, files.memo, old.manifest.extents if old else (), workers)
        compaction = reason_to_compact(old, items, options) if old else None
        base = old.manifest if old and not compaction else None
        data = DataWriter(folder, base, options.align, dry_run=options.dry_run)

        with Transaction(owned, data) as transaction:
            with data.syncing():
                store(items, data, old, workers)
                data.seal()
                manifest = _manifest(description, items, data, owned, options)
                changes = transaction.plan(manifest, target.emit(manifest, options.tag))
            if not options.dry_run:
                transaction.stage()
            files.check_unchanged()
            if not options.dry_run:
                transaction.commit()

    if compaction:
        changes.written[manifest.data_file] = f"new data file: {compaction}"
    if changes.restored:
        verb = "would restore" if options.dry_run else "restored"
        notes.append(f"{verb} {name_some(changes.restored)}: missing, edited or out of date")
    if not options.dry_run:
        _save_stamps(new_stamps, owned, manifest, files, notes)
    converted = sum(item.converted for item in items)
    return BuildReport(
        tensors=len(items),
        converted=converted,
        reused=len(items) - converted,
        bytes_read=workers.bytes_read,
        bytes_appended=data.appended,
        data_file=manifest.data_file,
        files_written=list(changes.written),
        files_removed=changes.removed,
        seconds=time.perf_counter() - started,
        dry_run=options.dry_run,
        stale=bool(changes.written),
        reasons=explain(items, old.manifest if old else None, changes, options) if options.explain else [],
        notes=notes,
    )


def _refuse_early(owned: Ownership, index_files: list[str], files: SourceFiles) -> None:
    """Before the long part, as far as the names are known."""
    fixed_names = [owned.manifest_name, *index_files]
    owned.refuse_sources(fixed_names, files.identities())
    # With the manifest lost, a file of ours may only be known by the content that we would give it.
    if owned.previous or not owned.names:
        for name in fixed_names:
            owned.refuse_foreign(name)


def _manifest(
    description: Description, items: list[Item], data: DataWriter, owned: Ownership, options: Options
) -> Manifest:
    return Manifest(
        options=json.dumps(options.for_output()),
        data_file=data.final_name(options.tag, owned.previous),
        commits=data.commits,
        extents=data.extents,
        tensors=[Tensor(name=item.name, extent=item.extent, fingerprint=item.fingerprint) for item in items],
        graph=description.lowered_graph,
        source_checksum=description.source_checksum({item.name: item.fingerprint for item in items}),
    )


def _save_stamps(
    stamps: Stamps, owned: Ownership, manifest: Manifest, files: SourceFiles, notes: list[str]
) -> None:
    names = [owned.manifest_name, manifest.data_file, *(file.name for file in manifest.files)]
    stamps = stamps._replace(
        sources=files.stamps(),
        outputs={name: list(Stamp.at(owned.folder / name) or ()) for name in names},
        tensors=len(manifest.tensors),
        data_file=manifest.data_file,
    )
    try:
        stamps.save(owned.folder, files.memos())
    except OSError as error:
        notes.append(f"cannot save the stamps ({error.strerror}); the next build will read the source again")
