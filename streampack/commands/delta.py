"""`delta`: what an old build lacks of a new one, as a file to ship."""

import os
import time
from pathlib import Path

from streampack.commands.regenerating import roles_of
from streampack.commands.reports import Delta
from streampack.core.errors import DeltaError, PackError, os_errors_as
from streampack.core.option_table import parse_options
from streampack.engine.workers import Progress, Workers
from streampack.pack import manifest as manifests
from streampack.pack.folder import as_path, locked
from streampack.updates import deltafile
from streampack.updates.builds import Build, refuse_forks
from streampack.updates.encoding import encode
from streampack.updates.screening import largest_manifest
from streampack.updates.steps import Runner


def delta(
    old: str | os.PathLike[str],
    new: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
) -> Delta:
    """Write the file with which `apply` turns the output `old` into the output `new`."""
    started = time.perf_counter()
    old_path, new_path = (manifests.find(as_path(path, "the output folder")) for path in (old, new))
    path = as_path(file, "the delta")
    with (
        locked(old_path.parent, write=False),
        locked(new_path.parent, write=False),
        Workers(parse_options({}), progress) as workers,
    ):
        before, after = _build(old_path), _build(new_path)
        if before.tag != after.tag:
            raise DeltaError(
                f"{old} is tagged {before.tag!r} and {new} {after.tag!r}, but a folder keeps its tag; "
                "build both with the same --tag"
            )
        refuse_forks(before.manifest, after.manifest)
        _refuse_edited_assets(before, after)
        with deltafile.writing(path, before.identity, after.identity) as writer:
            roles = roles_of(before, after, workers.executor)
            stored = set(encode(before, after, roles, writer, Runner(workers)))
            if len(after.serialized) > largest_manifest(len(before.serialized), writer.size):
                raise DeltaError(f"the manifest of {new} has grown too much for a delta; ship it whole")
    extents = after.manifest.extents
    dead = stored - {row.extent for row in after.manifest.tensors}
    return Delta(
        tensors=len(after.manifest.tensors),
        stored=len(stored) - len(dead),
        stored_bytes=sum(extents[number].length for number in stored),
        nbytes=writer.size,
        notes=[f"the delta also holds dead tensors; run streampack compact on {new} to leave them out"]
        if dead
        else [],
        seconds=time.perf_counter() - started,
    )


def _build(manifest_path: Path) -> Build:
    with os_errors_as(PackError, f"cannot read {manifest_path.parent}"):
        build = Build(manifest_path.parent, manifests.load(manifest_path))
        build.check_texts()
    return build


def _refuse_edited_assets(old: Build, new: Build) -> None:
    """A build no longer lists an asset that the user has edited, so `apply` would delete it."""
    listed = {file.name for file in new.manifest.files}
    for file in old.manifest.files:
        if file.is_asset and file.name not in listed and (path := new.folder / file.name).exists():
            raise DeltaError(
                f"{path} is your own file and no part of the build, so a delta would remove it; "
                "make your edit in the source, delete this file, and build again"
            )
