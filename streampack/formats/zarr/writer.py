"""Target `zarr`: a v3 group of uncompressed arrays. Each array's values are one file, replaced whole."""

import json
import re
import struct
from math import prod
from typing import Any

from xxhash import xxh3_64_hexdigest

from streampack.core import dtypes
from streampack.core.errors import name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats import exports
from streampack.pack.commit import GeneratedFile
from streampack.pack.folder import subfolders
from streampack.pack.manifest_pb2 import Extent, Manifest

RENDERS_GRAPH = False
COPIES_WEIGHTS = True
OPTIONS = ()

_CHUNK_BYTES = 4 << 20
_BYTES: list[dict[str, Any]] = [{"name": "bytes", "configuration": {"endian": "little"}}]
_EXTENSION_TYPES = {dtype.name for dtype in dtypes.ALL if dtype.name.startswith(("bfloat", "float8"))}
_LONGEST_PART, _LONGEST_PATH, _DEEPEST = 200, 800, 50
# What zarr reserves or rewrites, and what an array's own files are called.
_RESERVED = re.compile(r"\.|__|zarr\.json$|c(\.\d+)*$")
_ODD_CHARACTER = re.compile(r"[\0-\x1f\x7f\\/%]")


def index_files(options: Options) -> list[str]:
    return [f"{options.tag}.zarr/zarr.json"]


def lower(model: Model, options: Options) -> bytes:
    extensions = {tensor.dtype.name for tensor in model.tensors.values()} & _EXTENSION_TYPES
    if extensions:
        model.notes.append(
            f"zarr-python cannot open {name_some(sorted(extensions))} arrays without an extension; "
            "tensorstore can, and --dtype f32 suits both"
        )
    renamed = [name for name, path in array_paths(list(model.tensors)).items() if path != name]
    if renamed and not options.obfuscate:
        model.notes.append(
            f"{name_some(renamed)} had to be escaped for zarr; the attribute 'name' has each as it was"
        )
    return exports.lower(model, options, lambda dtype, shape: not dtype.is_packed)


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    root = f"{tag}.zarr"
    paths = array_paths([tensor.name for tensor in manifest.tensors])
    files = []
    for tensor in manifest.tensors:
        path = paths[tensor.name]
        files += _array(
            f"{root}/{path}",
            manifest.extents[tensor.extent],
            {} if path == tensor.name else {"name": tensor.name},
        )
    for group in sorted({group for path in paths.values() for group in subfolders(path)}):
        files.append(_metadata(f"{root}/{group}", "group", attributes={}))
    return [*files, _metadata(root, "group", attributes=dict(sorted(manifest.metadata.items())))]


def array_paths(names: list[str]) -> dict[str, str]:
    """A slash makes a group where it can. Other names are percent-encoded, and stand at the top."""
    plain = {name for name in names if _is_plain(name)}
    groups = {group for name in plain for group in subfolders(name)}
    return {name: name if name in plain and name not in groups else _escaped(name) for name in names}


def _is_plain(name: str) -> bool:
    parts = name.split("/")
    return (
        len(name.encode()) <= _LONGEST_PATH
        and len(parts) <= _DEEPEST
        and all(0 < len(part.encode()) <= _LONGEST_PART and not _ODD_CHARACTER.search(part) for part in parts)
        and not any(_RESERVED.match(part) and (index or part[0] != "c") for index, part in enumerate(parts))
    )


def _escaped(name: str) -> str:
    """Has a percent sign, which no plain name does."""

    def encoded(text: str) -> str:
        return "".join(f"%{byte:02X}" for byte in text.encode())

    escaped = encoded(name[:1]) + _ODD_CHARACTER.sub(lambda match: encoded(match[0]), name[1:]) or "%"
    if len(escaped.encode()) > _LONGEST_PART:
        return f"{escaped[:40]}%~{xxh3_64_hexdigest(name.encode())}"
    return escaped


def _metadata(folder: str, node_type: str, **fields: Any) -> GeneratedFile:
    text = json.dumps({"zarr_format": 3, "node_type": node_type, **fields}, indent=2) + "\n"
    return GeneratedFile(f"{folder}/zarr.json", text.encode(), is_index=True, misleads=node_type == "array")


def _array(folder: str, extent: Extent, attributes: dict[str, str]) -> list[GeneratedFile]:
    dtype, shape = dtypes.BY_NAME[extent.dtype], list(extent.shape)
    file_shape, codecs = [max(size, 1) for size in shape], _BYTES
    parts: list[exports.Part] = [extent]
    if extent.length > _CHUNK_BYTES:
        # A shard of whole rows is the extent itself, and an index. Readers can then take a part of it.
        axis = next(axis for axis, size in enumerate(shape) if size > 1)
        count = min(shape[axis], -(-extent.length // _CHUNK_BYTES))
        rows = -(-shape[axis] // count)
        count, chunk = -(-shape[axis] // rows), [*shape[:axis], rows, *shape[axis + 1 :]]
        size, file_shape[axis] = dtype.nbytes(prod(chunk)), count * rows
        parts += [
            count * size - extent.length,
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
    values = GeneratedFile(f"{folder}/c{'.0' * len(shape)}", exports.copy_of(parts), is_index=False)
    return [values, metadata] if extent.length else [metadata]


def _fill_value(dtype: dtypes.DType) -> object:
    """Only shows if the array's file is lost, and then NaN is the least misleading."""
    if dtype.name.startswith("complex"):
        return ["NaN", "NaN"]
    return "NaN" if dtype.is_float else False if dtype.name == "bool" else 0
