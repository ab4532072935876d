"""`diff`: what differs between two sources or output folders."""

import os
from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path

from streampack.commands.comparison import Contents, Entry, compare
from streampack.commands.describe import as_stored, graph_digest
from streampack.commands.inspect import is_output
from streampack.commands.reports import Change, Difference
from streampack.core.errors import ConversionError, PackError, SourceError
from streampack.core.limits import check_expansion
from streampack.core.option_table import parse_options
from streampack.core.options import Options
from streampack.core.tensors import Tensor, View
from streampack.engine.checking import StoredPack
from streampack.engine.planning import hashed_items
from streampack.engine.spans import Job
from streampack.engine.workers import Progress, Workers
from streampack.formats import checkpoints, sources
from streampack.pack import manifest as manifests
from streampack.pack.folder import as_source
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.stamps import unstamped_outputs
from streampack.storage.remote.addresses import refuse_namesakes
from streampack.storage.remote.hosts import look_again
from streampack.storage.sources import SourceFiles
from streampack.weights.quantized import codes_and_scales, may_be_codes


def diff(
    before: str | os.PathLike[str],
    after: str | os.PathLike[str],
    *,
    subtree: str | None = None,
    raw_dtype: str | Sequence[str] | None = None,
    ranges: str | os.PathLike[str] | None = None,
    values: bool = False,
    progress: Progress | None = None,
) -> Difference:
    """Compare by content. A source is hashed; an output folder is known from its manifest.

    With `values`, the changed tensors are read, to measure how much they differ. The other keywords say how
    to read a source. Beside an output folder, they default to those of its build.
    """
    paths = [as_source(before, "the first path"), as_source(after, "the second path")]
    refuse_namesakes(map(str, (before, after)))
    look_again()
    packs = {path: _checked_pack(manifests.find(path), progress) for path in paths if is_output(path)}
    stored = {path: pack.manifest for path, pack in packs.items()}
    has_source = any(path not in stored for path in paths)
    built = manifests.options_of(next(iter(stored.values()))) if stored and has_source else {}
    options = parse_options(
        {"subtree": subtree or built.get("subtree"), "raw_dtype": raw_dtype or built.get("raw_dtype")}
        # These decide which tensors a translation of the source has.
        | {name: built.get(name) for name in ("input_node", "output_node", "target", "runtime", "dtype")}
        | {"signature": built.get("signature"), "ranges": ranges}
    )
    has_graph = any(manifest.graph for manifest in stored.values())
    files = {path: SourceFiles() for path in paths if path not in stored}
    recorded = {row.fingerprint for manifest in stored.values() for row in manifest.tensors}
    with Workers(options, progress) as workers:
        hashed = {path: _hashed(path, files[path], workers, options, has_graph, recorded) for path in files}
        contents = {path: found for path, (found, _) in hashed.items()}
        source = next(iter(contents.values()), None)
        for path, manifest in stored.items():
            contents[path] = _as_source(manifest, source) if source else Contents.stored(manifest)
        difference = compare(contents[paths[0]], contents[paths[1]])
        if values:
            old, new = (
                _stored_values(packs[path])
                if path in packs
                else _source_values(path, files[path], options, hashed[path][1])
                for path in paths
            )
            _measure(difference.changed, old, new, workers)
    for opened in files.values():
        opened.check_unchanged()
    return difference


def _stored_values(pack: StoredPack) -> dict[str, Tensor]:
    """With the scales that its build added applied."""
    from streampack.weights.dequantizing import with_scales

    rows = pack.manifest.tensors
    views = [pack.view(pack.manifest.extents[row.extent]) for row in rows]
    return {
        row.name: with_scales(view, views[row.scales], row.scale_axis) if row.HasField("scales") else view
        for row, view in zip(rows, views, strict=True)
    }


def _source_values(
    path: Path, files: SourceFiles, options: Options, stored: dict[str, Tensor]
) -> dict[str, Tensor]:
    """With the scales applied, if it is a quantized checkpoint that can be decoded."""
    if codes_and_scales(stored, ()):
        with suppress(ConversionError):
            floats = options.replace(dtype="f32")
            decoded = sources.read(checkpoints.find(path), files, floats, needs_floats=True).tensors
            return {name: tensor.source for name, tensor in decoded.items()}
    return stored


def _without_codes(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The difference of two codes says nothing of the weights."""
    if not codes_and_scales(tensors, ()):
        return tensors
    return {name: tensor for name, tensor in tensors.items() if not may_be_codes(tensor)}


def _measure(changes: list[Change], old: dict[str, Tensor], new: dict[str, Tensor], workers: Workers) -> None:
    from streampack.weights.deviations import deviations

    old, new = _without_codes(old), _without_codes(new)
    names = (change.name for change in changes)
    found = deviations(
        {name: (old[name], new[name]) for name in names if name in old and name in new}, workers
    )
    for change in changes:
        change.largest_difference, change.relative_difference = found.get(change.name, (None, None))


def _checked_pack(path: Path, progress: Progress | None) -> StoredPack:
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
    return pack


def _hashed(
    path: Path, files: SourceFiles, workers: Workers, options: Options, translates: bool, recorded: Set[bytes]
) -> tuple[Contents, dict[str, Tensor]]:
    """`recorded` has the fingerprints of the tensors that the other side was built from."""
    model = sources.read(checkpoints.find(path), files, options)
    if model.refused:
        raise SourceError(next(iter(model.refused.values())))
    digest = graph_digest(model) if model.graph else b""
    in_pieces = {name for name, tensor in model.tensors.items() if not isinstance(tensor, View)}
    model = as_stored(model, options, files.opened()[0], keeps_graph=translates)
    check_expansion(str(path), model)
    # A build knows a tensor that was saved in pieces by those. To anything else, only its values count.
    by_leaves = {name: tensor for name, tensor in model.tensors.items() if recorded or name not in in_pieces}
    found = {item.name: item.fingerprint for item in hashed_items(by_leaves, workers)}
    jobs = [Job(name, model.tensors[name]) for name in in_pieces if found.get(name) not in recorded]
    found |= {job.name: digests.checksum for job, digests in zip(jobs, workers.run(jobs), strict=True)}
    entries = {
        name: Entry(found[name], tensor.dtype.name, tensor.shape) for name, tensor in model.tensors.items()
    }
    return Contents(entries, digest), model.tensors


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
