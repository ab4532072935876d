"""Where each tensor goes in a store: a path that zarr accepts, and that stays apart on any file system."""

import re
from collections import Counter
from unicodedata import normalize

from xxhash import xxh3_64_hexdigest

from streampack.pack.folder import subfolders

_LONGEST_PART, _LONGEST_PATH, _DEEPEST = 200, 800, 50
# What zarr reserves or rewrites, and what an array's own files are called.
_RESERVED = re.compile(r"\.|__|zarr\.json$|c(\.\d+)*$", re.IGNORECASE)
_ODD_CHARACTER = re.compile(r"[\0-\x1f\x7f\\/%]")


def array_paths(names: list[str]) -> dict[str, str]:
    """The path of each tensor in the store.

    A slash in a name makes a group where that is possible. Other names are percent-encoded, and go into the
    root group.
    """
    plain = {name for name in names if _is_plain(name)}
    groups = {group for name in plain for group in subfolders(name)}
    paths = {name: name if name in plain and name not in groups else _escaped(name) for name in names}
    # macOS and exFAT treat paths as equal if they differ only in letter case or Unicode normalization.
    spellings = Counter(map(_folded, {*paths.values(), *groups}))
    return {
        name: _hashed(name)
        if any(spellings[_folded(part)] > 1 for part in (path, *subfolders(path)))
        else path
        for name, path in paths.items()
    }


def _folded(path: str) -> str:
    return normalize("NFD", path).casefold()


def _hashed(name: str) -> str:
    return f"{_encoded(name)[:40]}%~{xxh3_64_hexdigest(name.encode())}"


def _is_plain(name: str) -> bool:
    parts = name.split("/")
    return (
        len(name.encode()) <= _LONGEST_PATH
        and len(parts) <= _DEEPEST
        and all(0 < len(part.encode()) <= _LONGEST_PART and not _ODD_CHARACTER.search(part) for part in parts)
        and not any(
            _RESERVED.match(part) and (index or part[0] not in "cC") for index, part in enumerate(parts)
        )
    )


def _escaped(name: str) -> str:
    return escaped if len((escaped := _encoded(name)).encode()) <= _LONGEST_PART else _hashed(name)


def _encoded(name: str) -> str:
    """The result always has a percent sign, so it cannot collide with a plain name."""

    def encoded(text: str) -> str:
        return "".join(f"%{byte:02X}" for byte in text.encode())

    return encoded(name[:1]) + _ODD_CHARACTER.sub(lambda match: encoded(match[0]), name[1:]) or "%"
