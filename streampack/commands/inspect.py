"""`inspect`: what a source or an output folder holds. Reads no weights."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from streampack.commands.describe import missing_chunks
from streampack.commands.reports import End, Inspection, TensorInfo
from streampack.core.errors import SourceError, os_errors_as
from streampack.core.model import Graph, Outline
from streampack.core.option_table import parse_options
from streampack.core.options import Options
from streampack.engine.checking import StoredPack
from streampack.formats import checkpoints, sources
from streampack.formats.writing import stored_graph
from streampack.pack import manifest as manifests
from streampack.pack.folder import CACHE_FOLDER, MANIFEST_SUFFIX, as_source, manifest_candidates
from streampack.storage.remote.hosts import look_again
from streampack.storage.remote.urls import Url
from streampack.storage.sources import SourceFiles


def inspect(
    path: str | os.PathLike[str],
    *,
    subtree: str | None = None,
    raw_dtype: str | Sequence[str] | None = None,
    signature: str | None = None,
) -> Inspection:
    """List the tensors and ops of a source or an output folder. The keywords say how to read a source."""
    options = parse_options({"subtree": subtree, "raw_dtype": raw_dtype, "signature": signature})
    location = as_source(path, "the path")
    look_again()
    return (
        _inspect_output(manifests.find(location))
        if is_output(location)
        else _inspect_source(location, options)
    )


def is_output(path: Path) -> bool:
    if isinstance(path, Url):
        return False
    with os_errors_as(SourceError, f"cannot read {path}"):
        if not path.is_dir():
            return path.suffix == MANIFEST_SUFFIX
        return (path / CACHE_FOLDER).exists() or any(map(manifests.has_magic, manifest_candidates(path)))


def _inspect_source(path: Path, options: Options) -> Inspection:
    model = sources.read(checkpoints.find(path), SourceFiles(), options)
    tensors = [
        TensorInfo(
            name=name,
            dtype=tensor.dtype.name,
            shape=list(tensor.shape),
            nbytes=tensor.nbytes,
            file=tensor.leaves[0].file.path,
            offset=tensor.leaves[0].file_offset,
            scales=None,
            scale_axis=None,
        )
        for name, tensor in model.tensors.items()
    ]
    return Inspection(
        kind="source",
        tensors=tensors,
        nbytes=sum(info.nbytes for info in tensors),
        **_outline(model.graph),
        skipped=model.skipped | model.refused,
        missing_chunks=missing_chunks(model),
        options=None,
        data_file=None,
        live_bytes=None,
        dead_bytes=None,
        source_checksum=None,
        notes=model.notes,
    )


def _inspect_output(manifest_path: Path) -> Inspection:
    manifest = manifests.load(manifest_path)
    pack = StoredPack.open(manifest_path.parent, manifest)
    has_data_file = manifests.has_data_file(manifest)
    extents = [manifest.extents[tensor.extent] for tensor in manifest.tensors]
    tensors = [
        TensorInfo(
            name=tensor.name,
            dtype=extent.dtype,
            shape=list(extent.shape),
            nbytes=extent.length,
            file=manifest.data_file if has_data_file else manifest.files[extent.file].name,
            offset=extent.offset,
            scales=manifest.tensors[tensor.scales].name if tensor.HasField("scales") else None,
            scale_axis=tensor.scale_axis if tensor.HasField("scales") else None,
        )
        for tensor, extent in zip(manifest.tensors, extents, strict=True)
    ]
    live = stored = sum(extent.length for extent in manifest.extents)
    if has_data_file:
        live = sum({extent.key: extent.length for extent in extents}.values())
        # Between two commits lies what a killed build left.
        stored += pack.size - sum(commit.end - commit.start for commit in manifest.commits)
    return Inspection(
        kind="output",
        tensors=tensors,
        nbytes=sum(info.nbytes for info in tensors),
        **_outline(stored_graph(manifest)),
        skipped={},
        missing_chunks=0,
        options=manifests.options_of(manifest),
        data_file=manifest.data_file,
        live_bytes=live,
        dead_bytes=stored - live,
        source_checksum=manifest.source_checksum.hex(),
        notes=[],
    )


def _outline(graph: Graph | None) -> dict[str, Any]:
    ops, inputs, outputs = graph.outline() if graph else Outline({}, [], [])
    return {
        "ops": ops,
        "inputs": [End(**port._asdict()) for port in inputs],
        "outputs": [End(**port._asdict()) for port in outputs],
    }
