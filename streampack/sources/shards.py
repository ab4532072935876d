"""A checkpoint in several files, safetensors or PyTorch: with an index, or as a folder of shards."""

import os
from collections.abc import Sequence

from streampack.errors import SourceError, name_some
from streampack.model.files import InputFile
from streampack.model.model import Model
from streampack.options import Options
from streampack.sources import safetensors
from streampack.sources.detect import shard_format
from streampack.sources.files import SourceFiles
from streampack.sources.locate import is_one_series


def read_folder(entries: Sequence[InputFile], files: SourceFiles, options: Options) -> Model:
    """Shards without an index; or an index, and the single file that it is named after."""
    names = [os.path.basename(entry.path) for entry in entries]
    if names[0].lower().endswith(".json"):
        model = read_index(entries[0], files, options)
        if not set(entries[1:]) <= {tensor.source.file for tensor in model.tensors.values()}:
            folder = os.path.dirname(entries[0].path) or os.curdir
            raise SourceError(
                f"{folder} holds several models ({name_some(names)}); name the file that you want"
            )
        return model
    model, _ = _read_shards(entries, files, options)
    if not is_one_series(names):
        model.notes.append(f"{name_some(names)} were read as one model; name a file to read it alone")
    return model


def read_index(index: InputFile, files: SourceFiles, options: Options) -> Model:
    listed = files.remembered(index, "index", _read_weight_map)
    shards = {location: files.open_beside(index, location, "a shard") for location in sorted(listed)}
    model, homes = _read_shards(list(dict.fromkeys(shards.values())), files, options)
    advice = "the index and the shards come from different saves"
    for location, names in listed.items():
        for name in names:
            if homes.pop(name, None) != shards[location] and name not in model.skipped:
                raise SourceError(
                    f"{index.path} puts tensor {name!r} in {location}, which lacks it; {advice}"
                )
    if homes:
        raise SourceError(
            f"{index.path} does not list {name_some(list(homes))}, found in its shards; {advice}"
        )
    return model


def _read_shards(
    shards: Sequence[InputFile], files: SourceFiles, options: Options
) -> tuple[Model, dict[str, InputFile]]:
    """Also the shard of each name."""
    model = Model({})
    homes: dict[str, InputFile] = {}
    for shard in shards:
        if files.remembered(shard, "shard format", shard_format) == "pytorch":
            from streampack.sources import pytorch

            part = pytorch.read(shard, files, options)
        else:
            part = safetensors.read(shard, files, options)
        names = dict.fromkeys((*part.tensors, *part.refused), shard)
        for name in filter(homes.__contains__, names):
            if homes[name] != shard:
                raise SourceError(
                    f"tensor {name!r} is in both {homes[name].path} and {shard.path}; "
                    "name the one file or index that you want"
                )
        homes |= names
        model.tensors |= part.tensors
        model.refused |= part.refused
        model.skipped |= part.skipped
        for key, text in part.metadata.items():
            if model.metadata.setdefault(key, text) != text:
                model.skipped[f"__metadata__.{key}"] = "the value of a later shard"
    return model, homes


def _read_weight_map(index: InputFile) -> dict[str, list[str]]:
    """The names in each shard."""
    if index.size > safetensors.MAX_JSON_BYTES:
        raise SourceError(f"{index.path}: an index of {index.size} bytes is above the limit of 100 MB")
    weight_map = safetensors.parse_object(index, index.head(index.size), "index").get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise SourceError(
            f"{index.path}: unknown format; it is JSON, but has no weight_map of tensors to shards"
        )
    listed: dict[str, list[str]] = {}
    for name, location in weight_map.items():
        listed.setdefault(location, []).append(name)
    return listed
