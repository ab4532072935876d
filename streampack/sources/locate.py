"""From the path that the user gave to the files where reading starts. Opens no file."""

import os
import re
from pathlib import Path

from streampack.errors import SourceError, name_some, os_errors_as

_NUMBERED_SHARD = re.compile(r"(.+-)(\d{5})(-of-(\d{5})\.safetensors)", re.IGNORECASE)


def entry_files(path: Path) -> list[Path]:
    """The path itself; or for a folder its index, its safetensors shards, or its one ONNX file."""
    with os_errors_as(SourceError, f"cannot read {path}"):
        if not path.is_dir():
            return [path]
        # Dot files are editors' and writers' temporaries, or macOS resource forks.
        names = sorted(name for name in os.listdir(path) if not name.startswith("."))

    def ending(suffix: str) -> list[str]:
        return [name for name in names if name.lower().endswith(suffix)]

    indexes, shards, graphs = ending(".safetensors.index.json"), ending(".safetensors"), ending(".onnx")
    models = [*(indexes or shards[:1]), *graphs]
    if not models:
        raise SourceError(f"{path} is a folder with no safetensors or ONNX file in it; name the model's file")
    if len(models) > 1:
        raise SourceError(f"{path} holds several models ({name_some(models)}); name the file that you want")
    if indexes or graphs:
        # A save in one file leaves the shards of the save before it, and the other way round.
        rivals = [name for name in shards if f"{name}.index.json".lower() == models[0].lower()]
        return [path / name for name in (models[0], *rivals)]
    _refuse_gaps(path, shards)
    return [path / name for name in shards]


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
