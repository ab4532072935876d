"""`inspect`: what a source or an output folder holds. Reads no weights."""

import os
from collections.abc import Sequence
from pathlib import Path

from streampack.commands.describe import missing_chunks
from streampack.commands.outline import outline
from streampack.commands.reports import Inspection, TensorInfo
from streampack.core.errors import SourceError, os_errors_as
from streampack.core.model import Model
from streampack.core.options import MACE_TARGETS, Options
from streampack.engine.checking import StoredPack
from streampack.formats import sources
from streampack.formats.huggingface.locate import entry_files
from streampack.pack import manifest as manifests
from streampack.pack.folder import CACHE_FOLDER, MANIFEST_SUFFIX, as_path
from streampack.storage.sources import SourceFiles


def inspect(
    path: str | os.PathLike[str], *, subtree: str | None = None, raw_dtype: str | Sequence[str] | None = None
) -> Inspection:
    """List the tensors and ops of a source or an output folder. The keywords say how to read a source."""
    options = Options.parse({"subtree": subtree, "raw_dtype": raw_dtype})
    location = as_path(path, "the path")
    return (
        _inspect_output(manifests.find(location))
        if is_output(location)
        else _inspect_source(location, options)
    )


def is_output(path: Path) -> bool:
    with os_errors_as(SourceError, f"cannot read {path}"):
        if not path.is_dir():
            return path.suffix == MANIFEST_SUFFIX
        return (path / CACHE_FOLDER).exists() or any(map(manifests.has_magic, manifests.candidates(path)))


def _inspect_source(path: Path, options: Options) -> Inspection:
    model = sources.read(path, entry_files(path), SourceFiles(), options)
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
        **outline(model),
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
    model = Model({})
    if manifests.options_of(manifest)["target"] in MACE_TARGETS:
        from streampack.formats.mace.mace_pb2 import MultiNet

        model.nets = MultiNet.FromString(manifest.graph)
    elif manifests.options_of(manifest)["target"] == "barracuda":
        from streampack.formats.barracuda.barracuda_pb2 import Network

        model.network = Network.FromString(manifest.graph)
    elif manifest.graph:
        from onnx import ModelProto

        model.graph = ModelProto.FromString(manifest.graph)
    extents = [manifest.extents[tensor.extent] for tensor in manifest.tensors]
    tensors = [
        TensorInfo(
            name=tensor.name,
            dtype=extent.dtype,
            shape=list(extent.shape),
            nbytes=extent.length,
            file=manifest.data_file,
            offset=extent.offset,
            scales=manifest.tensors[tensor.scales].name if tensor.HasField("scales") else None,
            scale_axis=tensor.scale_axis if tensor.HasField("scales") else None,
        )
        for tensor, extent in zip(manifest.tensors, extents, strict=True)
    ]
    live = sum({extent.key: extent.length for extent in extents}.values())
    abandoned = pack.file.size - sum(commit.end - commit.start for commit in manifest.commits)
    return Inspection(
        kind="output",
        tensors=tensors,
        nbytes=sum(info.nbytes for info in tensors),
        **outline(model),
        skipped={},
        missing_chunks=0,
        options=manifests.options_of(manifest),
        data_file=manifest.data_file,
        live_bytes=live,
        dead_bytes=sum(extent.length for extent in manifest.extents) - live + abandoned,
        source_checksum=manifest.source_checksum.hex(),
        notes=[],
    )
