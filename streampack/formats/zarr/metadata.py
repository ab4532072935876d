"""An array's metadata, checked by the zarr package and reduced to what decoding takes."""

import json
import warnings
from base64 import b64decode
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from zarr.abc.codec import ArrayArrayCodec
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec
from zarr.core.array_spec import ArrayConfig, ArraySpec
from zarr.core.buffer import default_buffer_prototype
from zarr.core.codec_pipeline import codecs_from_list
from zarr.core.dtype import UInt64
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata

from streampack.core import dtypes
from streampack.core.errors import size_text
from streampack.core.tensors import shape_fault
from streampack.formats.numpy.reader import UnreadableError, dtype_of
from streampack.formats.zarr.coding import ChunkCoding, Step
from streampack.storage.listing import RAW

MAX_CHUNK = 8 << 30
MAX_CHUNKS = 1 << 24

# numcodecs also has codecs for objects, one of which runs a pickle.
_SAFE_CODECS = """
    adler32 astype base64 bitround blosc bz2 crc32 crc32c delta fixedscaleoffset fletcher32 gzip
    jenkins_lookup3 lz4 lzma packbits quantize shuffle zlib zstd
"""


def describe(document: dict[str, Any], *, strict: bool) -> tuple[str, tuple[int, ...], ChunkCoding]:
    """The dtype's name, the shape and the layout. Raises what zarr raises for bad metadata."""
    shape = tuple(document["shape"])
    if fault := shape_fault(shape):
        raise ValueError(f"it {fault}")
    is_v2 = document["zarr_format"] == 2
    document, name, fill = _with_a_known_dtype(document, is_v2)
    prefix: tuple[str, ...]
    with warnings.catch_warnings(action="ignore"):
        if is_v2:
            metadata: Any = ArrayV2Metadata.from_dict(_with_safe_codecs(document))
            dtype, separator, prefix = metadata.dtype, metadata.dimension_separator, ()
        else:
            if document.get("storage_transformers"):
                raise UnreadableError("uses a storage transformer, which zarr does not apply")
            metadata = ArrayV3Metadata.from_dict(document)
            dtype, separator = metadata.data_type, metadata.chunk_key_encoding.separator
            prefix = ("c",) if metadata.chunk_key_encoding.name == "default" else ()
        stored = dtype.to_native_dtype().newbyteorder("<")
        name = name or dtype_of(stored.str)[0]
        if fill is None:
            fill = np.array(0 if metadata.fill_value is None else metadata.fill_value, stored).tobytes()
        chunk = tuple(metadata.chunk_grid.chunk_shape)
        coding = (
            _v2_coding(metadata)
            if is_v2
            else _coding(metadata.codecs, _spec(chunk, dtype, metadata.fill_value))
        )
    shards = coding[0] if len(coding) == 1 and coding[0]["kind"] == "shards" else None
    if shards:
        chunk, coding = tuple(shards["chunk"]), shards["coding"]
    _check_size(shape, chunk, stored.itemsize)
    layout = ChunkCoding(
        chunk,
        prefix,
        separator,
        stored.str,
        fill,
        json.dumps(coding),
        json.dumps(shards) if shards else None,
        strict,
    )
    return name, shape, layout


def _check_size(shape: tuple[int, ...], chunk: tuple[int, ...], width: int) -> None:
    if len(chunk) != len(shape) or any(step < 1 for step, size in zip(chunk, shape, strict=True) if size):
        raise ValueError(f"chunks of {list(chunk)} do not fit the shape {list(shape)}")
    if prod(chunk) * width > MAX_CHUNK:
        raise UnreadableError(
            f"has chunks of {size_text(prod(chunk) * width)}, above the limit of {size_text(MAX_CHUNK)}"
        )
    if prod(-(-size // max(step, 1)) for size, step in zip(shape, chunk, strict=True)) > MAX_CHUNKS:
        raise UnreadableError(f"has more than the limit of {MAX_CHUNKS:,} chunks")


def _with_a_known_dtype(document: dict[str, Any], is_v2: bool) -> tuple[dict[str, Any], str, bytes | None]:
    """zarr does not know tensorstore's bfloat16 and float8, so integers of their size replace them.

    Returns the changed document, the true dtype's name, and the fill value's bytes if the dtype was replaced.
    """
    key = "dtype" if is_v2 else "data_type"
    written, fill = document[key], document["fill_value"]
    match written:
        case {"name": "raw_bytes", "configuration": {"length_bytes": 1 | 2 as width}}:
            name = f"{RAW}{width}"
        case "r8" | "r16":
            name = f"{RAW}{int(written[1:]) // 8}"
        case str() if written in dtypes.BY_NAME and not dtypes.BY_NAME[written].is_packed:
            name = written
        case _:
            name = dtype_of(written if is_v2 else repr(written))[0]
    if name.startswith(RAW):
        width = int(name.removeprefix(RAW))
        bits = bytes(fill) if isinstance(fill, list) else b64decode(fill or "")
        bits = bits.ljust(width, b"\0")[:width]
    elif hasattr(np, name):
        # Some writers give single bytes a byte order, which zarr refuses.
        return (document | {key: np.dtype(written).str} if is_v2 else document), name, None
    else:
        width = dtypes.BY_NAME[name].block_bytes
        if isinstance(fill, str) and fill.startswith("0x"):
            bits = int(fill, 16).to_bytes(width, "little")
        else:
            bits = np.array(float(fill or 0)).astype(dtypes.BY_NAME[name].numpy()).tobytes()
    shown = {
        key: np.dtype(f"<u{width}").str if is_v2 else f"uint{8 * width}",
        "fill_value": int.from_bytes(bits, "little"),
    }
    return document | shown, name, bits


def _with_safe_codecs(document: dict[str, Any]) -> dict[str, Any]:
    for config in (*(document.get("filters") or ()), document.get("compressor")):
        if config is not None:
            _safe(config)
    return document


def _safe(config: dict[str, Any]) -> dict[str, Any]:
    if config["id"] not in _SAFE_CODECS.split():
        raise UnreadableError(f"uses the codec {config['id']!r}, which streampack does not run")
    # A filter that views bytes as objects would follow them as pointers.
    if any(
        np.dtype(value).kind not in "biufc" for key, value in config.items() if key.endswith("type") and value
    ):
        raise UnreadableError(f"uses the codec {config['id']!r} on values that are not numbers")
    return config


def _v2_coding(metadata: Any) -> list[Step]:
    shape, coding = metadata.chunks, []
    if metadata.order == "F":
        shape, coding = shape[::-1], [{"kind": "transpose", "order": list(range(len(shape)))[::-1]}]
    codecs = [*(metadata.filters or ()), *filter(None, [metadata.compressor])]
    return [
        *coding,
        {"kind": "bytes", "dtype": metadata.dtype.to_native_dtype().str, "shape": shape},
        *({"kind": "codec", "codec": codec.get_config()} for codec in codecs),
    ]


def _spec(shape: tuple[int, ...], dtype: Any, fill: Any) -> ArraySpec:
    return ArraySpec(
        shape, dtype, fill, ArrayConfig("C", write_empty_chunks=False), default_buffer_prototype()
    )


def _coding(codecs: Any, spec: ArraySpec) -> list[Step]:
    codecs_from_list(codecs)  # checks their order
    coding: list[Step] = []
    for codec in codecs:
        stored = spec.dtype.to_native_dtype().newbyteorder("<")
        if isinstance(codec, TransposeCodec):
            coding.append({"kind": "transpose", "order": codec.order})
        elif isinstance(codec, BytesCodec):
            order: Any = ">" if codec.endian and codec.endian.value == "big" else "<"
            coding.append({"kind": "bytes", "dtype": stored.newbyteorder(order).str, "shape": spec.shape})
        elif isinstance(codec, ShardingCodec):
            coding.append(_shards(codec, spec, stored))
        else:
            kind = "filter" if isinstance(codec, ArrayArrayCodec) else "codec"
            coding.append({"kind": kind, "codec": _numcodecs_config(codec, spec), "shape": spec.shape})
        spec = codec.resolve_metadata(spec)
    return coding


def _numcodecs_config(codec: Any, spec: ArraySpec) -> dict[str, Any]:
    written = codec.evolve_from_array_spec(spec).to_dict()
    name = written["name"].removeprefix("numcodecs.")
    if name == written["name"]:
        # Of zarr's own codecs, none needs its settings in order to decode.
        return _safe({"id": name, "location": "end"} if name == "crc32c" else {"id": name})
    return _safe(written["configuration"] | {"id": name})


def _shards(codec: ShardingCodec, spec: ArraySpec, stored: np.dtype[Any]) -> Step:
    counts = tuple(size // step for size, step in zip(spec.shape, codec.chunk_shape, strict=True))
    if any(size % step for size, step in zip(spec.shape, codec.chunk_shape, strict=True)):
        raise ValueError("its chunks do not divide its shards")
    if prod(counts) > MAX_CHUNKS:
        raise UnreadableError(f"has more than the limit of {MAX_CHUNKS:,} chunks in a shard")
    index_spec, size = _spec((*counts, 2), UInt64(), 0), 16 * prod(counts)
    for index_codec in codec.index_codecs:
        size = index_codec.compute_encoded_size(size, index_spec)
    return {
        "kind": "shards",
        "shape": spec.shape,
        "chunk": codec.chunk_shape,
        "dtype": stored.str,
        "fill": np.array(spec.fill_value).astype(stored).tobytes().hex(),
        "coding": _coding(codec.codecs, replace(spec, shape=codec.chunk_shape)),
        "index": {
            "at_start": codec.index_location.value == "start",
            "size": size,
            "coding": _coding(codec.index_codecs, index_spec),
        },
    }
