"""Finding a SavedModel or a checkpoint from the path that the user gave."""

import codecs
import os
import re
from pathlib import Path, PureWindowsPath

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.formats.choosing import only_one
from streampack.storage.remote.urls import Url, names_in

SAVED_MODEL, INDEX = "saved_model.pb", ".index"
# A training folder has this text file, which names its latest checkpoint.
_STATE = "checkpoint"
_LATEST = re.compile(
    rb'^model_checkpoint_path: *"((?:[^"\\\n]|\\[0-3][0-7]{2}|\\["\'\\nrt])*)"', re.MULTILINE
)
_LONGEST_STATE = 16 << 20  # bytes
_SHARD = r"\.data-\d{5,}-of-\d{5,}"


def is_saved_model(file: Blob) -> bool:
    """It starts with the version of its schema, which is 1, and the tag of a graph."""
    return file.head(3) == b"\x08\x01\x12"


def saved_model_in(path: Path) -> list[Path]:
    return [path / SAVED_MODEL] if path.is_dir() and SAVED_MODEL in names_in(path) else []


def is_index(file: Blob) -> bool:
    """By its name, which also leads to its data files. So a damaged one gets a fitting message."""
    return file.path.endswith(INDEX)


def index_of(path: Path) -> list[Path]:
    """The index of the checkpoint that this is the folder, the prefix or a file of."""
    if path.is_dir():
        return _index_in(path)
    if isinstance(path, Url):  # Each guess would take a request.
        return []
    if path.name == _STATE and path.is_file():
        return _latest(path.parent)
    prefix = re.sub(rf"(\.meta|{_SHARD})$", "", str(path))
    is_part_or_prefix = prefix != str(path) or not os.path.lexists(path)
    return [Path(prefix + INDEX)] if is_part_or_prefix and os.path.isfile(prefix + INDEX) else []


def _index_in(folder: Path) -> list[Path]:
    names = names_in(folder)
    prefixes = {match[1] for name in names if (match := re.fullmatch(rf"([^.].*){_SHARD}", name))}
    if not prefixes:
        return []
    if _STATE in names and (latest := _latest(folder)):
        return latest
    indexes = sorted({prefix + INDEX for prefix in prefixes}.intersection(names))
    return [folder / only_one(folder, indexes)] if indexes else []


def _latest(folder: Path) -> list[Path]:
    state = folder / _STATE
    if not state.is_file() or state.stat().st_size > _LONGEST_STATE:
        return []
    if not (match := _LATEST.search(state.read_bytes())):
        return []
    # The path may be one of the machine that trained, so only its last part counts.
    prefix = PureWindowsPath(os.fsdecode(codecs.decode(match[1], "unicode_escape").encode("latin-1"))).name
    if prefix + INDEX not in names_in(folder):
        raise SourceError(
            f"{folder / (prefix + INDEX)} is missing, which {state} names as the latest checkpoint; "
            "name the .index file that you want"
        )
    return [folder / (prefix + INDEX)]
