"""The manifest that a delta brings. Anyone can write one, and it decides which files are written."""

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from google.protobuf.message import DecodeError

from streampack.core import dtypes
from streampack.core.errors import DeltaError
from streampack.core.parsers import MAX_ALIGN
from streampack.pack.containers import extents_by_file
from streampack.pack.datafile import MARK_SIZE
from streampack.pack.folder import (
    DATA_NAME,
    MANIFEST_SUFFIX,
    TEMPORARY_PREFIX,
    check_encodable,
    is_data_name,
    subfolders,
)
from streampack.pack.manifest import has_data_file, is_consistent
from streampack.pack.manifest_pb2 import Extent, Manifest
from streampack.pack.single_files import ABOVE, output_of
from streampack.updates import naming
from streampack.updates.deltafile import MalformedError

_MOST_AXES = 64
# In bytes. A longer name would only fail at its rename, which is after the commit.
_LONGEST_PART, _LONGEST_NAME = 255, 3000


def largest_manifest(old_size: int, delta_size: int) -> int:
    """A manifest is held in memory. Its hashes do not compress, so a real one stays far below this."""
    return min((2 << 30) - 1, (64 << 20) + 2 * old_size + 64 * delta_size)


def parse(content: bytes, folder: Path, tag: str, delta: Path) -> Manifest:
    """With the names that its files have in this folder."""
    try:
        manifest = Manifest.FromString(content)
        options = json.loads(manifest.options)
    except (DecodeError, ValueError, RecursionError):
        raise MalformedError("its manifest does not parse") from None
    if unknown := {extent.dtype for extent in manifest.extents} - dtypes.BY_NAME.keys():
        raise DeltaError(
            f"{delta} is from a newer release: it has the dtype {min(unknown)!r}; upgrade streampack"
        )
    if not isinstance(options, dict) or options.get("tag") != tag or manifest.obsolete:
        raise MalformedError("its manifest is not one for this folder")
    names = [file.name for file in manifest.files]
    check_encodable(names)
    if (name := next(_unfit_names(manifest, tag), None)) is not None:
        raise MalformedError(f"it names the file {name!r}, which no build has")
    if not (
        all(len(extent.shape) <= _MOST_AXES for extent in manifest.extents)
        and is_consistent(manifest, folder)
        and _is_laid_out(manifest)
    ):
        raise MalformedError("its manifest contradicts itself")
    if (output := output_of(folder)) != folder:
        naming.place(manifest, folder, tag)
        is_above = all(file.name.startswith(ABOVE) for file in manifest.files)
        is_unique = len({file.name for file in manifest.files}) == len(names)
        if has_data_file(manifest) or not (is_above and is_unique and is_consistent(manifest, folder)):
            raise DeltaError(f"{delta} gives a build that needs a folder, and {output} is one file")
    return manifest


def _unfit_names(manifest: Manifest, tag: str) -> Iterator[str]:
    if has_data_file(manifest) and not is_data_name(manifest.data_file, tag):
        yield manifest.data_file
    taken = {
        inner for file in manifest.files if len(file.name) <= _LONGEST_NAME for inner in subfolders(file.name)
    }
    for name in (file.name for file in manifest.files):
        parts = name.split("/")
        longest = _LONGEST_PART - len(TEMPORARY_PREFIX) * (len(parts) == 1)
        if (
            name in taken
            or len(name.encode()) > _LONGEST_NAME
            or any(
                not part or part[0] == "." or "\0" in part or len(part.encode()) > longest for part in parts
            )
            or parts[0].endswith(MANIFEST_SUFFIX)
            or DATA_NAME.fullmatch(parts[0])
        ):
            yield name
        taken.add(name)


def _is_laid_out(manifest: Manifest) -> bool:
    """Whether nothing that is written lands on anything else, so that bytes stay as they were hashed."""
    if not has_data_file(manifest):
        return all(map(_are_in_order, extents_by_file(manifest)))
    extents, end = iter(manifest.extents), 0
    extent = next(extents, None)
    for commit in manifest.commits:
        if commit.start < end or len(commit.digest) != 16:
            return False
        position, end = commit.start, commit.end
        while extent is not None and extent.offset < end:
            if not 0 <= extent.offset - position <= MAX_ALIGN:
                return False
            position, extent = extent.offset + extent.length, next(extents, None)
        if position + MARK_SIZE != end:
            return False
    return extent is None


def _are_in_order(extents: Iterable[Extent]) -> bool:
    return all(first.offset + first.length <= second.offset for first, second in pairwise(extents))
