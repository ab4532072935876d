"""Telling the user when what was read is not all of the model, or is not the model at all."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from streampack.core.errors import SourceError, name_some
from streampack.core.model import Model
from streampack.formats.huggingface import naming, shards
from streampack.formats.huggingface.locate import weight_files
from streampack.formats.zarr import store
from streampack.storage.files import current_stamp
from streampack.storage.remote.urls import Url, can_list, names_in
from streampack.storage.sources import SourceFiles

# The names that torch.optim gives to its state, and those under which trainers save the generators' state.
_OPTIMIZER_STATE = re.compile(
    r"(^|\.)(exp_(avg|inf)\w*|max_exp_avg_sq|momentum_buffer|square_avg|param_groups\..*|state\.\d+\.\w+)$"
)
_OPTIMIZER_WORDS = "exp_", "momentum_buffer", "square_avg", "param_groups.", "state."
_RANDOM_STATE = re.compile(r"(cpu|cuda|torch|torch_(cuda_)?manual_seed|\w*rng\w*)(\.\w+)*")
_MAX_FILES_SHOWN = 8
_ADAPTER = re.compile(r"[._]lora[._](A|B|up|down|embedding_[AB])\b")


def notes_on_choice(source: Path, first: Path, files: SourceFiles, model: Model) -> list[str]:
    """`first` is the file that `source` led to. A folder with only training state is refused."""
    state = _training_state(model)
    if state and len(state) == len(model.tensors) and source.is_dir():
        raise SourceError(f"{source} is a folder with no model in it, only training state ({first.name!r})")
    notes = []
    if state and len(state) < len(model.tensors):
        notes.append(f"{name_some(state)} are training state; --subtree or --exclude leaves it out")
    elif state or naming.is_training_state(first.name):
        notes.append(f"{first.name!r} is training state, not a model")
    if naming.SHARDING_INFO in model.metadata:
        notes.append(
            f"{first.name!r} is of a distributed checkpoint, and may hold only a slice of each tensor"
        )
    with suppress(OSError):
        notes += _of_folder(source, first, files) if source.is_dir() else _of_file(source, files)
    return notes


def is_adapter(first: Path, model: Model) -> bool:
    return first.name.lower().startswith("adapter_model.") or (
        bool(model.tensors)
        and all(_ADAPTER.search(name) or name.endswith(".alpha") for name in model.tensors)
    )


def _training_state(model: Model) -> list[str]:
    if model.graph:
        return []
    # One look at all names is much quicker than the pattern on each.
    text = "\n".join(model.tensors)
    may_have_optimizer = any(word in text for word in _OPTIMIZER_WORDS)
    return [
        name
        for name, tensor in model.tensors.items()
        if (
            _RANDOM_STATE.fullmatch(name)
            if tensor.dtype.name == "uint8"
            else may_have_optimizer and _OPTIMIZER_STATE.search(name)
        )
    ]


def _of_folder(folder: Path, first: Path, files: SourceFiles) -> Iterator[str]:
    read = files.identities()
    left_out = [
        str(path.relative_to(folder))
        for path in weight_files(folder)
        if (stamp := current_stamp(path)) is None or stamp.identity not in read
    ]
    if left_out:
        # Files beside the model come before those in subfolders.
        listed = name_some(sorted(left_out, key=lambda name: os.sep in name), _MAX_FILES_SHOWN)
        yield f"read {os.path.relpath(first, folder)!r}, and left out {listed}"
    if isinstance(folder, Url):
        return
    parent = Path(os.path.abspath(folder)).parent
    if store.has_metadata(os.listdir(folder)) and store.has_metadata(os.listdir(parent)):
        yield f"{folder} is one part of the zarr store {parent}; name that to convert all of it"
    elif (parent / "model_index.json").is_file() or (parent / "modules.json").is_file():
        yield f"{folder} is one component of the model in {parent}"
    yield from _of_rank(folder)


def _of_file(path: Path, files: SourceFiles) -> Iterator[str]:
    if path.name in store.METADATA_NAMES:
        yield from _of_folder(path.parent, path, files)
        return
    names, shard = names_in(path.parent) if can_list(path.parent) else [], naming.shard(path.name)
    piece = f"{path.name!r} is one piece of a larger model"
    if index := _listing_index(path, names):
        yield f"{piece}; name {index!r} to convert all of it"
    elif shard and (shard.total != 1 or int(shard.digits) == 0):
        yield f"{piece}; name its folder to convert all of it"
    elif others := naming.other_ranks(path.name, names) or naming.other_parts(path.name, names):
        yield f"{piece}, with {name_some(others)}"
    else:
        yield from _of_rank(path.parent)


def _of_rank(folder: Path) -> Iterator[str]:
    """A note if the folder holds one process's part of the model, as Megatron saves it."""
    folder = Path(os.path.abspath(folder))
    if "rank" in folder.name and (
        others := naming.other_ranks(folder.name, sorted(os.listdir(folder.parent)))
    ):
        yield f"{folder.name!r} is one piece of a larger model, with {name_some(others)}"


def _listing_index(path: Path, names: list[str]) -> str | None:
    """The name of an index beside the file that lists it among several shards. Damaged ones are ignored."""
    for name in naming.indexes(names, path.suffix.lower()):
        with suppress(SourceError):
            listed = shards.read_weight_map(SourceFiles().open(path.with_name(name)))
            if path.name in listed and len(listed) > 1:
                return name
    return None
