"""Choosing the model among the files of a folder, as the library that wrote it would."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from streampack.core.errors import NoModelError, SourceError, name_some
from streampack.formats import unread
from streampack.formats.choosing import only_one
from streampack.formats.huggingface import naming
from streampack.formats.huggingface.naming import CHECKPOINTS, ending
from streampack.formats.pytorch import metadata_files
from streampack.formats.zarr import store
from streampack.pack.folder import is_output
from streampack.pack.single_files import records_folder
from streampack.storage.remote.urls import Url, names_in, path_of

_MAX_DEPTH, _MAX_FOLDERS = 3, 200
_BESIDE_A_SAVED_MODEL = "fingerprint.pb", "keras_metadata.pb", "saved_model_debug_info.pb"


def locate(path: Path) -> list[Path]:
    """The files to read in a folder: an index, a set of shards, or a single model."""
    if not path.is_dir():
        return []
    present = names_in(path)
    unread.refuse(path, present, unread.ORBAX)
    if store.has_metadata(present):
        return []
    # Dot files are editors' and writers' temporaries, or macOS resource forks.
    names = [name for name in present if not name.startswith(".") and not naming.is_training_state(name)]
    if not (found := _exported(path, names)):
        if "saved_model.pb" in names:  # TensorFlow's format takes this folder.
            return []
        unread.refuse(path, names, unread.OTHER_SAVED_MODEL)
        if distributed := _distributed(path, names):
            return distributed
        if found := _checkpoint(path, names):
            only_one(
                path,
                [
                    found[0],
                    *(name for name in names if not isinstance(path, Url) and store.is_node(path / name)),
                ],
            )
    return [path / name for name in found]


def weight_files(folder: Path) -> Iterator[Path]:
    """The files that could hold a model, in the folder and a few levels down, except training state."""
    for parent, folders, names in islice(_walk(folder), _MAX_FOLDERS):
        is_below = parent != str(folder)
        if store.has_metadata(names) or (is_below and is_output([*folders, *names])):
            folders.clear()
            continue
        is_deepest = len(path_of(parent).relative_to(folder).parts) == _MAX_DEPTH
        folders[:] = [] if is_deepest else sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            could_be = ending([name], ".safetensors", ".onnx", ".gguf", *CHECKPOINTS) or unread.by_name(name)
            is_candidate = could_be and not name.startswith(".") and not naming.is_training_state(name)
            is_candidate = is_candidate and name not in _BESIDE_A_SAVED_MODEL
            if is_candidate and not os.path.isdir(records_folder(path := path_of(parent) / name)):
                yield path


def _walk(folder: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """On a server each folder takes a request, so only the first is listed."""
    if not isinstance(folder, Url):
        yield from os.walk(folder)
    elif listed := folder.listing():
        yield str(folder), [], [name for name, is_folder in listed.items() if not is_folder]


def _exported(folder: Path, names: list[str]) -> list[str]:
    """safetensors and ONNX come before checkpoints, unless they are side files of a standard checkpoint."""
    shards, graphs = ending(names, ".safetensors"), ending(names, ".onnx")
    indexes = naming.indexes(names, ".safetensors")
    has_config = "config.json" in names
    if has_config and (named := _named_in_config(folder)):
        return [named]
    if standard := _standard(names, naming.STANDARD_SAFETENSORS):
        # Without config.json no library's order applies, so two standard saves are ambiguous.
        return (
            [_first_or_its_index(folder, standard)]
            if has_config
            else _with_its_single_file(folder, standard, graphs)
        )
    series = [name for name in shards if naming.shard(name)]
    if _standard(names, naming.STANDARD_PICKLES):
        shards = [] if has_config else series
    elif has_config and series:
        shards = series
    elif _with_standard_stems(ending(names, ".bin")):
        shards = _with_standard_stems(shards) or series
    elif has_config or "adapter_config.json" in names:
        shards = _with_standard_stems(shards) or shards
    return _one_model(folder, indexes, shards, graphs)


def _distributed(folder: Path, names: list[str]) -> list[Path]:
    """Beside a distributed checkpoint, only a file with a standard name is the model."""
    if _standard(names, naming.STANDARD_PICKLES):
        return []
    inner = (folder / naming.FSDP_FOLDER,) if naming.FSDP_FOLDER in names else ()
    return next(filter(None, map(metadata_files, (folder, *inner))), [])


def _checkpoint(folder: Path, names: list[str]) -> list[str]:
    if standard := _standard(names, naming.STANDARD_PICKLES):
        return standard[:1] if "config.json" in names else _with_its_single_file(folder, standard, [])
    indexes = naming.indexes(names, *CHECKPOINTS)
    found = [name for name in ending(names, *CHECKPOINTS) if not (folder / name).is_dir()]
    for stem in ("pytorch_model", "diffusion_pytorch_model", "adapter_model"):
        found = [name for name in found if name.lower().startswith(stem)] or found
    if found and not indexes and (others := naming.other_ranks(found[0], found)):
        raise SourceError(
            f"{folder} holds the pieces of several processes ({name_some([found[0], *others])}); "
            "join them with the tools of the framework that saved them"
        )
    is_series = indexes or naming.is_one_series(found)
    return _one_model(folder, indexes, found if is_series else [], [] if is_series else found)


def _standard(names: list[str], wanted: tuple[str, ...]) -> list[str]:
    """The names that are in `wanted`, ignoring case, in its order. An exact match comes first."""
    found = [name for name in names if name.lower() in wanted]
    return sorted(found, key=lambda name: (wanted.index(name.lower()), name != name.lower()))


def _with_standard_stems(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().partition(".")[0] in naming.STANDARD_STEMS]


def _first_or_its_index(folder: Path, standard: list[str]) -> str:
    """The first standard file, or its index if that lists it as one of the shards."""
    first, index = standard[0], f"{standard[0]}.index.json"
    weight_map = _setting(folder / index, "weight_map") if index in standard else None
    return index if isinstance(weight_map, dict) and first in weight_map.values() else first


def _named_in_config(folder: Path) -> str | None:
    name = _setting(folder / "config.json", "transformers_weights")
    is_inside = isinstance(name, str) and not os.path.isabs(name) and ".." not in Path(name).parts
    return str(name) if is_inside else None


def _setting(path: Path, key: str) -> object:
    """A key's value in a JSON file, or None. A damaged file is no error, since it is not the source."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        if path.is_file() and path.stat().st_size <= store.MAX_METADATA:
            return json.loads(path.read_bytes()).get(key)
    return None


def _with_its_single_file(folder: Path, standard: list[str], others: list[str]) -> list[str]:
    """The one model among these names, followed by any single file that an index is named after.

    That file may be a shard of the index or a second model. The reader of the index finds out which.
    """
    indexes = ending(standard, ".json")
    singles = [name for name in standard if f"{name}.index.json".lower() in map(str.lower, indexes)]
    return [only_one(folder, [*(name for name in standard if name not in singles), *others]), *singles]


def _one_model(folder: Path, indexes: list[str], shards: list[str], singles: list[str]) -> list[str]:
    if indexes or singles:
        chosen = only_one(folder, [*(indexes or shards[:1]), *singles])
        # A single-file save and a sharded save do not delete each other's files. So a file that the index is
        # named after is passed on, and the reader checks that the index lists it.
        return [chosen, *(name for name in shards if f"{name}.index.json".lower() == chosen.lower())]
    if missing := naming.missing_shard(shards):
        raise SourceError(f"the shard {folder / missing} is missing")
    return shards


def no_model(folder: Path) -> SourceError:
    """The error for a folder without a model, which says what the folder holds instead."""
    found = list(weight_files(folder))
    for path in found:
        if (kind := unread.by_name(path.name)) and (path.parent == folder or kind is unread.ORBAX):
            return kind.refusal(path.parent if kind is unread.ORBAX else path)
    state = [name for name in names_in(folder) if naming.is_training_state(name)]
    below = list(
        dict.fromkeys(str(path.parent.relative_to(folder)) for path in found if path.parent != folder)
    )
    return NoModelError(
        f"{folder} is a folder with no model in it"
        + (f", only training state ({name_some(state)})" if state else "")
        + (f"; name one of its folders: {name_some(below)}" if below else "; name the model's file")
    )
