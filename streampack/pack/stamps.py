"""The stamp file, which lets a build skip files that have not changed. Losing it only costs time.

It alone decides that there is nothing to do. The memos, which grow with the number of tensors, have a file
of their own: the number of source files, and then a record for each.
"""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self

from streampack.core.blobs import TICK_NS, Stamp
from streampack.pack.folder import (
    is_data_name,
    is_temporary,
    journal_path,
    listing,
    memos_path,
    stamps_path,
    temporary_path,
    write_file,
)
from streampack.storage import records
from streampack.storage.files import current_stamp
from streampack.storage.records import Memo

_POLL_SECONDS = 0.002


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
    memo_file: list[int] | None = None
    # The last build checked the range of each int8 tensor, and kept none for it.
    all_fit_int8: bool = False

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Empty if the file is missing or damaged."""
        try:
            (fields,) = _read_records(stamps_path(folder))
            return cls(**fields)
        except (TypeError, ValueError):  # or it has another release's fields
            return cls()

    def names_only(self) -> "Stamps":
        """Vouches for nothing, but still says which files are ours."""
        return Stamps(outputs={name: [] for name in self.outputs}, all_fit_int8=self.all_fit_int8)

    def output_unchanged(self, folder: Path, name: str) -> bool:
        return _matches(Stamp.at(os.path.join(folder, name)), self.outputs.get(name))

    def nothing_changed(self, folder: Path, entries: Sequence[str], tag: str) -> bool:
        return (
            self.entries == entries
            and all(_matches(current_stamp(path), stamp) for path, stamp in self.sources.items())
            and all(self.output_unchanged(folder, name) for name in self.outputs)
            and self._has_memos(folder)
            # These are signs of a killed build.
            and not journal_path(folder).exists()
            and not any(
                is_temporary(name) or (is_data_name(name, tag) and name != self.data_file)
                for name in listing(folder)
            )
        )

    def _has_memos(self, folder: Path) -> bool:
        return _matches(Stamp.at(memos_path(folder)), self.memo_file)

    def memos(self, folder: Path) -> dict[str, tuple[Stamp, Memo]]:
        stored = (_read_memos(folder) or []) if self._has_memos(folder) else []
        return {path: (Stamp(*stamp), memo) for path, stamp, memo in stored}

    def with_outputs(self, folder: Path, names: Iterable[str]) -> Self:
        stamps = {name: Stamp.at(folder / name) for name in names}
        newest = max((stamp.ctime_ns for stamp in stamps.values() if stamp), default=0)
        # Whoever edits a file after we return must do so in a later tick.
        _wait_for_tick(folder, newest)
        return self._replace(outputs={name: list(stamp or ()) for name, stamp in stamps.items()})

    def save(self, folder: Path, memos: dict[str, tuple[Stamp, Memo]]) -> None:
        _replace(folder, memos_path(folder), [len(memos), *([path, *memo] for path, memo in memos.items())])
        stamps = self._replace(memo_file=list(Stamp.at(memos_path(folder)) or ()))
        _replace(folder, stamps_path(folder), [stamps._asdict()])


def _wait_for_tick(folder: Path, newest: int) -> None:
    """Until the file system gives a later time. Touching the folder shows that, often at once."""
    deadline = time.monotonic_ns() + min(newest + TICK_NS - time.time_ns(), TICK_NS)
    while time.monotonic_ns() < deadline:
        with suppress(OSError):
            os.utime(folder)
        if (stamp := Stamp.at(folder)) and stamp.ctime_ns > newest:
            return
        time.sleep(_POLL_SECONDS)


def _replace(folder: Path, path: Path, values: list[object]) -> None:
    """Each value is a record. Only one is encoded at a time, since together they can be large."""
    if path.is_file():
        with path.open("rb") as file:
            if all(old == new for old, new in zip_longest(file, map(records.encode, values))):
                return
    path.parent.mkdir(exist_ok=True)
    temporary = temporary_path(folder, path.name)
    try:
        write_file(temporary, map(records.encode, values))
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def unstamped_outputs(folder: Path, manifest_name: str, names: Iterable[str]) -> set[str]:
    """Those of `names` that no stamp shows to be as the build which wrote this manifest left them."""
    stamps = Stamps.load(folder)
    is_current = stamps.output_unchanged(folder, manifest_name)
    return {name for name in names if not (is_current and stamps.output_unchanged(folder, name))}


def damaged_files(folder: Path) -> list[Path]:
    stamps, memos = stamps_path(folder), memos_path(folder)
    found = [stamps] if os.path.lexists(stamps) and not Stamps.load(folder).setup else []
    return [*found, memos] if os.path.lexists(memos) and _read_memos(folder) is None else found


def distrust(folder: Path) -> None:
    """After damage that the stamps did not show, make the next build check everything."""
    with suppress(OSError):
        stamps_path(folder).unlink()


def _matches(found: Stamp | None, recorded: list[int] | None) -> bool:
    return recorded is not None and found == tuple(recorded)


def _read_memos(folder: Path) -> list[Any] | None:
    """None if the file is missing or damaged."""
    found = list(_read_records(memos_path(folder)))
    return found[1:] if found[:1] == [len(found) - 1] and None not in found else None


def _read_records(path: Path) -> Iterator[Any]:
    """None for a damaged one."""
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            yield json.loads(records.checked_json(line) or "null")
