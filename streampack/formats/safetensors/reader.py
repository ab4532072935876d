"""safetensors: a JSON header, and then the tensors' bytes."""

import json
from collections import Counter
from functools import cache
from math import prod
from typing import Any

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.limits import check_count
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import Tensor, View, shape_fault
from streampack.formats.safetensors.codes import FROM_CODE
from streampack.storage.sources import SourceFiles

MAX_JSON_BYTES = 100_000_000  # the safetensors library's own limit on a header

# Name, dtype, shape and offset in the file.
Entry = tuple[str, str, list[int], int]


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    entries, metadata = files.remembered(file, "header", _read_header)
    shared = cache(lambda *shape: shape)  # most tensors have one of a few shapes
    tensors: dict[str, Tensor] = {
        name: View(dtypes.BY_NAME[dtype], shared(*shape), file, offset)
        for name, dtype, shape, offset in entries
    }
    return Model(tensors, metadata=dict(metadata))


def _read_header(file: Blob) -> tuple[list[Entry], dict[str, str]]:
    head = file.head(9)
    if len(head) < 9 or head[8:] not in b"{ \t\r\n":
        cause = "is not a safetensors file" if len(head) == 9 else "is truncated" if head else "is empty"
        raise SourceError(f"{file.path} {cause}")
    length = int.from_bytes(head[:8], "little")
    if length > MAX_JSON_BYTES:
        raise SourceError(f"{file.path}: a header of {length} bytes is above the limit of 100 MB")
    if 8 + length > file.size:
        raise SourceError(
            f"{file.path} is truncated: it has {file.size} bytes, and its header needs {8 + length}"
        )
    header = parse_object(file, file.read(8, length), "safetensors header")
    metadata = _metadata(file, header.pop("__metadata__", None))
    check_count(file.path, len(header))

    entries = []
    position = 0
    for begin, end, name, dtype, shape in sorted(_check_entry(file, *item) for item in header.items()):
        if 8 + length + end > file.size:
            raise SourceError(
                f"{file.path} is truncated, or its offsets are wrong: tensor {name!r} ends at byte "
                f"{8 + length + end}, outside the file of {file.size} bytes"
            )
        if begin != position:
            fault = "overlaps the tensor before it" if begin < position else "leaves a gap before it"
            raise SourceError(f"{file.path}: the offset of tensor {name!r} {fault}")
        entries.append((name, dtype, shape, 8 + length + begin))
        position = end
    if extra := file.size - (8 + length + position):
        raise SourceError(f"{file.path} is damaged: {extra} bytes follow its last tensor")
    return entries, metadata


def _metadata(file: Blob, written: Any) -> dict[str, str]:
    if not isinstance(written, dict | None):
        raise SourceError(f"{file.path}: its __metadata__ is not a JSON object")
    # The library takes only text, but hand-written files have numbers too.
    return {key: text if isinstance(text, str) else json.dumps(text) for key, text in (written or {}).items()}


def _check_entry(file: Blob, name: str, entry: Any) -> tuple[int, int, str, str, list[int]]:
    try:
        code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        code = None
    if not (type(code) is str and type(shape) is list and isinstance(begin, int) and isinstance(end, int)):
        fault = "lacks a valid dtype, shape or data_offsets"
    elif not name.isascii() and name.encode(errors="replace").decode() != name:
        fault = "has a name that is not valid Unicode"
    elif (dtype := FROM_CODE.get(code)) is None:
        fault = f"has the unknown dtype {code!r}"
    elif wrong_shape := shape_fault(shape):
        fault = wrong_shape
    elif begin < 0 or (end - begin) * dtype.block_length != prod(shape) * dtype.block_bytes:
        fault = f"has the offsets {begin} to {end}, which do not fit {code} of shape {shape}"
    else:
        return begin, end, name, dtype.name, shape
    raise SourceError(f"{file.path}: tensor {name!r} {fault}")


def parse_object(file: Blob, text: bytes, what: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise SourceError(f"{file.path}: the {what} has {repeated!r} twice")
        return result

    try:
        parsed = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{file.path}: the {what} is truncated or not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise SourceError(f"{file.path}: the {what} is not a JSON object")
    return parsed
