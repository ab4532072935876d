"""`inspect`: what a source or an output folder holds. Reads no weights."""

import os
from pathlib import Path

from streampack import sources
from streampack.commands.reports import Inspection, TensorInfo
from streampack.errors import SourceError, os_errors_as
from streampack.pack import manifest as manifests
from streampack.pack.folder import CACHE_FOLDER, MANIFEST_SUFFIX, as_path
from streampack.sources.files import SourceFiles
from streampack.sources.locate import entry_files
from streampack.stream.checking import StoredPack


def inspect(path: str | os.PathLike[str]) -> Inspection:
    """List the tensors and ops of a source or an output folder."""
    location = as_path(path, "the path")
    return _inspect_output(manifests.find(location)) if is_output(location) else _inspect_source(location)


def is_output(path: Path) -> bool:
    with os_errors_as(SourceError, f"cannot read {path}"):
        if not path.is_dir():
            return path.suffix == MANIFEST_SUFFIX
        return (path / CACHE_FOLDER).exists() or any(map(manifests.has_magic, manifests.candidates(path)))


def _inspect_source(path: Path) -> Inspection:
    model = sources.read(entry_files(path), SourceFiles())
    ops = {}
    if model.graph:
        from streampack.model.graph import op_counts

        ops = op_counts(model.graph)
    tensors = [
        TensorInfo(
            name=name,
            dtype=tensor.dtype.name,
            shape=list(tensor.shape),
            nbytes=tensor.nbytes,
            file=tensor.source.file.path,
            offset=tensor.source.offset,
        )
        for name, tensor in model.tensors.items()
    ]
    return Inspection(
        kind="source",
        tensors=tensors,
        nbytes=sum(info.nbytes for info in tensors),
        ops=ops,
        options=None,
        data_file=None,
        live_bytes=None,
        dead_bytes=None,
        source_checksum=None,
    )


def _inspect_output(manifest_path: Path) -> Inspection:
    manifest = manifests.load(manifest_path)
    pack = StoredPack.open(manifest_path.parent, manifest)
    ops = {}
    if manifest.graph:
        from onnx import ModelProto

        from streampack.model.graph import op_counts

        ops = op_counts(ModelProto.FromString(manifest.graph))
    extents = [manifest.extents[tensor.extent] for tensor in manifest.tensors]
    tensors = [
        TensorInfo(
            name=tensor.name,
            dtype=extent.dtype,
            shape=list(extent.shape),
            nbytes=extent.length,
            file=manifest.data_file,
            offset=extent.offset,
        )
        for tensor, extent in zip(manifest.tensors, extents, strict=True)
    ]
    live = sum({extent.key: extent.length for extent in extents}.values())
    abandoned = pack.file.size - sum(commit.end - commit.start for commit in manifest.commits)
    return Inspection(
        kind="output",
        tensors=tensors,
        nbytes=sum(info.nbytes for info in tensors),
        ops=ops,
        options=manifests.options_of(manifest),
        data_file=manifest.data_file,
        live_bytes=live,
        dead_bytes=sum(extent.length for extent in manifest.extents) - live + abandoned,
        source_checksum=manifest.source_checksum.hex(),
    )
