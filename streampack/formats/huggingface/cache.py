"""The layout of the Hub's cache."""

from pathlib import Path


def in_one_hub_cache(first: Path, second: Path) -> bool:
    """Whether two resolved paths are blobs of the same Hugging Face cache."""
    return _hub_cache(first) is not None and _hub_cache(first) == _hub_cache(second)


def _hub_cache(blob: Path) -> Path | None:
    """A blob is CACHE/models--OWNER--NAME/blobs/ID, or CACHE/blobs/XX/HASH if all repositories share it."""
    above = blob.parent.parent
    is_own = blob.parent.name == "blobs" and "--" in above.name
    is_shared = above.name == "blobs" and (above / ".huggingface-shared-blobs").is_file()
    return above.parent if is_own or is_shared else None
