"""`apply`: turn an output into the build that a delta was made for. Needs no source."""

import os
import time
from pathlib import Path

from streampack.commands.build import release
from streampack.commands.regenerating import regenerate
from streampack.commands.reports import Update
from streampack.core.errors import DeltaError, OutputError, UsageError, os_errors_as
from streampack.core.option_table import parse_options
from streampack.engine.workers import Progress, Workers
from streampack.pack import git_files
from streampack.pack import manifest as manifests
from streampack.pack.folder import as_path, locked
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.ownership import survey
from streampack.pack.single_files import ABOVE, output_of
from streampack.pack.stamps import Stamps
from streampack.updates import deltafile
from streampack.updates.builds import Build
from streampack.updates.decoding import Decoder, read_manifest, read_roles
from streampack.updates.installing import Installer, settle
from streampack.updates.steps import Runner


def apply(
    file: str | os.PathLike[str], folder: str | os.PathLike[str], *, progress: Progress | None = None
) -> Update:
    """Apply a delta to a copy of its old build. If that is the new build already, only check it."""
    started = time.perf_counter()
    with deltafile.reading(as_path(file, "the delta")) as reader:
        manifest_path = manifests.find(as_path(folder, "the output folder"))
        place = manifest_path.parent
        with (
            os_errors_as(OutputError, f"cannot update {output_of(place)}"),
            locked(place, write=True),
            Workers(parse_options({}), progress) as workers,
        ):
            update = _apply(reader, manifest_path, workers)
    update.seconds = time.perf_counter() - started
    return update


def _apply(reader: deltafile.Reader, manifest_path: Path, workers: Workers) -> Update:
    folder = manifest_path.parent
    found = Build(folder, manifests.load(manifest_path))
    if found.identity not in (reader.old, reader.new):
        raise DeltaError(
            f"{output_of(folder)} is neither the build that {reader.path} starts from nor the one that it "
            "gives; apply the deltas in their order, or make one from this build"
        )
    if manifest_path.stem != found.tag:
        raise UsageError(f"{manifest_path} was renamed; its tag is {found.tag!r}")
    settle(found, manifest_path)
    found.check_weights(workers)

    roles, new, decoder = read_roles(reader), Manifest(), None
    if found.identity == reader.new:
        new.CopyFrom(found.manifest)
        del new.obsolete[:]
    else:
        new = read_manifest(reader, found, runner := Runner(workers))
        decoder = Decoder(reader, found, new, runner)
    if len(roles) != len(new.files) * manifests.has_data_file(new):
        raise deltafile.MalformedError("it lists other files than its manifest does")
    owned = survey(folder, found.tag, (), Stamps())
    changes, written = Installer(found, new, roles, owned, workers, regenerate, decoder).run(reader.new)

    notes = changes.notes(dry_run=False) + git_files.update(folder, new)
    _save_stamps(folder, new, notes)
    return Update(
        changed=bool(changes.written or changes.removed),
        tensors=len(new.tensors),
        bytes_written=written,
        data_file=new.data_file.removeprefix(ABOVE),
        files_written=[name.removeprefix(ABOVE) for name in changes.written],
        files_removed=[name.removeprefix(ABOVE) for name in changes.removed],
        notes=notes,
        seconds=0,
    )


def _save_stamps(folder: Path, manifest: Manifest, notes: list[str]) -> None:
    """They spare readers the hashing. They know no source, so a build in this folder does not trust them."""
    names, known = manifests.file_names(manifest), Stamps.load(folder)
    if all(known.output_unchanged(folder, name) for name in names):
        return
    stamps = Stamps(setup={"release": release()}, tensors=len(manifest.tensors), data_file=manifest.data_file)
    try:
        stamps.with_outputs(folder, names).save(folder, {})
    except OSError as error:
        notes.append(f"cannot save the stamps ({error.strerror}); readers will check the weights themselves")
