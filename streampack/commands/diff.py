"""`diff`: what differs between two sources or output folders."""

import os
from collections.abc import Sequence
from pathlib import Path

from streampack.commands.comparison import Contents, Entry, compare
from streampack.commands.describe import as_stored, graph_digest
from streampack.commands.inspect import is_output
from streampack.commands.reports import Difference
from streampack.core.errors import PackError, SourceError
from streampack.core.limits import check_expansion
from streampack.core.option_table import parse_options
from streampack.core.options import Options
from streampack.engine.checking import StoredPack
from streampack.engine.planning import source_fingerprints
from streampack.engine.workers import Progress, Workers
from streampack.formats import sources
from streampack.pack import manifest as manifests
from streampack.pack.folder import as_path
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.stamps import unstamped_outputs
from streampack.storage.sources import SourceFiles


def diff(
    before: str | os.PathLike[str],
    after: str | os.PathLike[str],
    *,
    subtree: str | None = None,
    raw_dtype: str | Sequence[str] | None = None,
    ranges: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Difference:
    """Compare by content. A source is hashed; an output folder is known from its manifest.

    The keywords say how to read a source. Beside an output folder, they default to those of its build.
    """
    paths = [as_path(before, "the first path"), as_path(after, "the second path")]
    stored = {path: _checked_manifest(manifests.find(path), progress) for path in paths if is_output(path)}
    has_source = any(path not in stored for path in paths)
    built = manifests.options_of(next(iter(stored.values()))) if stored and has_source else {}
    options = parse_options(
        {"subtree": subtree or built.get("subtree"), "raw_dtype": raw_dtype or built.get("raw_dtype")}
        # These decide which tensors a translation of the source has.
        | {name: built.get(name) for name in ("input_node", "output_node", "target", "runtime", "dtype")}
        | {"ranges": ranges}
    )
    has_graph = any(manifest.graph for manifest in stored.values())
    with Workers(options, progress) as workers:
        contents = {
            path: _hashed(path, workers, options, has_graph)
            for path in dict.fromkeys(paths)
            if path not in stored
        }
    source = next(iter(contents.values()), None)
    for path, manifest in stored.items():
        contents[path] = _as_source(manifest, source) if source else Contents.stored(manifest)
    return compare(contents[paths[0]], contents[paths[1]])


def _checked_manifest(path: Path, progress: Progress | None) -> Manifest:
    pack = StoredPack.open(path.parent, manifest := manifests.load(path))
    if not manifests.has_data_file(manifest):
        # Another save of the same model has the same header, so only a stamp or a hash tells them apart.
        unstamped = unstamped_outputs(path.parent, path.name, (file.name for file in manifest.files))
        doubtful = {
            number: file for number, file in pack.files.items() if manifest.files[number].name in unstamped
        }
        with Workers(parse_options({}), progress) as workers:
            for number in StoredPack(manifest, doubtful).damaged_extents(workers):
                file = doubtful[manifest.extents[number].file]
                raise PackError(f"{file.path} was edited or is out of date; name that file, or build again")
    return manifest


def _hashed(path: Path, workers: Workers, options: Options, translates: bool) -> Contents:
    files = SourceFiles()
    model = sources.read(sources.locate(path), files, options)
    if model.refused:
        raise SourceError(next(iter(model.refused.values())))
    digest = graph_digest(model) if model.graph else b""
    model = as_stored(model, options, files.opened()[0], keeps_graph=translates)
    check_expansion(str(path), model)
    fingerprints = source_fingerprints(model.tensors, workers)
    files.check_unchanged()
    entries = {
        name: Entry(fingerprint, tensor.dtype.name, tensor.shape)
        for (name, tensor), fingerprint in zip(model.tensors.items(), fingerprints, strict=True)
    }
    return Contents(entries, digest)


def _as_source(manifest: Manifest, source: Contents) -> Contents:
    """Beside a source, a converted tensor stands for what it was converted from, or else for itself."""
    stored = Contents.stored(manifest)
    present = {entry.fingerprint for entry in source.tensors.values()}
    added = manifests.scale_names(manifest) - source.tensors.keys()
    for tensor in manifest.tensors:
        if tensor.name in added:
            del stored.tensors[tensor.name]
            continue
        entry, namesake = stored.tensors[tensor.name], source.tensors.get(tensor.name)
        if entry.fingerprint == tensor.fingerprint or (
            namesake and namesake.fingerprint == entry.fingerprint
        ):
            continue
        if tensor.fingerprint in present or entry.fingerprint not in present:
            stored.tensors[tensor.name] = Entry(tensor.fingerprint, None, entry.shape)
    return stored
