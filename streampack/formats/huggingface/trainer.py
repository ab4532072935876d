"""The output folder of transformers' Trainer, which fills each checkpoint under its final name."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from streampack.core.blobs import Stamp
from streampack.storage.files import current_stamp
from streampack.storage.remote.urls import names_in

# The last file that a save writes. It is written in place.
STATE = "trainer_state.json"
_ARGUMENTS, _INCOMPLETE = "training_args.bin", "checkpoint-is-incomplete.txt"
_CHECKPOINT = re.compile(r"checkpoint-\d+", re.IGNORECASE)


def checkpoints_in(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder) if is_checkpoint(name) and (folder / name).is_dir()]


def is_checkpoint(name: str) -> bool:
    return _CHECKPOINT.fullmatch(name) is not None


def checkpoint_of(path: Path) -> Path:
    """A path can also name a checkpoint's file, or the folder of one of its adapters."""
    return next((folder for folder in (path, *path.parents[:2]) if is_checkpoint(folder.name)), path)


def has_saved(checkpoints: Iterable[Path]) -> bool:
    """Whether these are a Trainer's. Other training loops use the same names, and write no state."""
    # save_model also writes the arguments, into a folder of any name, and no state follows those.
    return any(
        (folder / name).exists()
        for folder in checkpoints
        for name in ((STATE, _ARGUMENTS, _INCOMPLETE) if is_checkpoint(folder.name) else (STATE,))
    )


def why_incomplete(checkpoint: Path) -> str | None:
    if (checkpoint / _INCOMPLETE).exists():
        return f"it has a {_INCOMPLETE}"
    if (stamp := current_stamp(checkpoint / STATE)) is None:
        return f"it has no {STATE}"
    return None if _parses(checkpoint / STATE, stamp) else f"its {STATE} is unfinished"


@lru_cache(maxsize=16)
def _parses(path: Path, stamp: Stamp) -> bool:
    """Watch mode asks every second, and the file holds the whole log."""
    try:
        return path.is_file() and isinstance(json.loads(path.read_bytes()), dict)
    except (OSError, ValueError, RecursionError):
        return False
