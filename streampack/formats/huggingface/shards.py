"""A checkpoint in several files, safetensors or PyTorch: with an index, or as a folder of shards."""

import os
from collections.abc import Sequence
from pathlib import Path

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.huggingface.naming import SHARDING_INFO, is_one_series
from streampack.formats.pytorch import METADATA, is_legacy
from streampack.formats.safetensors import detect as is_safetensors
from streampack.formats.safetensors import reader as safetensors
from streampack.storage.sources import SourceFiles


def read_folder(paths: Sequence[Path], files: SourceFiles, options: Options) -> Model:
    """Read shards that have no index, or an index followed by the single file that it is named after."""
    entries, names = [files.open(path) for path in paths], [path.name for path in paths]
    if names[0].endswith(METADATA):
        from streampack.formats.pytorch.distributed import read_several

        return read_several(paths, files, options)
    if names[0].lower().endswith(".json"):
        model = read_index(entries[0], files, options)
        if not set(entries[1:]) <= {tensor.leaves[0].file for tensor in model.tensors.values()}:
            folder = os.path.dirname(entries[0].path) or os.curdir
            raise SourceError(
                f"{folder} holds several models ({name_some(names)}); name the file that you want"
            )
        return model
    model, shard_of = Model({}), dict[str, Blob]()
    parts = {shard: _read_shard(shard, files, options) for shard in entries}
    if all(SHARDING_INFO in part.metadata for part in parts.values()):
        from streampack.formats.huggingface.ranks import join_ranks

        return join_ranks(parts)
    for shard, part in parts.items():
        for name in (*part.tensors, *part.refused):
            if shard_of.setdefault(name, shard) != shard:
                raise SourceError(
                    f"tensor {name!r} is in both {shard_of[name].path} and {shard.path}, and no index says "
                    "which counts; name the file that you want"
                )
        _add(model, part)
    if not is_one_series(names):
        model.notes.append(f"{name_some(names)} were read as one model; name a file to read it alone")
    return model


def read_index(index: Blob, files: SourceFiles, options: Options) -> Model:
    listed = files.remembered(index, "index", read_weight_map)
    # Two spellings of a path can name one shard.
    names_by_shard: dict[Blob, list[str]] = {}
    for location in sorted(listed):
        names_by_shard.setdefault(files.open_beside(index, location, "a shard"), []).extend(listed[location])
    model, strays = Model({}), []
    advice = "the index and the shards come from different saves"
    for shard, names in names_by_shard.items():
        part, own = _read_shard(shard, files, options), set(names)
        for name in names:
            if name not in part.tensors and name not in part.refused and name not in part.skipped:
                raise SourceError(
                    f"{index.path} puts tensor {name!r} in {shard.path}, which lacks it; {advice}"
                )
        for name in [name for name in (*part.tensors, *part.refused) if name not in own]:
            strays.append(name)
            del (part.tensors if name in part.tensors else part.refused)[name]
        _add(model, part)
    if unlisted := [name for name in strays if name not in model.tensors and name not in model.refused]:
        raise SourceError(f"{index.path} does not list {name_some(unlisted)}, found in its shards; {advice}")
    if strays:
        model.notes.append(f"several files hold {name_some(strays)}; the index says which one counts")
    return model


def _read_shard(shard: Blob, files: SourceFiles, options: Options) -> Model:
    if files.remembered(shard, "is a pickle", _is_pickle):
        from streampack.formats.pytorch import reader as pytorch

        return pytorch.read(shard, files, options)
    return safetensors.read(shard, files, options)


def _is_pickle(shard: Blob) -> bool:
    head = shard.head(32)
    return (head.startswith(b"PK\x03\x04") or is_legacy(head)) and not is_safetensors(shard)


def _add(model: Model, part: Model) -> None:
    model.tensors |= part.tensors
    model.refused |= part.refused
    model.skipped |= part.skipped
    for key, text in part.metadata.items():
        if model.metadata.setdefault(key, text) != text:
            model.skipped[f"__metadata__.{key}"] = "the value of a later shard"


def read_weight_map(index: Blob) -> dict[str, list[str]]:
    """The tensor names that the index lists for each shard's path."""
    if index.size > safetensors.MAX_JSON_BYTES:
        raise SourceError(f"{index.path}: an index of {index.size} bytes is above the limit of 100 MB")
    weight_map = safetensors.parse_object(index, index.head(index.size), "index").get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise SourceError(
            f"{index.path}: unknown format; it is JSON, but has no weight_map of tensors to shards. "
            "Name the model's weights or its folder"
        )
    listed: dict[str, list[str]] = {}
    for name, location in weight_map.items():
        listed.setdefault(location, []).append(name)
    return listed
