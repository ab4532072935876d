"""safetensors: one file, a folder of shards, or shards with an index."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

from streampack.errors import SourceError, name_some
from streampack.model import dtypes
from streampack.model.files import InputFile
from streampack.model.model import Model
from streampack.model.tensors import Tensor, View, shape_fault
from streampack.sources.files import SourceFiles
from streampack.sources.locate import is_one_series

MAX_JSON_BYTES = 100_000_000  # the safetensors library's own limit on a header

# Name, dtype, shape and offset in the file.
Entry = tuple[str, str, list[int], int]


def read(file: InputFile, files: SourceFiles) -> Model:
    return read_shards([file], files)


def read_folder(entries: Sequence[InputFile], files: SourceFiles) -> Model:
    """Shards without an index; or an index, and the single file that it is named after."""
    names = [os.path.basename(entry.path) for entry in entries]
    if names[0].lower().endswith(".json"):
        model = read_index(entries[0], files)
        if not set(entries[1:]) <= {tensor.source.file for tensor in model.tensors.values()}:
            folder = os.path.dirname(entries[0].path) or os.curdir
            raise SourceError(
                f"{folder} holds several models ({name_some(names)}); name the file that you want"
            )
        return model
    model = read_shards(entries, files)
    if not is_one_series(names):
        model.notes.append(f"{name_some(names)} were read as one model; name a file to read it alone")
    return model


def read_shards(shards: Sequence[InputFile], files: SourceFiles) -> Model:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        for name, dtype, shape, offset in files.remembered(shard, "header", _read_header):
            if name in tensors:
                raise SourceError(
                    f"tensor {name!r} is in both {tensors[name].source.file.path} and {shard.path}; "
                    "name the one file or index that you want"
                )
            tensors[name] = View(dtypes.BY_NAME[dtype], tuple(shape), shard, offset)
    return Model(tensors)


def read_index(index: InputFile, files: SourceFiles) -> Model:
    locations = files.remembered(index, "index", _read_weight_map)
    shards = {
        location: files.open_beside(index, location, "a shard")
        for location in sorted(set(locations.values()))
    }
    model = read_shards(list(dict.fromkeys(shards.values())), files)
    advice = "the index and the shards come from different saves"
    for name, location in locations.items():
        if name not in model.tensors or model.tensors[name].source.file != shards[location]:
            raise SourceError(f"{index.path} puts tensor {name!r} in {location}, which lacks it; {advice}")
    if unlisted := [name for name in model.tensors if name not in locations]:
        raise SourceError(f"{index.path} does not list {name_some(unlisted)}, found in its shards; {advice}")
    return model


def _read_weight_map(index: InputFile) -> dict[str, str]:
    if index.size > MAX_JSON_BYTES:
        raise SourceError(f"{index.path}: an index of {index.size} bytes is above the limit of 100 MB")
    weight_map = _parse_object(index, index.head(index.size), "index").get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise SourceError(
            f"{index.path}: unknown format; it is JSON, but has no weight_map of tensors to shards"
        )
    return weight_map


def _read_header(file: InputFile) -> list[Entry]:
    head = file.head(9)
    if head[8:] != b"{":
        cause = "is not a safetensors file" if len(head) == 9 else "is truncated" if head else "is empty"
        raise SourceError(f"{file.path} {cause}")
    length = int.from_bytes(head[:8], "little")
    if length > MAX_JSON_BYTES:
        raise SourceError(f"{file.path}: a header of {length} bytes is above the limit of 100 MB")
    if 8 + length > file.size:
        raise SourceError(
            f"{file.path} is truncated: it has {file.size} bytes, and its header needs {8 + length}"
        )
    header = _parse_object(file, file.read(8, length), "safetensors header")
    header.pop("__metadata__", None)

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
    return entries


def _check_entry(file: InputFile, name: str, entry: Any) -> tuple[int, int, str, str, list[int]]:
    def fault(what: str) -> SourceError:
        return SourceError(f"{file.path}: tensor {name!r} {what}")

    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            pass
        case _:
            raise fault("lacks a valid dtype, shape or data_offsets")
    if name.encode(errors="replace").decode() != name:
        raise fault("has a name that is not valid Unicode")
    if (dtype := dtypes.BY_SAFETENSORS.get(code)) is None:
        raise fault(f"has the unknown dtype {code!r}")
    if wrong_shape := shape_fault(shape):
        raise fault(wrong_shape)
    if begin < 0 or (end - begin) * 8 != prod(shape) * dtype.bits:
        raise fault(f"has the offsets {begin} to {end}, which do not fit {code} of shape {shape}")
    return begin, end, name, dtype.name, shape


def _parse_object(file: InputFile, text: bytes, what: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise SourceError(f"{file.path}: the {what} has {repeated!r} twice")
        return result

    try:
        return dict(json.loads(text, object_pairs_hook=without_repeats))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{file.path}: the {what} is truncated or not valid JSON ({error})") from None
