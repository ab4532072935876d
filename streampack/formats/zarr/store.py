"""Finding the arrays of a zarr store. Consolidated metadata can be stale, so the folders decide."""

import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from streampack.core.blobs import Stamp
from streampack.core.errors import SourceError
from streampack.formats import unread
from streampack.formats.choosing import only_one
from streampack.pack.folder import MANIFEST_SUFFIX, is_output

# Where a folder has both, zarr takes the first.
METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")
MAX_METADATA = 100_000_000
_MAX_DEPTH = 100
_MAX_FOLDERS = 1_000_000
_FOLDERS_TO_GUESS_FROM = 200
_CHUNK_NAME = re.compile(r"(c\.)?\d+(\.\d+)*|c")


def locate(path: Path) -> list[Path]:
    """Find the arrays of a store. `path` is the store, a folder that holds it, or its metadata file."""
    if not path.is_dir():
        return find_arrays(path.parent) if path.name in METADATA_NAMES else []
    names = sorted(os.listdir(path))
    if has_metadata(names):
        return find_arrays(path)
    holding = [name for name in names if not name.startswith(".") and holds_arrays(path / name)]
    if holding and all(name.lower().endswith(".zarr") for name in holding):
        return find_arrays(path / only_one(path, holding))
    return find_arrays(path) if holding else []


def has_metadata(names: list[str]) -> bool:
    return any(name in names for name in METADATA_NAMES)


def holds_arrays(folder: Path) -> bool:
    """Whether the folder or one below it has metadata. A store's root need not have any."""
    for _, folders, files in islice(os.walk(folder), _FOLDERS_TO_GUESS_FROM):
        if has_metadata(files):
            return True
        if is_output([*folders, *files]):
            folders.clear()
    return False


def is_node(folder: Path) -> bool:
    return folder.suffix.lower() == ".zarr" or any((folder / name).is_file() for name in METADATA_NAMES)


def find_arrays(root: Path) -> list[Path]:
    """Returns the root, which the arrays' names are relative to, and then each array's metadata file."""
    # While a build replaces several arrays of its store, the root has no metadata.
    is_ours = root.suffix == ".zarr" and root.with_suffix(MANIFEST_SUFFIX).exists()
    if is_ours and not has_metadata(os.listdir(root)):
        raise SourceError(
            f"{root} is incomplete: its build is running or was killed; wait, or build it again"
        )
    seen: set[tuple[int, int]] = set()

    def visit(folder: Path, depth: int) -> Iterator[Path]:
        if depth > _MAX_DEPTH or len(seen) > _MAX_FOLDERS:
            raise SourceError(
                f"{root} is above the limit of {_MAX_FOLDERS:,} folders, or of {_MAX_DEPTH} levels of nesting"
            )
        if (identity := Stamp.of(folder.stat()).identity) in seen:
            raise SourceError(f"{folder} leads, through a link, to a folder that is in the store already")
        seen.add(identity)
        if document := _array_metadata(folder):
            yield document
            return
        names = sorted(os.listdir(folder))
        unread.refuse(folder, names, unread.ORBAX)
        if depth and (is_output(names) or folder.name.startswith(".")) and not has_metadata(names):
            return
        for path in (folder / name for name in names):
            if path.is_dir():
                yield from visit(path, depth + 1)
            elif _CHUNK_NAME.fullmatch(path.name) or not path.exists():
                what = "is a chunk of an array without metadata" if path.exists() else "is a broken link"
                raise SourceError(f"{path} {what}; the store is incomplete")

    if not (documents := list(visit(root, 0))):
        raise SourceError(f"{root} is a zarr store with no array in it")
    return [root, *documents]


def _array_metadata(folder: Path) -> Path | None:
    if os.path.lexists(document := folder / "zarr.json"):
        return None if metadata_of(document).get("node_type") == "group" else document
    return document if os.path.lexists(document := folder / ".zarray") else None


def metadata_of(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > MAX_METADATA:
        raise SourceError(f"{path} is not a regular file, or is above the limit of 100 MB")
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise SourceError(f"{path} is a Git LFS pointer, not the file itself; run 'git lfs pull'")
    try:
        return dict(json.loads(content).items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise SourceError(f"{path} is truncated or not a JSON object ({error})") from None
