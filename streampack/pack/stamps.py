"""The stamp file, which lets a build skip files that have not changed. Losing it only costs time.

It has two lines, each a CRC-32 and JSON. The first alone decides that there is nothing to do,
so that check costs the same for any number of tensors. The second holds the memos.
"""

import json
import os
from binascii import crc32
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from streampack.model.files import Stamp
from streampack.pack.folder import CACHE_FOLDER, is_data_name, is_temporary, listing, temporary_path

# What was learnt from one source file's bytes, as JSON values by topic.
Memo = dict[str, Any]


class Stamps(NamedTuple):
    # The release, its templates and the options.
    setup: Any = None
    # The files that the source's path led to.
    entries: Sequence[str] = ()
    # None for a file whose stamp could miss a change.
    sources: Mapping[str, list[int] | None] = {}
    outputs: Mapping[str, list[int]] = {}
    tensors: int = 0
    data_file: str = ""

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls(**_read_line(folder, 0))
        except TypeError:  # another release's fields
            return cls()

    def output_unchanged(self, folder: Path, name: str) -> bool:
        return _matches(folder / name, self.outputs.get(name))

    def nothing_changed(self, folder: Path, entries: Sequence[str], tag: str) -> bool:
        return (
            self.entries == entries
            and all(_matches(path, stamp) for path, stamp in self.sources.items())
            and all(self.output_unchanged(folder, name) for name in self.outputs)
            # These are signs of a killed build.
            and not any(
                is_temporary(name) or (is_data_name(name, tag) and name != self.data_file)
                for name in listing(folder)
            )
        )

    def memos(self, folder: Path) -> dict[str, tuple[Stamp, Memo]]:
        stored = _read_line(folder, 1) if self.sources else {}
        return {path: (Stamp(*stamp), memo) for path, (stamp, memo) in stored.items()}

    def save(self, folder: Path, memos: dict[str, tuple[Stamp, Memo]]) -> None:
        lines = (json.dumps(value, separators=(",", ":")).encode() for value in (self._asdict(), memos))
        content = b"".join(b"%08x %s\n" % (crc32(line), line) for line in lines)
        path = _path(folder)
        if path.is_file() and path.read_bytes() == content:
            return
        path.parent.mkdir(exist_ok=True)
        temporary = temporary_path(folder, "stamps")
        temporary.write_bytes(content)
        os.replace(temporary, path)


def _path(folder: Path) -> Path:
    return folder / CACHE_FOLDER / "stamps"


def _matches(path: str | Path, stamp: list[int] | None) -> bool:
    return stamp is not None and Stamp.at(path) == tuple(stamp)


def _read_line(folder: Path, index: int) -> dict[str, Any]:
    try:
        with _path(folder).open("rb") as file:
            line = [file.readline() for _ in range(index + 1)][-1]
    except OSError:
        return {}
    checksum, _, text = line.rstrip(b"\n").partition(b" ")
    return dict(json.loads(text)) if text and checksum == b"%08x" % crc32(text) else {}
