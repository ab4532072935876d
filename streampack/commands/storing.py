"""Putting a build's tensors into its folder: into the data file, or into the target's containers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from streampack.core.options import Options
from streampack.engine.appending import append
from streampack.engine.checking import StoredPack
from streampack.engine.filling import Filler, identities
from streampack.engine.items import Item
from streampack.engine.planning import measure_the_rest
from streampack.engine.rendering import render_files
from streampack.engine.resume import Checkpoints
from streampack.engine.reuse import check_containers
from streampack.formats.writing import ContainerWriter, DataFileWriter
from streampack.pack.commit import Transaction
from streampack.pack.container_commit import ContainerTransaction
from streampack.pack.containers import Contents
from streampack.pack.datafile import DataWriter
from streampack.pack.datafile_commit import DataFileTransaction
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.ownership import Ownership


class Storing(NamedTuple):
    """What is to be stored, and what that takes."""

    heading: Manifest  # the fields that do not depend on the tensors' values or places
    items: Mapping[str, Item]  # by the names that they are stored under
    # Adds the rows of the tensors to the manifest, once the items have their keys and extents.
    add_tensors: Callable[[Manifest], None]
    options: Options
    owned: Ownership
    old: StoredPack | None
    journal: Journal
    workers: Checkpoints


class Stored(NamedTuple):
    manifest: Manifest
    transaction: Transaction  # It is planned, and is yet to be staged and committed.
    bytes_written: int


@contextmanager
def into_data_file(storing: Storing, writer: DataFileWriter, *, appends: bool) -> Iterator[Stored]:
    """Unless it `appends` to the old data file, it starts a new one."""
    heading, by_name, add_tensors, options, owned, old, journal, workers = storing
    items, measure = list(by_name.values()), bool(options.report)
    data = DataWriter(owned.folder, old.manifest if old and appends else None, options.align, journal)
    with DataFileTransaction(owned, data, journal) as transaction:
        append(items, data, old, workers, measure=measure)
        if measure:
            measure_the_rest(items, data.extents, workers.plain)
        data.seal()
        manifest = data.manifest
        manifest.MergeFrom(heading)
        manifest.data_file = data.final_name(options.tag, owned.previous)
        add_tensors(manifest)
        check_containers(owned, owned.recorded, workers.plain)
        transaction.plan(manifest, writer.emit(manifest), partial(render_files, workers.plain, data.path))
        yield Stored(manifest, transaction, data.appended)


@contextmanager
def into_containers(storing: Storing, writer: ContainerWriter) -> Iterator[Stored]:
    manifest, by_name, add_tensors, options, owned, old, journal, workers = storing
    items, measure = list(by_name.values()), bool(options.report)
    tensors = {name: item.tensor for name, item in by_name.items()}
    containers = writer.plan(
        Contents(
            tensors,
            manifest.metadata,
            manifest.graph,
            manifest.source_graph_checksum,
            partial(identities, items, workers),
        )
    )
    planned = {container.name for container in containers}
    for name in writer.file_names():
        owned.refuse_foreign_tree(name, planned)
        if name not in planned:  # A reader could prefer it to the files of this build.
            owned.refuse_foreign(name)
    filler = Filler(manifest, containers, by_name, owned, old)
    journal.write_to(dict.fromkeys(filler.temporaries().values(), 0))
    with ContainerTransaction(owned, journal) as transaction:
        filler.fill(journal, workers, measure=measure)
        if measure:
            measure_the_rest(items, manifest.extents, workers.plain)
        add_tensors(manifest)
        changed = set(filler.changed(workers))
        # Only an intact container is known to be ours, and may be removed.
        check_containers(owned, owned.recorded.keys() - planned, workers.plain)
        transaction.plan(manifest, containers, changed)
        yield Stored(manifest, transaction, sum(file.size for file in manifest.files if file.name in changed))
