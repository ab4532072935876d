"""The layout of the Hub's cache."""

import os
from pathlib import Path

from streampack.core.errors import SourceError, name_some


def in_one_hub_cache(first: Path, second: Path) -> bool:
    """Whether two resolved paths are blobs of the same Hugging Face cache."""
    return _hub_cache(first) is not None and _hub_cache(first) == _hub_cache(second)


def _hub_cache(blob: Path) -> Path | None:
    """A blob is CACHE/models--OWNER--NAME/blobs/ID, or CACHE/blobs/XX/HASH if all repositories share it."""
    above = blob.parent.parent
    is_own = blob.parent.name == "blobs" and "--" in above.name
    is_shared = above.name == "blobs" and (above / ".huggingface-shared-blobs").is_file()
    return above.parent if is_own or is_shared else None


def snapshot_of(folder: Path) -> Path | None:
    """For a repository's folder, models--OWNER--NAME: the snapshot of its main branch, or its only one."""
    if "--" not in folder.resolve().name or not os.path.isdir(folder / "snapshots"):
        return None
    present = sorted(path.name for path in (folder / "snapshots").iterdir() if not path.name.startswith("."))
    if (main := folder / "refs" / "main").is_file():
        if (commit := main.read_text("utf-8-sig", "replace").strip()) not in present:
            raise SourceError(f"{main} names the snapshot {commit!r}, which is not there; download it again")
    elif len(present) == 1:
        (commit,) = present
    else:
        held = f"; name one of its snapshots: {name_some(present)}" if present else ", and no snapshot"
        raise SourceError(f"{folder} has no refs/main{held}")
    return folder / "snapshots" / commit
