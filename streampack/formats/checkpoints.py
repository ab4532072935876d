"""A glob or a trainer's output folder as a path, which stands for its last complete checkpoint."""

import fnmatch
import glob
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from streampack.core.blobs import Stamp
from streampack.core.errors import (
    NoCheckpointError,
    NoModelError,
    SourceError,
    UnreachableError,
    os_errors_as,
)
from streampack.core.options import Options
from streampack.formats import sources
from streampack.formats.huggingface import trainer
from streampack.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG
from streampack.formats.pytorch import METADATA
from streampack.formats.sources import Source
from streampack.storage.files import current_stamp
from streampack.storage.remote.hosts import snapshot
from streampack.storage.remote.urls import Url, lexists, names_in

Locate = Callable[[Path], Source]
_MAGIC = re.compile(r"[*?\[]")
# A writer gives a file or a folder such a name until it is whole.
_UNFINISHED = re.compile(r".*[._-](tmp|temp|partial|part|incomplete)|tmp[._-].*", re.IGNORECASE)


def find(path: Path, locate: Locate = sources.locate, output: Path | None = None) -> Source:
    """A path that exists is never a glob. The build's own `output` is never a match."""
    found = _find(path, locate, output)
    # A trainer deletes a checkpoint once a later one is complete. If it is still the last, it was seen whole.
    while found.series and (again := _find(path, locate, output))._replace(notes=found.notes) != found:
        found = again
    return found


def _find(path: Path, locate: Locate, output: Path | None) -> Source:
    with os_errors_as(SourceError, f"cannot read {path}"):
        if _MAGIC.search(str(path)) and not lexists(path):
            matches = _matches(path)
            own = output and os.path.abspath(output)
            return _last_complete(path, [match for match in matches if os.path.abspath(match) != own], locate)
        checkpoints = trainer.checkpoints_in(path) if path.is_dir() else []
        try:
            own_model = locate(path)
        except NoModelError:
            if not checkpoints:
                raise
            return _last_complete(path, checkpoints, locate)
        return _beside_checkpoints(own_model, checkpoints, locate) if checkpoints else own_model


def _matches(pattern: Path) -> list[Path]:
    """The part of the path that exists is taken as it is, even with brackets in it."""
    if not isinstance(pattern, Url):
        root = next(folder for folder in pattern.parents if os.path.lexists(folder))
        return [root / name for name in glob.glob(str(pattern.relative_to(root)), root_dir=root)]
    folders = _matches(pattern.parent) if _MAGIC.search(str(pattern.parent)) else [pattern.parent]
    return [
        folder / name
        for folder in folders
        if folder.is_dir()
        for name in fnmatch.filter(names_in(folder), pattern.name)
    ]


def _beside_checkpoints(own: Source, checkpoints: list[Path], locate: Locate) -> Source:
    """A trainer's folder keeps the final save of one run while the next run adds checkpoints."""
    with suppress(SourceError):
        last = _last_complete(own.path, checkpoints, locate)
        saved, later = (current_stamp(source.entries[0]) for source in (own, last))
        if locate is sources.locate_adapter and saved and later and later.mtime_ns > saved.mtime_ns:
            return last
    glob_of_all = shlex.quote(str(own.path / "checkpoint-*"))
    return own._replace(
        notes=[f"took {own.entries[0]}; to take the last checkpoint beside it, name {glob_of_all}"]
    )


def _last_complete(series: Path, matches: list[Path], locate: Locate) -> Source:
    if not matches:
        raise NoCheckpointError(f"{series} is missing, and matches nothing as a glob")
    is_trainers = trainer.has_saved(map(trainer.checkpoint_of, matches))
    passed_over = []
    for match in sorted(matches, key=_natural_order, reverse=True):
        checkpoint = trainer.checkpoint_of(match)
        if cause := trainer.why_incomplete(checkpoint) if is_trainers else _why_unreadable(match, locate):
            snapshot().raise_any_outage()
            passed_over.append(f"{match}: {cause}")
            continue
        notes = [f"passed over {what}" for what in passed_over[:1]]
        return _find(match, locate, None)._replace(series=series, notes=[f"took {match}", *notes])
    raise NoCheckpointError(f"{series} has no complete checkpoint yet ({passed_over[0]})")


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def _why_unreadable(path: Path, locate: Locate) -> str | None:
    """Without a trainer's state, a checkpoint counts as complete once all its headers can be read."""
    if _UNFINISHED.fullmatch(path.name):
        return "its name marks it as unfinished"
    try:
        source = _find(path, locate, None)
    except UnreachableError:
        raise
    except SourceError as error:
        return str(error)
    stamps = [current_stamp(entry) for entry in source.entries]
    with suppress(OSError):
        stamps += (
            [current_stamp(inner) for inner in source.entries[0].parent.iterdir()] if path.is_dir() else []
        )
    # A cause can lie in files that are not stamped here, so only success is remembered.
    try:
        _read_headers(source.path, locate, tuple(stamps))
    except UnreachableError:
        raise
    except SourceError as error:
        return str(error)
    return None


@lru_cache(maxsize=16)
def _read_headers(path: Path, locate: Locate, stamps: tuple[Stamp | None, ...]) -> None:
    """Watch mode asks every second."""
    from streampack.formats.huggingface.config import read_json
    from streampack.storage.sources import SourceFiles

    model = sources.read_tensors(locate(path), SourceFiles(), Options())
    for name in model.assets.keys() & {CONFIG, ADAPTER_CONFIG}:
        read_json(model.assets[name])


def written_last(source: Source) -> Path | None:
    """The file with which a save of this source ends, if its writer has such a rule."""
    checkpoint = trainer.checkpoint_of(source.path)
    if source.series and trainer.is_checkpoint(checkpoint.name):
        return checkpoint / trainer.STATE
    return source.entries[0] if source.entries[0].name == METADATA else None


def candidates(series: Path) -> Iterator[Path]:
    """The places where a later checkpoint can appear or be completed, unseen by the series' folder."""
    if series.is_dir():
        yield from trainer.checkpoints_in(series)
        return
    root = next(folder for folder in series.absolute().parents if folder.exists())
    pattern = series.absolute().relative_to(root)
    for part in (pattern, *pattern.parents[:-1]):
        yield from (root / name for name in glob.glob(str(part), root_dir=root))
