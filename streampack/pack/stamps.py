"""The stamp file, which lets a build skip files that have not changed. Losing it only costs time.

It has two records. The first alone decides that there is nothing to do, so that check parses the
same for any number of tensors. The second holds the memos.
"""

import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from streampack.model.files import TICK_NS, Stamp
from streampack.pack import records
from streampack.pack.folder import (
    is_data_name,
    is_temporary,
    journal_path,
    listing,
    stamps_path,
    temporary_path,
    write_file,
)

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
    missing_chunks: int = 0

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Empty if the file is missing or damaged."""
        try:
            return cls(**_read_record(folder, 0))
        except TypeError:  # another release's fields
            return cls()

    def names_only(self) -> "Stamps":
        """Vouches for nothing, but still says which files are ours."""
        return Stamps(outputs={name: [] for name in self.outputs})

    def output_unchanged(self, folder: Path, name: str) -> bool:
        return _matches(Stamp.at(folder / name), self.outputs.get(name))

    def nothing_changed(self, folder: Path, entries: Sequence[str], tag: str) -> bool:
        return (
            self.entries == entries
            and all(_matches(Stamp.of_source(path), stamp) for path, stamp in self.sources.items())
            and all(self.output_unchanged(folder, name) for name in self.outputs)
            # These are signs of a killed build.
            and not journal_path(folder).exists()
            and not any(
                is_temporary(name) or (is_data_name(name, tag) and name != self.data_file)
                for name in listing(folder)
            )
        )

    def memos(self, folder: Path) -> dict[str, tuple[Stamp, Memo]]:
        stored = _read_record(folder, 1) if self.sources else {}
        return {path: (Stamp(*stamp), memo) for path, (stamp, memo) in stored.items()}

    def with_outputs(self, folder: Path, names: Iterable[str]) -> Self:
        stamps = {name: Stamp.at(folder / name) for name in names}
        newest = max((stamp.ctime_ns for stamp in stamps.values() if stamp), default=0)
        # Whoever edits a file after we return must do so in a later tick.
        time.sleep(min(max(newest + TICK_NS - time.time_ns(), 0), TICK_NS) / 1e9)
        return self._replace(outputs={name: list(stamp or ()) for name, stamp in stamps.items()})

    def save(self, folder: Path, memos: dict[str, tuple[Stamp, Memo]]) -> None:
        content = records.encode(self._asdict()) + records.encode(memos)
        path = stamps_path(folder)
        if path.is_file() and path.read_bytes() == content:
            return
        path.parent.mkdir(exist_ok=True)
        temporary = temporary_path(folder, "stamps")
        try:
            write_file(temporary, content)
            os.replace(temporary, path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise


def is_damaged(folder: Path) -> bool:
    return os.path.lexists(stamps_path(folder)) and not _read_record(folder, 0)


def distrust(folder: Path) -> None:
    """After damage that the stamps did not show, make the next build check everything."""
    with suppress(OSError):
        stamps_path(folder).unlink()


def _matches(found: Stamp | None, recorded: list[int] | None) -> bool:
    return recorded is not None and found == tuple(recorded)


def _read_record(folder: Path, index: int) -> dict[str, Any]:
    try:
        with stamps_path(folder).open("rb") as file:
            texts = [records.checked_json(line) for line in file]
    except OSError:
        return {}
    return dict(json.loads(texts[index] or "")) if len(texts) == 2 and all(texts) else {}
