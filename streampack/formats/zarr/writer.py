"""Target `zarr`: a v3 group of uncompressed arrays. Each array's values are one file, replaced whole."""

import json
import struct
from math import prod
from typing import Any

from streampack.core import dtypes
from streampack.core.errors import name_some
from streampack.core.model import Model
from streampack.core.tensors import Tensor
from streampack.formats.writing import ContainerWriter
from streampack.formats.zarr.paths import array_paths
from streampack.pack.containers import Container, Contents, Piece
from streampack.pack.folder import subfolders

_CHUNK_BYTES = 4 << 20
_BYTES: list[dict[str, Any]] = [{"name": "bytes", "configuration": {"endian": "little"}}]
_EXTENSION_TYPES = {dtype.name for dtype in dtypes.ALL if dtype.name.startswith(("bfloat", "float8"))}


class ZarrWriter(ContainerWriter):
    def file_names(self) -> list[str]:
        return [f"{self.tag}.zarr/zarr.json"]

    def lower(self, model: Model) -> bytes:
        if extensions := {tensor.dtype.name for tensor in model.tensors.values()} & _EXTENSION_TYPES:
            model.notes.append(
                f"zarr-python cannot open {name_some(sorted(extensions))} arrays without an extension; "
                "tensorstore can, and --dtype f32 suits both"
            )
        renamed = [name for name, path in array_paths(list(model.tensors)).items() if path != name]
        if renamed and not self.options.obfuscate:
            model.notes.append(
                f"{name_some(renamed)} had to be escaped for zarr; the attribute 'name' has each as it was"
            )
        return super().lower(model)

    def plan(self, contents: Contents) -> list[Container]:
        root, paths = f"{self.tag}.zarr", array_paths(list(contents.tensors))
        files = []
        for name, tensor in contents.tensors.items():
            files += _array(
                f"{root}/{paths[name]}", name, tensor, {} if paths[name] == name else {"name": name}
            )
        for group in sorted({group for path in paths.values() for group in subfolders(path)}):
            files.append(_metadata(f"{root}/{group}", "group", attributes={}))
        return [*files, _metadata(root, "group", attributes=dict(sorted(contents.metadata.items())))]


def _metadata(folder: str, node_type: str, **fields: Any) -> Container:
    text = json.dumps({"zarr_format": 3, "node_type": node_type, **fields}, indent=2) + "\n"
    return Container(f"{folder}/zarr.json", [text.encode()], is_index=True)


def _array(folder: str, name: str, tensor: Tensor, attributes: dict[str, str]) -> list[Container]:
    dtype, shape = tensor.dtype, list(tensor.shape)
    file_shape, codecs = [max(size, 1) for size in shape], _BYTES
    parts: list[Piece] = [name]
    if tensor.nbytes > _CHUNK_BYTES:
        # A shard whose chunks are whole rows holds the tensor's bytes unchanged, followed by an index. With
        # the index, readers can fetch a part of the tensor.
        axis = next(axis for axis, size in enumerate(shape) if size > 1)
        count = min(shape[axis], -(-tensor.nbytes // _CHUNK_BYTES))
        rows = -(-shape[axis] // count)
        count, chunk = -(-shape[axis] // rows), [*shape[:axis], rows, *shape[axis + 1 :]]
        size, file_shape[axis] = dtype.nbytes(prod(chunk)), count * rows
        parts += [
            count * size - tensor.nbytes,
            b"".join(struct.pack("<QQ", n * size, size) for n in range(count)),
        ]
        sharding = {"chunk_shape": chunk, "codecs": _BYTES, "index_codecs": _BYTES, "index_location": "end"}
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    metadata = _metadata(
        folder,
        "array",
        shape=shape,
        data_type=dtype.name,
        chunk_grid={"name": "regular", "configuration": {"chunk_shape": file_shape}},
        chunk_key_encoding={"name": "default", "configuration": {"separator": "."}},
        fill_value=_fill_value(dtype),
        codecs=codecs,
        attributes=attributes,
    )
    # An empty tensor has no chunk file, but the manifest needs a place for each tensor.
    if not tensor.nbytes:
        return [metadata._replace(pieces=[*metadata.pieces, name])]
    # The chunk is replaced in place, since a reader would take a missing one for fill values.
    return [Container(f"{folder}/c{'.0' * len(shape)}", parts, is_replaced_in_place=True), metadata]


def _fill_value(dtype: dtypes.DType) -> object:
    """The fill value is only seen if the chunk file is lost, and then NaN is the least misleading."""
    if dtype.name.startswith("complex"):
        return ["NaN", "NaN"]
    return "NaN" if dtype.is_float else False if dtype.name == "bool" else 0
