"""From the path that the user gave to the files where reading starts."""

import os
import re
from pathlib import Path

from streampack.errors import SourceError, name_some, os_errors_as
from streampack.sources import store

_NUMBERED_SHARD = re.compile(r"(.+-)(\d{5})(-of-(\d{5})\.(?:safetensors|bin|pt|pth))", re.IGNORECASE)
FREEZING = (
    "freeze it with tensorflow.python.framework.convert_to_constants.convert_variables_to_constants_v2, "
    "and save the result's graph"
)
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".npz", ".npy", ".pb", ".pbtxt")


def entry_files(path: Path) -> list[Path]:
    """The path itself; or for a folder its index, its shards, its one model or its arrays' metadata."""
    with os_errors_as(SourceError, f"cannot read {path}"):
        if not path.is_dir():
            _refuse_distributed(path, [path.name])
            return store.find_arrays(path.parent) if path.name in store.METADATA_NAMES else [path]
        present = sorted(os.listdir(path))
        store.refuse_orbax(path, present)
        if store.has_metadata(present):
            return store.find_arrays(path)
        # Dot files are editors' and writers' temporaries, or macOS resource forks.
        names = [name for name in present if not name.startswith(".")]
        if found := _exported(path, names):
            return [path / name for name in found]
        _refuse_distributed(path, names)
        if {"saved_model.pb", "saved_model.pbtxt"} & set(names):
            raise saved_model_refusal(path)
        stores = [name for name in names if store.is_node(path / name)]
        if found := _checkpoint(path, names):
            _one_model(path, [], [], [found[0], *stores])
            return [path / name for name in found]
        holding = [name for name in names if store.holds_arrays(path / name)]
        if holding and holding == _ending(holding, ".zarr"):
            return store.find_arrays(path / _one_model(path, [], [], holding)[0])
        if holding:
            return store.find_arrays(path)
    raise SourceError(f"{path} is a folder with no model in it; name the model's file")


def saved_model_refusal(path: str | Path) -> SourceError:
    return SourceError(f"{path} is a SavedModel, whose weights are not in its graph; {FREEZING}")


def _refuse_distributed(path: Path, names: list[str]) -> None:
    if _ending(names, ".distcp"):
        raise SourceError(
            f"{path} is, or is part of, a distributed PyTorch checkpoint; join it with "
            "torch.distributed.checkpoint.format_utils.dcp_to_torch_save"
        )


def _ending(names: list[str], *suffixes: str) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def _exported(folder: Path, names: list[str]) -> list[str]:
    shards = _ending(names, ".safetensors")
    return _one_model(folder, _ending(names, ".safetensors.index.json"), shards, _ending(names, ".onnx"))


def _checkpoint(folder: Path, names: list[str]) -> list[str]:
    """Hugging Face's trainer leaves its optimizer and its arguments beside pytorch_model.bin."""
    indexes = _ending(names, *(f"{suffix}.index.json" for suffix in _CHECKPOINTS))
    found = [name for name in _ending(names, *_CHECKPOINTS) if not (folder / name).is_dir()]
    found = [name for name in found if name.lower().startswith("pytorch_model")] or found
    is_series = indexes or is_one_series(found)
    return _one_model(folder, indexes, found if is_series else [], [] if is_series else found)


def _one_model(folder: Path, indexes: list[str], shards: list[str], singles: list[str]) -> list[str]:
    models = [*(indexes or shards[:1]), *singles]
    if len(models) > 1:
        raise SourceError(f"{folder} holds several models ({name_some(models)}); name the file that you want")
    if indexes or singles:
        # A save in one file leaves the shards of the save before it, and the other way round.
        return [models[0], *(name for name in shards if f"{name}.index.json".lower() == models[0].lower())]
    _refuse_gaps(folder, shards)
    return shards


def is_one_series(names: list[str]) -> bool:
    matches = [_NUMBERED_SHARD.fullmatch(name.lower()) for name in names]
    return len({match and (match[1], match[3]) for match in matches}) == 1 and all(matches)


def _refuse_gaps(folder: Path, shards: list[str]) -> None:
    """Without an index, only the names tell that a shard is missing."""
    present = {name.lower() for name in shards}
    series = {
        (match[1], match[3], int(match[4])) for name in shards if (match := _NUMBERED_SHARD.fullmatch(name))
    }
    for prefix, suffix, total in sorted(series):
        names = [f"{prefix}{number:05}{suffix}" for number in range(total + 1)]
        # Numbering starts at 1, or now and then at 0.
        for name in names[:-1] if names[0].lower() in present else names[1:]:
            if name.lower() not in present:
                raise SourceError(f"the shard {folder / name} is missing")
