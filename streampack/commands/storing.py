"""Putting a build's tensors into its folder: into the data file, or into the target's containers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from streampack.core.blobs import Stamp
from streampack.core.options import Options
from streampack.engine.appending import append
from streampack.engine.checking import StoredPack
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
from streampack.pack.single_files import placed
from streampack.pack.stamps import unstamped_outputs


class Storing(NamedTuple):
    """What is to be stored, and what that takes."""

    heading: Manifest  # the fields that do not depend on the tensors' values or places
    items: list[Item]
    stored_name: Callable[[str], str]  # It differs from the item's name under --obfuscate.
    # Adds the rows of the tensors to the manifest, once the items have their keys and extents.
    add_tensors: Callable[[Manifest], None]
    options: Options
    owned: Ownership
    old: StoredPack | None  # the previous build, if its bytes may be reused
    journal: Journal
    checkpoints: Checkpoints
    assets: Mapping[str, bytes]


class Stored(NamedTuple):
    manifest: Manifest
    transaction: Transaction  # It is planned, and is yet to be staged and committed.
    bytes_written: int


@contextmanager
def into_data_file(storing: Storing, writer: DataFileWriter, *, appends: bool) -> Iterator[Stored]:
    """Unless it `appends` to the old data file, it starts a new one."""
    options, owned, old, workers = storing.options, storing.owned, storing.old, storing.checkpoints.workers
    items, measure = storing.items, bool(options.report)
    data = DataWriter(owned.folder, old.manifest if old and appends else None, options.align, storing.journal)
    with DataFileTransaction(owned, data, storing.journal) as transaction:
        append(items, data, old, storing.checkpoints, measure=measure)
        if measure:
            measure_the_rest(items, data.extents, workers)
        data.seal()
        manifest = data.manifest
        manifest.MergeFrom(storing.heading)
        manifest.data_file = data.final_name(options.tag, owned.previous)
        storing.add_tensors(manifest)
        # After a change of target, only an intact container is known to be ours, and may be removed.
        check_containers(owned, owned.recorded, workers)
        transaction.plan(manifest, writer.emit(manifest), partial(render_files, workers, data.path))
        yield Stored(manifest, transaction, data.appended)


@contextmanager
def into_containers(storing: Storing, writer: ContainerWriter) -> Iterator[Stored]:
    from streampack.engine.filling import Filler, identities

    owned, journal, checkpoints = storing.owned, storing.journal, storing.checkpoints
    items, measure = storing.items, bool(storing.options.report)
    manifest = storing.heading  # It is completed in place.
    by_name = {storing.stored_name(item.name): item for item in items}
    contents = Contents(
        tensors={name: item.tensor for name, item in by_name.items()},
        metadata=manifest.metadata,
        graph=manifest.graph,
        source_graph_checksum=manifest.source_graph_checksum,
        identities=partial(identities, items, checkpoints),
        assets=storing.assets,
    )
    containers = [
        container._replace(name=placed(owned.folder, writer.tag, container.name))
        for container in writer.plan(contents)
    ]
    planned = {container.name for container in containers}
    for name in writer.files_in(owned.folder):
        owned.refuse_foreign_tree(name, planned)
        if name not in planned:  # A reader could prefer it to the files of this build.
            owned.refuse_foreign(name)
    filler = Filler(manifest, containers, by_name, owned, storing.old)
    for file in manifest.files:
        # Only a file with the planned bytes can turn out to be ours, so any other is refused before the work.
        if (found := Stamp.at(owned.folder / file.name)) and found.size != file.size:
            owned.refuse_foreign(file.name)
    journal.write_to(dict.fromkeys(filler.temporaries().values(), 0))
    with ContainerTransaction(owned, journal) as transaction:
        filler.fill(journal, checkpoints, measure=measure)
        if measure:
            measure_the_rest(items, manifest.extents, checkpoints.workers)
        storing.add_tensors(manifest)
        changed = set(filler.changed(checkpoints))
        # An old container that was edited is only replaced with a note, and is never removed.
        doubtful = unstamped_outputs(owned.folder, owned.manifest_name, changed & owned.recorded.keys())
        check_containers(owned, doubtful | (owned.recorded.keys() - planned), checkpoints.workers)
        edited = {name for name in doubtful if not owned.is_as_recorded(name)}
        transaction.plan(manifest, containers, changed, edited)
        numbers = {number for number, file in enumerate(manifest.files) if file.name in changed}
        yield Stored(
            manifest, transaction, sum(extent.length for extent in manifest.extents if extent.file in numbers)
        )
